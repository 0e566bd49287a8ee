"""Decide which algorithms can share a launch when the library's own algorithms are measured.

Some libraries read the algorithm from an environment variable when they start, so each algorithm
needs a launch of its own. arb makes these launches itself, unless it runs under a launcher such as
mpirun. It then tells the user which shell loop to run.
"""

import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from allreduce_bench.bench.cluster.launchers import Launcher
from allreduce_bench.bench.vendors.library import Library
from allreduce_bench.errors import InputError
from allreduce_bench.plan.registry import VENDOR
from allreduce_bench.specs import Spec
from allreduce_bench.studies.options import Options, spelled, unused_parameters

T = TypeVar("T")


class _LoopNeeded(InputError):
    """The error whose message is a shell loop, which makes the launches that arb cannot make."""


@dataclass(frozen=True)
class ShellLoop:
    """The flags, repeat count and output folder for a shell loop that an error suggests.

    Under a launcher such as mpirun, arb cannot start more launches, so the user must run this loop.
    """

    flags: Mapping[str, list[str]]  # of each `arb run` in the loop
    launches: int  # of each algorithm
    out: Path | None

    @staticmethod
    def repeating(options: Options) -> "ShellLoop":
        return ShellLoop(options.flags, options.runs, options.out)


class LaunchGroup(NamedTuple):
    """Algorithms that can take turns in one launch."""

    specs: list[Spec]
    variables: dict[str, str]  # the launch must start with these
    forces: bool = False  # the variables choose the algorithm, so `vendor` is not the default there


def each_of(attempts: Iterable[Callable[[], T]]) -> list[T]:
    """Call each of `attempts`, and return their results.

    If some raise `_LoopNeeded`, raise one such error that holds all their shell loops.
    """
    found, loops = [], []
    for attempt in attempts:
        try:
            found.append(attempt())
        except _LoopNeeded as loop:
            loops.append(str(loop))
    if loops:
        raise _LoopNeeded("\n".join(dict.fromkeys(loops)))
    return found


def expanded(specs: Sequence[Spec], library: Library) -> Iterator[Spec]:
    """Yield the specs, with `vendor:algo=all` replaced by each of the library's algorithms."""
    for spec in specs:
        yield from library.expand(spec) if spec.name == VENDOR else [spec]


def launch_groups(
    asked: Sequence[Spec], library: Library, launcher: Launcher | None, loop: ShellLoop
) -> list[LaunchGroup]:
    """Divide `vendor` and the `asked` algorithms among as few launches as possible.

    Under an outside `launcher` there is only one launch. If that launch lacks the environment
    variables that an algorithm needs, raise InputError with instructions.
    """
    specs = list(dict.fromkeys(expanded([Spec(VENDOR), *asked], library)))
    needs = {}  # the variables that each forced algorithm must start with
    for spec in specs:
        if spec.name == VENDOR and (forced := library.offered(spec)):
            needs[spec] = library.at_start(forced)
    if not (library.apart and needs):
        variables = {name: value for each in needs.values() for name, value in each.items()}
        if launcher and variables:
            raise InputError(
                f"{library.name} must start with {_assignments(variables)}; export that"
            )
        return [LaunchGroup(specs, variables)]
    others = [spec for spec in specs if spec not in needs]  # `vendor` comes first
    if not launcher:
        alone = [LaunchGroup([spec], variables, forces=True) for spec, variables in needs.items()]
        return [LaunchGroup(others, {}), *alone]
    if any(not each.items() <= library.environment.items() for each in needs.values()):
        raise _LoopNeeded(_loop_message(library, needs, others, launcher, loop))
    return [LaunchGroup([*needs, *others[1:]], next(iter(needs.values())), forces=True)]


def _assignments(variables: Mapping[str, str]) -> str:
    return " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())


def _loop_message(
    library: Library,
    needs: Mapping[Spec, Mapping[str, str]],
    others: Sequence[Spec],
    launcher: Launcher,
    loop: ShellLoop,
) -> str:
    (variable,) = set().union(*needs.values())  # such a library takes the name in one variable
    names = shlex.join(each[variable] for each in needs.values())
    flags = {key: texts for key, texts in loop.flags.items() if key not in ("algo", "runs")}
    if "collective" in flags:
        flags["collective"] = [library.collective.name]
        for key in unused_parameters(flags["collective"]):
            flags.pop(key, None)
    run = f"{launcher.name} … arb run {spelled(flags)}".rstrip()
    rest = shlex.quote(",".join(map(str, others[1:] or others)))
    out = shlex.quote(str(loop.out or "runs"))
    return (
        f"{library.name} reads its algorithm as it starts, so each needs a launch of its own:\n"
        f"  for i in $(seq {loop.launches}); do\n"
        f"    for n in {names}; do\n"
        f"      {variable}=$n {run} --algo {VENDOR}:algo=$n --out {out}\n"
        f"    done\n"
        f"    {run} --algo {rest} --out {out}\n"
        f"  done\n"
        f"Then give the rows to `arb report {out}`, or to `arb tune --from {out} --out {out}`."
    )
