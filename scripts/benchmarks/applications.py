"""Reduce-scatter, all-gather, out-of-place calls, groups, and reading a trace."""

import json
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from allreduce_bench.units import format_size

from .harness import Figure, arb, effort, rows, times
from .peers import WHEELS, environment
from .shm import SHM, imb, speedup
from .sizes import ALL, at_all_sizes

CUBE = ("--algo", "hring", "--topo", "hypercube", "--sizes", "4M", "-n", 4)
JOB = ("--backend", "mpi", "--ranks", 2, *SHM, "--out-of-place")


def _against_the_fastest(collective: str) -> dict[int, dict[str, float]]:
    """Return, at each size, the times from the library that leaves us the least gain."""
    algo = "ring,oneshot" if collective == "allreduce" else "ring"
    job = (*JOB, "--collective", collective, "--algo", algo)
    pythons = [environment(library) / "bin/python" for library in WHEELS]
    runs = [at_all_sizes(*job, launches=effort(1, 3), python=python) for python in pythons]

    def gain(each: dict[str, float]) -> float:
        return each["vendor"] / min(each[name] for name in algo.split(","))

    return {size: min((run[size] for run in runs), key=gain) for size in runs[0]}


def _shared_memory() -> Iterator[Figure]:
    case = "Speedup on shared memory over the fastest MPI, 2 ranks, out of place"
    yield speedup(f"{case}: allreduce", _against_the_fastest("allreduce"), 1, 2)
    yield speedup("The same for reduce-scatter", _against_the_fastest("reduce_scatter"), 1, 2)
    found = _against_the_fastest("allgather")
    small = {size: each for size, each in found.items() if size <= 256 << 10}
    large = {size: each for size, each in found.items() if size not in small}
    yield speedup("The same for all-gather up to 256 KiB", small, 1)
    yield speedup("The same for all-gather above 256 KiB", large, 1 / 1.1)


def _imb() -> Figure:
    """Launches of the two take turns. Each one's best counts, since the machine's pace varies."""
    prefix, launches, ours, theirs = environment("Intel MPI"), effort(2, 7), [], []
    job = ("--backend", "mpi", "--ranks", 2, "--algo", "vendor", "--out-of-place")
    sweep = ("--mode", "stream", "--sizes", ALL, "-n", 12)
    for _ in range(launches):
        ours.append(times(*job, *sweep, python=prefix / "bin/python"))
        theirs.append(imb(prefix))
    pairs = {
        size: (min(run[size]["vendor"] for run in ours), min(run[size] for run in theirs))
        for size in ours[0]
    }
    off = {size: abs(a - b) / max(0.15 * b, 0.1) for size, (a, b) in pairs.items()}
    size = max(off, key=off.__getitem__)
    value = (
        f"{sum(each <= 1 for each in off.values())} of {len(off)} sizes are within; worst at "
        f"{format_size(size)}: {pairs[size][0]:.3g} µs against {pairs[size][1]:.3g}"
    )
    case = f"`vendor` on Intel MPI against `IMB-MPI1`, the best of {launches} launches of each"
    return Figure(case, "measured", value, "within 15% or 0.1 µs", off[size] <= 1)


def _groups() -> Figure:
    errors, size = [], effort("1M", "2M")
    for topo, groups in (
        ("ring", "strided:size=2"),
        ("ring", "strided:size=4"),
        ("switch:radix=4", "strided:size=2"),
    ):
        where = ("--topo", topo, "--ranks", 8, "--groups", groups, "--emulate", "100mbit")
        job = (*where, "--algo", "ring,halving", "--sizes", size)
        ran = {row["algo"]: float(row["time_us"]) for row in rows("run", *job, "-n", 4)}
        errors += [abs(float(row["time_us"]) / ran[row["algo"]] - 1) for row in rows("sim", *job)]
    value = f"{statistics.median(errors):.1%} in the median, {max(errors):.1%} at worst"
    case = f"Groups that share links against `arb sim`, {len(errors)} cases at {size}"
    return Figure(case, "emulated", value, "within 15%", max(errors) <= 0.15)


def _trace() -> Figure:
    shapes = {"Input Dims": [[64, 512], [512, 512]], "Input type": ["float"] * 2, "External id": 1}
    other = {
        "ph": "X",
        "cat": "cpu_op",
        "name": "aten::mm",
        "pid": 1,
        "tid": 1,
        "ts": 1.5,
        "args": shapes,
    }
    block = ", ".join(map(json.dumps, [other | {"name": "gloo:all_reduce"}, *[other] * 999]))
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "trace.json")
        with file.open("w") as stream:
            stream.writelines(
                ['{"traceEvents": [', *[block + ", "] * (200_000_000 // len(block)), block, "]}"]
            )
        done = arb("sim", "--algo", "ring", "--replay", file)
    met = not done.code and done.seconds <= 30 and done.peak_bytes <= 2e9
    value = f"{done.seconds:.1f} s, {done.peak_bytes / 1e9:.2f} GB"
    return Figure(
        "Reading a made-up trace of 200 MB", "measured", value, "at most 30 s and 2 GB", met
    )


def measure() -> Iterator[Figure]:
    yield from _shared_memory()
    yield _imb()
    yield _trace()
    for row in rows("run", *CUBE, "--collective", "reduce_scatter,allgather"):
        if row["algo"] == "hring":
            over = float(row["time_us"]) / float(row["bound_us"])
            case = f"`hring` over its bound on the 3-cube at 4 MiB: {row['collective']}"
            yield Figure(case, "emulated", f"{over:.2f}×", "at most 1.3×", over <= 1.3)
    yield _groups()
