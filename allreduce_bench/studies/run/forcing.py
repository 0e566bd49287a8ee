"""Which launch each of the library's own algorithms runs in."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from allreduce_bench.bench.cluster.launchers import Launcher
from allreduce_bench.bench.vendors.library import Library
from allreduce_bench.errors import InputError
from allreduce_bench.plan.registry import VENDOR
from allreduce_bench.specs import Spec
from allreduce_bench.studies.options import Options
from allreduce_bench.units import parse_count

T = TypeVar("T")


class _LoopNeeded(InputError):
    """Its message is a shell loop to run instead."""


def each_of(attempts: Iterable[Callable[[], T]]) -> list[T]:
    """Their results; or else the loops that any of them need, in one error."""
    found, loops = [], []
    for attempt in attempts:
        try:
            found.append(attempt())
        except _LoopNeeded as loop:
            loops.append(str(loop))
    if loops:
        raise _LoopNeeded("\n".join(dict.fromkeys(loops)))
    return found


class Share(NamedTuple):
    """Algorithms that one launch can interleave."""

    specs: list[Spec]
    variables: dict[str, str]  # that it must start with
    forces: bool = False  # they choose the algorithm, so `vendor` would not be the default there


def expanded(specs: Sequence[Spec], library: Library) -> Iterator[Spec]:
    for spec in specs:
        yield from library.expand(spec) if spec.name == VENDOR else [spec]


def shares(
    asked: Sequence[Spec], library: Library, launcher: Launcher | None, options: Options
) -> list[Share]:
    specs = list(dict.fromkeys(expanded([Spec(VENDOR), *asked], library)))
    needs = {}
    for spec in specs:
        if spec.name == VENDOR and (forced := library.offered(spec)):
            needs[spec] = library.at_start(forced)
    if not (library.apart and needs):
        variables = {name: value for each in needs.values() for name, value in each.items()}
        if launcher and variables:
            raise InputError(
                f"{library.name} must start with {_assignments(variables)}; export that"
            )
        return [Share(specs, variables)]
    others = [spec for spec in specs if spec not in needs]
    if not launcher:
        return [Share(others, {}), *(Share([spec], each, True) for spec, each in needs.items())]
    if any(not each.items() <= library.environment.items() for each in needs.values()):
        raise _LoopNeeded(_loop(library, needs, others, launcher, options))
    return [Share([*needs, *others[1:]], next(iter(needs.values())), True)]


def _assignments(variables: Mapping[str, str]) -> str:
    return " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())


def _loop(
    library: Library,
    needs: Mapping[Spec, Mapping[str, str]],
    others: Sequence[Spec],
    launcher: Launcher,
    options: Options,
) -> str:
    """Such a library takes the algorithm's name in one variable."""
    (variable,) = set().union(*needs.values())
    names = shlex.join(each[variable] for each in needs.values())
    only = [library.collective.name] * ("collective" in options.flags)
    run = f"{launcher.name} … arb run {options.spelled(algo=[], runs=[], collective=only)}".rstrip()
    launches = parse_count(options.flags.get("runs", ["1"])[0])
    rest = shlex.quote(",".join(map(str, others[1:] or others)))
    out = shlex.quote(str(options.out or "runs"))
    return (
        f"{library.name} reads its algorithm as it starts, so each needs a launch of its own:\n"
        f"  for i in $(seq {launches}); do\n"
        f"    for n in {names}; do\n"
        f"      {variable}=$n {run} --algo {VENDOR}:algo=$n --out {out}\n"
        f"    done\n"
        f"    {run} --algo {rest} --out {out}\n"
        f"  done\n"
        f"Then give the rows to `arb report {out}`, or to `arb tune --from {out} --out {out}`."
    )
