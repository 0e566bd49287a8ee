"""Turn `--fault` specs into faults on ranks and links that exist in the topology."""

import random
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from allreduce_bench.bench.faults import kinds
from allreduce_bench.bench.faults.fault import Fault, LinkFault, RankFault
from allreduce_bench.errors import InputError
from allreduce_bench.specs import Spec, arguments, choose, defined_in
from allreduce_bench.topology.graph import Topology

MAX_AT = 100_000
MAX_COUNT = 10_000
_MOST_NAMES = 8  # an error message lists this many names of nodes
FAULTS: dict[str, type[Fault]] = dict(defined_in(kinds, Fault))


def resolve_faults(specs: Iterable[Spec], topology: Topology, seed: int) -> tuple[Fault, ...]:
    """Return the faults that `specs` describe, each on a definite rank or link.

    A fault at a `random` place gets a rank or link that no other fault has. Raise InputError if a
    place does not exist, if two faults name the same place, or if no rank would survive.
    """
    asked = [_read(_numbered(spec, topology)) for spec in specs]
    faults: dict[tuple[int, ...], Fault] = {}
    for fault in (fault for fault in asked if fault.nodes):
        _check_exists(fault, topology)
        if (other := faults.setdefault(fault.nodes, fault)) != fault:
            raise InputError(f"{other} and {fault} both strike {fault.culprit}; keep one")
    generator = random.Random(seed)
    for fault in (fault for fault in asked if not fault.nodes):
        faults |= {drawn.nodes: drawn for drawn in _draw(fault, topology, faults, generator)}
    if sum(isinstance(f, RankFault) and f.stops for f in faults.values()) >= topology.ranks:
        raise InputError(f"the faults stop all {topology.ranks} ranks; leave at least one")
    return tuple(faults.values())


def damaged(topology: Topology, faults: Sequence[Fault]) -> Topology:
    """Return what is left of `topology` once all `faults` have struck."""
    for fault in faults:
        topology = fault.leaves(topology)
    return topology


def _numbered(spec: Spec, topology: Topology) -> Spec:
    """Return `spec` with node numbers in place of names: `link=0-host` may become `link=0-8`."""
    values = dict(spec.values)
    for key in ("rank", "link"):
        text = values.get(key, "")
        if not re.search("[^-0-9 ]", text) or text.lower() == "random" or not topology.named_nodes:
            continue
        # A name may itself hold a hyphen, so a link is split at each hyphen in turn.
        hyphens = (index for index, letter in enumerate(text) if letter == "-")
        splits = [[text]] if key == "rank" else [[text[:at], text[at + 1 :]] for at in hyphens]
        numbers = {_plain(name): str(node) for name, node in topology.named_nodes.items()}
        for split in splits:
            ends = [end if end.isdecimal() else numbers.get(end, "") for end in map(_plain, split)]
            if all(ends):
                values[key] = "-".join(ends)
                break
        else:
            names = ", ".join([*topology.named_nodes][-_MOST_NAMES:])
            form = "a rank's number or name" if key == "rank" else "two numbers or names, as 0-1"
            raise InputError(
                f"{spec}: '{text}' is not a {key} of {topology.name}; write {form}, or random. "
                f"Its nodes' names include {names}"
            )
    return Spec(spec.name, tuple(values.items()))


def _plain(name: str) -> str:
    """Return a name in lower case and without spaces, so that `rail0` can name `rail 0`."""
    return name.lower().replace(" ", "")


def _read(spec: Spec) -> Fault:
    kind = choose(spec.name, FAULTS, "fault")
    fault = kind(**arguments(spec, kind))
    if not 0 <= fault.at <= MAX_AT:
        raise InputError(f"{spec}: at= must be the number of a timed iteration, from 0 to {MAX_AT}")
    if not 0 <= fault.count <= MAX_COUNT:
        raise InputError(f"{spec}: count must be from 0 to {MAX_COUNT}")
    if fault.count != 1 and fault.nodes:
        raise InputError(f"{spec}: count goes with random; write random, or repeat --fault")
    return fault


def _check_exists(fault: Fault, topology: Topology) -> None:
    if fault.rank is not None and fault.rank >= topology.ranks:
        raise InputError(f"{fault}: there is no such rank; use 0 to {topology.ranks - 1}")
    if not fault.link:
        return
    low, high = fault.link
    nodes = topology.ranks if topology.crossbar else topology.nodes
    if high >= nodes:
        raise InputError(f"{fault}: {topology.name} has no node {high}; use 0 to {nodes - 1}")
    if not topology.has_link(low, high):
        own = topology.links[(topology.links == low).any(axis=1)][:8].tolist()
        names = ", ".join(f"{a}-{b}" for a, b in own)
        raise InputError(f"{fault}: {topology.name} has no such link; node {low} has {names}")


def _draw(
    fault: Fault, topology: Topology, taken: Iterable[tuple[int, ...]], generator: random.Random
) -> Iterator[Fault]:
    """Yield `fault.count` copies of `fault` on random, distinct ranks or links not in `taken`."""
    ranks, draws = topology.ranks, fault.count
    links = ranks * (ranks - 1) // 2 if topology.crossbar else len(topology.links)
    places, noun = (links, "link") if isinstance(fault, LinkFault) else (ranks, "rank")
    nodes_per_place = 2 if isinstance(fault, LinkFault) else 1
    used = {nodes for nodes in taken if len(nodes) == nodes_per_place}
    if draws > places - len(used):
        raise InputError(
            f"{fault.name}: count={draws} is more than the {places - len(used)} {noun}s "
            f"that {topology.name} has left; lower it"
        )
    while draws:
        if not isinstance(fault, LinkFault):
            place: object = generator.randrange(ranks)
        elif topology.crossbar:
            place = tuple(sorted(generator.sample(range(ranks), 2)))
        else:
            place = tuple(topology.links[generator.randrange(links)].tolist())
        drawn = replace(fault, count=1, **{noun: place})  # type: ignore[arg-type]
        if drawn.nodes not in used:
            used.add(drawn.nodes)
            draws -= 1
            yield drawn
