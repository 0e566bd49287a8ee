"""Allreduce on every transport, against an earlier commit of this repository."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from statistics import geometric_mean

from allreduce_bench.runtime import machine
from allreduce_bench.units import format_size

from .harness import ROOT, Figure, Unavailable, busy_processes, effort, finish, rows, succeeded

COMMIT = "e6f95e1"  # the last one whose schedules all work on one vector
# From 8 to 32 MiB, times depend on how much of the processor's cache other virtual machines leave.
SIZES = "8,2K,128K,2M,64M"
TRANSPORTS = {"mpi": "p2p,shm,tcp", "gloo": "p2p"}  # by backend
NOISE = 1.1

Times = dict[tuple[str, str], dict[int, float]]  # by backend and transport, and then by size


def _check_out(folder: Path) -> None:
    """Unpack COMMIT into `folder`, and build its C core there."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", COMMIT], capture_output=True)
    if archive.returncode:
        raise Unavailable(f"this checkout's history lacks the commit {COMMIT}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    build = [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]
    subprocess.run(build, cwd=folder, capture_output=True, check=True)
    where = "import allreduce_bench.runtime.native.binding as b; print(b.is_built(), b.__file__)"
    found = succeeded(finish([sys.executable, "-c", where], PYTHONPATH=str(folder))).out
    if not found.startswith(f"True {folder}"):
        raise RuntimeError(f"the earlier commit does not run with its own C core: {found}")


def _launch(checkout: Path, backend: str, best: Times) -> None:
    """Time `ring` with the code in `checkout`, and keep each case's least time in `best`."""
    job = ("run", "--algo", "ring", "--ranks", 2, "--mode", "stream", "--sizes", SIZES, "-n", 4)
    flags = "--backend", backend, "--transport", TRANSPORTS[backend]
    for row in rows(*job, *flags, PYTHONPATH=str(checkout)):
        if row["algo"] == "ring":
            own, size = best.setdefault((backend, row["transport"]), {}), int(row["bytes"])
            own[size] = min(float(row["time_us"]), own.get(size, float("inf")))


def _cores_awake() -> AbstractContextManager[None]:
    """Keep every core busy with a process that runs only when nothing else wants the core.

    The ranks of COMMIT sleep between turns, and a virtual machine's host may then move their cores.
    Their best time would be the best of many placements, and today's the best of only a few.
    """
    idle = ["chrt", "--idle", "0"]
    return busy_processes([["taskset", "-c", str(core), *idle] for core in machine.affinity()])


def measure() -> Iterator[Figure]:
    """Yield, for each transport, the time of `ring` now divided by its time at COMMIT.

    The launches of the two commits alternate, and each commit's best time counts.
    """
    before: Times = {}
    now: Times = {}
    with tempfile.TemporaryDirectory() as folder:
        _check_out(Path(folder))
        for backend in TRANSPORTS:
            # Gloo's threads sleep within each call. Beside the busy processes, its times would
            # vary threefold between launches.
            with _cores_awake() if backend == "mpi" else nullcontext():
                for _ in range(effort(6, 12)):
                    _launch(Path(folder), backend, before)
                    _launch(ROOT, backend, now)
    for (backend, transport), times in now.items():
        ratios = {size: us / before[backend, transport][size] for size, us in times.items()}
        mean, worst = geometric_mean(ratios.values()), max(ratios, key=ratios.__getitem__)
        value = f"{mean:.2f}× in geometric mean, {ratios[worst]:.2f}× at worst"
        value += f" ({format_size(worst)})"
        case = f"The time of `ring` over that at {COMMIT}, `--backend {backend} "
        case += f"--transport {transport}`"
        yield Figure(case, "measured", value, f"at most {NOISE}× in the mean", mean <= NOISE)
