"""`arb tune` on each MPI library and on the fabric, as a plain C program feels it.

TUNING=MPICH picks one of the cases.
"""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean

from allreduce_bench.units import parse_series

from .advice import figures, tune, with_middles
from .harness import Figure, times
from .peers import environment
from .plain import Plain

USUAL, FEWER, ON_FABRIC = "4..64M:4", "64..4M:16", "1K..4M:4"
CUBE = {"topo": "hypercube", "ranks": "8"}


def _open_mpi(folder: Path) -> Iterator[Figure]:
    (one, seconds), (other, more) = (tune("Open MPI", folder / name, ranks="2") for name in "ab")
    case, value = (
        "`arb tune --backend mpi --ranks 2`, with its check",
        f"{seconds:.0f} s, {more:.0f} s",
    )
    yield Figure(case, "measured", value, "120 s", max(seconds, more) <= 120)
    plain, sizes = Plain("Open MPI", folder, 7, ranks="2"), with_middles(parse_series(USUAL))
    yield from figures("Open MPI", plain, [one, other], sizes, 2, folder, 7)


def _other(library: str, series: str, folder: Path) -> Iterator[Figure]:
    tuned, _ = tune(library, folder / "a", ranks="2", sizes=series)
    plain, sizes = Plain(library, folder, 7, ranks="2"), with_middles(parse_series(series))
    yield from figures(library, plain, [tuned], sizes, 2, folder, 7)


def _fabric(folder: Path) -> Iterator[Figure]:
    tuned, _ = tune("Open MPI", folder / "a", sizes=ON_FABRIC, **CUBE)
    plain, sizes = Plain("Open MPI", folder, 1, **CUBE), with_middles(parse_series(ON_FABRIC))
    yield from figures("Open MPI", plain, [tuned], sizes, 8, folder, 3, "emulated")


def _rmult(folder: Path) -> Iterator[Figure]:
    theirs, python = "vendor:algo=recursive_multiplying", environment("MPICH") / "bin/python"
    job = ("--backend", "mpi", "--ranks", 2, "--mode", "stream", "--sizes", "8..64K:4", "--runs", 3)
    found = times(*job, "-n", 12, "--algo", f"rmult,{theirs}", python=python)
    ratios = [each["rmult"] / each[theirs] for each in found.values()]
    value = (
        f"{geometric_mean(ratios):.2f}× in the mean, from {min(ratios):.2f} to {max(ratios):.2f}"
    )
    yield Figure("`rmult` over MPICH's, 2 ranks, 8 B to 32 KiB", "measured", value, "none", True)


CASES = {
    "Open MPI": _open_mpi,
    "MPICH": lambda folder: _other("MPICH", USUAL, folder),
    "Intel MPI": lambda folder: _other("Intel MPI", FEWER, folder),
    "fabric": _fabric,
    "rmult": _rmult,
}


def measure() -> Iterator[Figure]:
    for name in [os.environ["TUNING"]] if "TUNING" in os.environ else CASES:
        with tempfile.TemporaryDirectory() as folder:
            yield from CASES[name](Path(folder))
