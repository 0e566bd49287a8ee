"""Which launch each of the library's own algorithms runs in.

Some libraries read the algorithm from a variable when they start. Each such algorithm then needs a
launch of its own, which arb can start only if no outside launcher has started it.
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
from allreduce_bench.studies.options import Options, spelled

T = TypeVar("T")


class _LoopNeeded(InputError):
    """The message is a shell loop that the user should run instead."""


@dataclass(frozen=True)
class ShellLoop:
    """The contents of the shell loop that is suggested when the user must start the launches."""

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
    """Return the result of each attempt. If some need shell loops, one error gives them all."""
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
    """Divide `vendor` and the algorithms that were asked for among as few launches as possible."""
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
