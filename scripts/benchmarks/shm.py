"""The shared-memory transport against each library, on the same buffers in the same launches."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from allreduce_bench.units import format_size

from .harness import Figure, best_custom, finish, succeeded, times
from .peers import WHEELS, environment
from .sizes import at_all_sizes, sweeps
from .turns import gain

SHM = ("--transport", "shm")
ALGORITHMS = "ring,doubling,oneshot,twoshot"
TWO_RANKS = ("--ranks", 2, *SHM)

Times = dict[int, dict[str, float]]  # for each size, each algorithm's median


def speedup(case: str, found: Times, least: float, mean: float = 0) -> Figure:
    """Return the figure for the speedup of our best schedule over `vendor`."""
    ratios = {size: each["vendor"] / best_custom(each) for size, each in found.items()}
    return gain(case, ratios, least, mean)


def imb(prefix: Path) -> dict[int, float]:
    """Return IMB-MPI1's t_max at each size, back to back like `--mode stream`, but out of place."""
    command = [str(prefix / "bin/mpiexec"), "-launcher", "fork", "-hosts", "127.0.0.1", "-n", "2"]
    command += ["IMB-MPI1", "Allreduce", "-sync", "0", "-iter", "5000,1000", "-msglog", "3:26"]
    path = f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}"
    done = finish(command, I_MPI_FABRICS="shm", LD_LIBRARY_PATH=str(prefix / "lib"), PATH=path)
    lines = [words for line in succeeded(done).out.splitlines() if len(words := line.split()) == 5]
    return {int(words[0]): float(words[3]) for words in lines if words[0].isdigit()}


def _open_mpi(python: Path) -> Iterator[Figure]:
    """Measure against Open MPI, and then let `auto:from=` choose from those same runs."""
    job = ("--backend", "mpi", *TWO_RANKS)
    found: Times = {}
    again: Times = {}
    chosen: dict[int, float] = {}
    for sweep in sweeps(samples=20):
        with tempfile.TemporaryDirectory() as folder:
            auto = f"auto:from={folder}"
            found |= times("--algo", ALGORITHMS, *job, *sweep, "--out", folder, python=python)
            second = times("--algo", f"{ALGORITHMS},{auto}", *job, *sweep, python=python)
        chosen |= {size: each.pop(auto) for size, each in second.items()}
        again |= second
    yield speedup("Speedup over Open MPI, 2 ranks", found, 1.25, 2)
    best = {size: best_custom(each) for size, each in again.items()}
    off = {size: (chosen[size] - best[size]) / max(0.1 * best[size], 0.05) for size in best}
    size = max(off, key=off.__getitem__)
    value = f"worst at {format_size(size)}: {chosen[size]:.3g} µs against {best[size]:.3g}"
    case = "`auto:from=` against the best choice, 2 ranks"
    yield Figure(case, "measured", value, "within 10% or 0.05 µs", off[size] <= 1)


def measure() -> Iterator[Figure]:
    prefixes = {library: environment(library) for library in WHEELS}
    open_mpi = prefixes.pop("Open MPI") / "bin/python"
    yield from _open_mpi(open_mpi)
    job = ("--algo", ALGORITHMS, *TWO_RANKS)
    for library, prefix in prefixes.items():
        found = at_all_sizes(*job, "--backend", "mpi", python=prefix / "bin/python")
        yield speedup(f"Speedup over {library}, 2 ranks", found, 1.25, 2)
        if library == "Intel MPI":
            printed = imb(prefix)
            checked = {size: each | {"vendor": printed[size]} for size, each in found.items()}
            yield speedup("The same as `IMB-MPI1` times it, out of place", checked, 1.25, 2)
    found = at_all_sizes(*job, "--backend", "gloo", launches=1)
    yield speedup("Speedup over Gloo, 2 ranks", found, 5)
    for ranks in (4, 8):
        crowded = ("--algo", f"{ALGORITHMS},halving", "--backend", "mpi", "--ranks", ranks, *SHM)
        found = at_all_sizes(*crowded, samples=8, launches=1, python=open_mpi)
        yield speedup(f"Speedup over Open MPI, {ranks} ranks", found, 1)
