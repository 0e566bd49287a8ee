"""The shared-memory transport against each library, on the same buffers in the same launches."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from allreduce_bench.units import format_size

from .harness import Figure, arb, best_custom, times
from .peers import WHEELS, environment
from .turns import gain

SIZES = "8..64M:4,64M"
SHM = ("--transport", "shm", "--mode", "stream", "--sizes", SIZES)
ALGORITHMS = "ring,doubling,oneshot,twoshot"


def speedup(case: str, found: dict[int, dict[str, float]], least: float, mean: float = 0) -> Figure:
    ratios = {size: each["vendor"] / best_custom(each) for size, each in found.items()}
    return gain(case, ratios, least, mean)


def imb(prefix: Path) -> dict[int, float]:
    """IMB-MPI1's t_max, back to back like `--mode stream`. IMB reduces out of place."""
    env = {"I_MPI_FABRICS": "shm", "LD_LIBRARY_PATH": str(prefix / "lib")}
    env["PATH"] = f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}"
    command = ["mpiexec", "-launcher", "fork", "-hosts", "127.0.0.1", "-n", "2", "IMB-MPI1"]
    command += ["Allreduce", "-sync", "0", "-iter", "5000,1000", "-msglog", "3:26"]
    log = subprocess.check_output(command, text=True, env=os.environ | env)
    lines = [words for line in log.splitlines() if len(words := line.split()) == 5]
    return {int(words[0]): float(words[3]) for words in lines if words[0].isdigit()}


def _auto(python: Path) -> Figure:
    job = ("--backend", "mpi", "--ranks", 2, *SHM, "--runs", 3, "-n", 40)
    with tempfile.TemporaryDirectory() as folder:
        arb("run", "--algo", ALGORITHMS, *job, "--out", folder, python=python)
        found = times("--algo", f"{ALGORITHMS},auto:from={folder}", *job, python=python)
    chosen = {size: each.pop(f"auto:from={folder}") for size, each in found.items()}
    best = {size: best_custom(each) for size, each in found.items()}
    off = {size: (chosen[size] - best[size]) / max(0.1 * best[size], 0.05) for size in found}
    size = max(off, key=off.__getitem__)
    value = f"worst at {format_size(size)}: {chosen[size]:.3g} µs against {best[size]:.3g}"
    return Figure(
        "`auto:from=` against the best choice", "measured", value, "10% or 0.05 µs", off[size] <= 1
    )


def measure() -> Iterator[Figure]:
    two = ("--algo", ALGORITHMS, "--ranks", 2, *SHM, "--runs", 3, "-n", 12)
    for library in WHEELS:
        prefix = environment(library)
        found = times(*two, "--backend", "mpi", python=prefix / "bin/python")
        yield speedup(f"2 ranks, 8 B to 64 MiB, against {library}", found, 1.25, 2)
        if library == "Intel MPI":
            printed = imb(prefix)
            checked = {size: each | {"vendor": printed[size]} for size, each in found.items()}
            yield speedup("The same, against `IMB-MPI1`'s own figures", checked, 1.25, 2)
    yield speedup("The same, against Gloo", times(*two, "--backend", "gloo"), 5)
    python = environment("Open MPI") / "bin/python"
    for ranks in (4, 8):
        job = (
            "--algo",
            f"{ALGORITHMS},halving",
            "--backend",
            "mpi",
            "--ranks",
            ranks,
            *SHM,
            "-n",
            8,
        )
        yield speedup(f"{ranks} ranks, against Open MPI", times(*job, python=python), 1)
    yield _auto(python)
