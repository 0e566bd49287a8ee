"""Reads a tree of switches from Slurm's `topology.conf`, or from `scontrol show topology`.

Both have a line for each switch, which lists the switch's child nodes or child switches. Neither
gives a bandwidth: Slurm's `LinkSpeed` has no unit, and Slurm itself ignores it.
"""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from allreduce_bench.errors import InputError
from allreduce_bench.specs import choose
from allreduce_bench.topology.builders import LINK, Count
from allreduce_bench.topology.custom import MAX_NODES
from allreduce_bench.topology.graph import Topology
from allreduce_bench.topology.named import NamedLink, in_natural_order, named_topology
from allreduce_bench.topology.rates import Rate

MAX_NAMES = 200_000  # in all the host lists of a file together
INTRA = 200.0  # the GB/s between a GPU and its node's switch, as in the built-in `rail`

_KEYS = {key: key for key in ("switchname", "nodes", "switches", "linkspeed", "level")}
_START = re.compile(r"^[^#\n]*\b(?:SwitchName|BlockName)\s*=", re.IGNORECASE | re.MULTILINE)
_PAIR = re.compile(r'\b(\w+)\s*=\s*("[^"]*"|[^\s=]*(?!\S))')
_HOSTS = re.compile(r"(?:[^,\[\]]|\[[^\[\]]*\])+")  # one item of a host list, such as cn[1-4,7]


@dataclass(frozen=True)
class _Switch:
    line: int
    nodes: list[str]
    switches: list[str]


def is_slurm(text: str) -> bool:
    """Return whether `text` looks like Slurm's description of a network."""
    return bool(_START.search(text))


def read_slurm(
    text: str,
    nodes: str | None = None,
    link: Rate | None = None,
    uplink: Rate | None = None,
    gpus: Count = 1,
    intra: Rate | None = None,
) -> Topology:
    """Return the topology of the nodes in the host list `nodes`, or of all nodes.

    Each node holds `gpus` ranks, and each rank has a link of `link` GB/s to the node's leaf switch.
    Several ranks of one node also share a switch of their own, at `intra` GB/s each. A link between
    two switches has `uplink` GB/s. By default, it is fast enough for the tree to be non-blocking.
    """
    if intra and gpus == 1:
        raise InputError("intra is the rate between the GPUs of one node; add gpus=N")
    switches = _switches(text)
    hosts = _chosen_nodes(switches, nodes)
    if len(hosts) * gpus > MAX_NODES:
        raise InputError(
            f"{len(hosts) * gpus:,} ranks are above the limit of {MAX_NODES:,}; choose the nodes "
            "of one job with FILE:nodes=LIST"
        )
    ranks = {host: [f"{host}/{gpu}" for gpu in range(gpus)] for host in hosts}
    if gpus == 1:
        ranks = {host: [host] for host in hosts}
    rates, used = _tree_links(switches, ranks, link or LINK, uplink)
    if clash := set(used) & set(hosts):
        raise InputError(f"{min(clash)} is the name of both a node and a switch; rename the switch")
    if gpus > 1:
        rates |= {(rank, host): intra or INTRA for host in hosts for rank in ranks[host]}
        used = [*hosts, *used]
    topology = named_topology([*itertools.chain(*ranks.values())], [], used, rates)

    notes = [*topology.notes]
    assumed = {}
    if not link:
        assumed["link"] = LINK
    if gpus > 1 and not intra:
        assumed["intra"] = INTRA
    if values := ",".join(f"{key}={rate:g}" for key, rate in assumed.items()):
        notes.append(
            f"Slurm gives no rates, so {values} is assumed, in GB/s per link and direction. To set "
            f"rates, write FILE:{values}."
        )
    if not uplink and any(switch.switches for switch in switches.values()):
        notes.append("The tree is assumed to be non-blocking. If it is not, add uplink=GBPS.")
    shape = _shape(switches, hosts, gpus)
    return replace(topology, shape=shape, rated=not assumed, notes=tuple(notes))


def expand_hosts(hostlist: str, most: int = MAX_NAMES) -> list[str]:
    """Return the names in a Slurm host list, such as `cn[01-04,07],rack[1-2]-gpu[1-8]`.

    A list of more than `most` names is refused.
    """
    if _HOSTS.sub("", hostlist).strip(","):
        raise InputError(f"the brackets in '{hostlist:.60}' do not match")
    names: list[str] = []
    for item in _HOSTS.findall(hostlist):
        found = [""]
        for index, part in enumerate(re.split(r"[\[\]]", item.strip())):
            room = (most - len(names)) // len(found)
            endings = [*itertools.islice(_numbers(part), room + 1)] if index % 2 else [part]
            if len(endings) > room:
                raise InputError(f"its host lists are above the limit of {MAX_NAMES:,} names")
            found = [start + ending for start in found for ending in endings]
        names += found
    return names


def _numbers(ranges: str) -> Iterator[str]:
    """Yield the numbers in the text between two brackets. Leading zeros set their width."""
    for item in ranges.split(","):
        ends = re.fullmatch(r"\s*([0-9]{1,18})(?:-([0-9]{1,18}))?\s*", item)
        if not ends or int(ends[1]) > int(ends[2] or ends[1]):
            raise InputError(f"'{item:.40}' in a host list is not a number or a range, as 01-16")
        numbers = range(int(ends[1]), int(ends[2] or ends[1]) + 1)
        yield from (str(number).zfill(len(ends[1])) for number in numbers)


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line without its comment. A line that ends in a backslash continues."""
    start = ""
    for number, line in enumerate([*text.splitlines(), ""], 1):
        line = line.partition("#")[0].rstrip()
        if line.endswith("\\"):
            start += line[:-1]
        else:
            yield number, start + line
            start = ""


def _switches(text: str) -> dict[str, _Switch]:
    """Return the switches by name. Lines with no `key=value`, such as a prompt, are skipped."""
    switches: dict[str, _Switch] = {}
    room = MAX_NAMES
    for number, line in _lines(text):
        try:
            if not (values := _values(line)):
                continue
            name = values["switchname"]
            if name in switches:
                raise InputError(f"switch {name} is also on line {switches[name].line}; keep one")
            if values.get("level", "0") != "0":
                # scontrol lists all the nodes below an upper switch, though none is linked to it.
                values.pop("nodes", None)
                if "switches" not in values:
                    raise InputError(f"upper switch {name} has no Switches=; save the whole line")
            children = [expand_hosts(values.get(key, ""), room) for key in ("nodes", "switches")]
        except InputError as error:
            raise InputError(f"line {number}: {error}") from None
        room -= sum(map(len, children))
        switches[name] = _Switch(number, *children)
    for switch in switches.values():
        if unknown := [child for child in switch.switches if child not in switches]:
            raise InputError(f"line {switch.line}: no line describes the switch {unknown[0]}")
    return switches


def _values(line: str) -> dict[str, str]:
    """Return the values on a switch's line, by their keys in lower case."""
    if re.match(r"\s*include\s", line, re.IGNORECASE):
        raise InputError("Include is not followed; save the output of `scontrol show topology`")
    if not (first := _PAIR.search(line)):
        return {}
    pairs = [(key.lower(), value.strip('"')) for key, value in _PAIR.findall(line)]
    if pairs[0][0].startswith(("block", "aggregatedblock")):
        raise InputError(
            "it describes blocks (topology/block), which say nothing about switches or links; "
            "use --topo rail:servers=BLOCKS,gpus=GPUS_PER_BLOCK"
        )
    if stray := _PAIR.sub("", line[first.start() :]).split():
        raise InputError(f"'{stray[0]:.40}' is not key=value; a host list has no spaces")
    values = {choose(key, _KEYS, "key"): value for key, value in pairs}
    if len(values) < len(pairs):
        raise InputError("a key is given twice; write each switch on a line of its own")
    if not values.get("switchname"):
        raise InputError("it has no SwitchName; was a long line wrapped?")
    return {key: value for key, value in values.items() if value not in ("", "(null)")}


def _chosen_nodes(switches: Mapping[str, _Switch], hostlist: str | None) -> list[str]:
    """Return the nodes in `hostlist` in its order, or else all nodes, sorted by name."""
    known = {node for switch in switches.values() for node in switch.nodes}
    if not known:
        raise InputError("no switch has Nodes=; save the whole file")
    if not hostlist:
        return in_natural_order(sorted(known))
    chosen = list(dict.fromkeys(expand_hosts(hostlist)))
    if unknown := [node for node in chosen if node not in known]:
        raise InputError(f"nodes: no switch has the node {unknown[0]}; one node is {min(known)}")
    return chosen


def _tree_links(
    switches: Mapping[str, _Switch],
    ranks: Mapping[str, Sequence[str]],
    link: float,
    uplink: float | None,
) -> tuple[dict[NamedLink, float], list[str]]:
    """Return the GB/s of each link, and the switches that have any of `ranks` below them.

    `ranks` has the names of each chosen node's ranks. Without `uplink`, each link above a switch
    gets the summed rate of all ranks below that switch. No real uplink needs to carry more, so a
    lower bound that is computed from these rates holds for any cabling.
    """
    import networkx as nx

    tree = nx.DiGraph({name: switch.switches for name, switch in switches.items()})
    if not nx.is_directed_acyclic_graph(tree):
        name = nx.find_cycle(tree)[0][0]
        raise InputError(f"line {switches[name].line}: switch {name} lies below itself")
    rates: dict[NamedLink, float] = {}
    below: dict[str, set[str]] = {}
    for name in reversed(list(nx.topological_sort(tree))):
        below[name] = {rank for node in switches[name].nodes for rank in ranks.get(node, ())}
        rates |= {(rank, name): link for rank in below[name]}
        for child in filter(below.get, switches[name].switches):
            rates[child, name] = uplink or link * len(below[child])
            below[name] |= below[child]
    return rates, in_natural_order(name for name in switches if below[name])


def _shape(switches: Mapping[str, _Switch], hosts: Sequence[str], gpus: int) -> tuple[int, ...]:
    """Return (leaf switches, nodes per leaf, GPUs per node), without the axes of length 1.

    The leaf switches get an axis only if each has equally many of `hosts`, and those are
    consecutive.
    """
    leaf = {node: name for name, switch in switches.items() for node in switch.nodes}
    runs = [len(list(run)) for _, run in itertools.groupby(hosts, leaf.get)]
    shape = [len(hosts), gpus]
    if len(set(runs)) == 1 and len(runs) == len(set(map(leaf.get, hosts))):
        shape = [len(runs), runs[0], gpus]
    return tuple(size for size in shape if size > 1) or (1,)
