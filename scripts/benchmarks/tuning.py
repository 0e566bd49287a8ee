"""`arb tune` on Open MPI, as a plain C program feels it; and `rmult` beside MPICH's own."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean

from allreduce_bench.units import parse_series

from .advice import DEFAULT_SIZES, in_turns, over_default, settings, tune, with_middles
from .harness import Figure, effort, times
from .peers import environment
from .plain import Plain


def _open_mpi(folder: Path) -> Iterator[Figure]:
    tuned, seconds = tune("Open MPI", folder / "tuned", ranks="2")
    case = "`arb tune --backend mpi --ranks 2`, with its check"
    yield Figure(case, "measured", f"{seconds:.0f} s", "at most 120 s", seconds <= 120)
    plain, each = Plain("Open MPI", folder, 7, ranks="2"), settings([tuned])
    sizes = with_middles(parse_series(DEFAULT_SIZES))
    found = in_turns(plain, dict.fromkeys(each, sizes), each, effort(3, 7))
    yield over_default("Open MPI, 2 ranks", "measured", found, tuned)


def _rmult() -> Figure:
    theirs, python = "vendor:algo=recursive_multiplying", environment("MPICH") / "bin/python"
    job = ("--backend", "mpi", "--ranks", 2, "--mode", "stream", "--sizes", "8..64K:4", "--runs", 3)
    found = times(*job, "-n", 12, "--algo", f"rmult,{theirs}", python=python)
    ratios = [each["rmult"] / each[theirs] for each in found.values()]
    value = f"{geometric_mean(ratios):.2f}× in the mean; {min(ratios):.2f}× to {max(ratios):.2f}×"
    case = "The time of `rmult` over MPICH's `recursive_multiplying`, 2 ranks, 8 B to 32 KiB"
    return Figure(case, "measured", value, "", True)


def measure() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        yield from _open_mpi(Path(folder))
    yield _rmult()
