"""Reduce-scatter, all-gather, out-of-place calls, groups, and reading a trace."""

import json
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from allreduce_bench.units import format_size

from .harness import Figure, arb, rows, times
from .peers import WHEELS, environment
from .shm import SHM, imb, speedup

CUBE = ("--algo", "hring", "--topo", "hypercube", "--sizes", "4M", "-n", 6)
JOB = ("--backend", "mpi", "--ranks", 2, *SHM, "--runs", 3, "-n", 12, "--out-of-place")


def _against_the_fastest(collective: str) -> dict[int, dict[str, float]]:
    """At each size, the launches of the library that leaves us the least gain."""
    algo = "ring,oneshot" if collective == "allreduce" else "ring"
    job = (*JOB, "--collective", collective, "--algo", algo)
    runs = [times(*job, python=environment(library) / "bin/python") for library in WHEELS]

    def gain(each: dict[str, float]) -> float:
        return each["vendor"] / min(each[name] for name in algo.split(","))

    return {size: min((run[size] for run in runs), key=gain) for size in runs[0]}


def _shared_memory() -> Iterator[Figure]:
    where = "shared memory, against the fastest MPI"
    for collective in ("reduce_scatter", "allreduce"):
        yield speedup(f"{collective}, {where}", _against_the_fastest(collective), 1, 2)
    found = _against_the_fastest("allgather")
    small = {size: each for size, each in found.items() if size <= 256 << 10}
    yield speedup(f"allgather up to 256 KiB, {where}", small, 1)
    yield speedup("The same above 256 KiB", {s: found[s] for s in found.keys() - small}, 1 / 1.1)


def _imb() -> Figure:
    """Launches of the two take turns. Each one's best counts, since the machine's pace varies."""
    prefix, ours, theirs = environment("Intel MPI"), [], []
    job = ("--backend", "mpi", "--ranks", 2, "--mode", "stream", "--sizes", "8..64M:4,64M")
    for _ in range(7):
        ours.append(
            times(
                *job, "--algo", "vendor", "--out-of-place", "-n", 12, python=prefix / "bin/python"
            )
        )
        theirs.append(imb(prefix))
    pairs = {
        size: (
            min(r[size]["vendor"] for r in ours),
            min(r[size] for r in theirs),
        )
        for size in ours[0]
    }
    off = {size: abs(a - b) / max(0.15 * b, 0.1) for size, (a, b) in pairs.items()}
    size = max(off, key=off.__getitem__)
    value = (
        "{:.3g} µs against {:.3g}".format(*pairs[size]) + f" at the worst size, {format_size(size)}"
    )
    value += f"; {sum(each <= 1 for each in off.values())} of {len(off)} sizes are within"
    return Figure(
        "`vendor` out of place against `IMB-MPI1`",
        "measured",
        value,
        "15% or 0.1 µs",
        off[size] <= 1,
    )


def _groups() -> Figure:
    errors = []
    for topo, groups in (
        ("ring", "strided:size=2"),
        ("ring", "strided:size=4"),
        ("switch:radix=4", "strided:size=2"),
    ):
        job = ("--topo", topo, "--ranks", 8, "--groups", groups, "--algo", "ring,halving")
        job += ("--sizes", "2M", "--emulate", "100mbit")
        ran = {row["algo"]: float(row["time_us"]) for row in rows("run", *job, "-n", 4)}
        errors += [abs(float(row["time_us"]) / ran[row["algo"]] - 1) for row in rows("sim", *job)]
    value = f"{statistics.median(errors):.1%} in the median, {max(errors):.1%} at worst"
    return Figure(
        "Groups that share links, against `sim`", "emulated", value, "15%", max(errors) <= 0.15
    )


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
    return Figure("Reading a made-up trace of 200 MB", "measured", value, "30 s, 2 GB", met)


def measure() -> Iterator[Figure]:
    yield from _shared_memory()
    yield _imb()
    yield _trace()
    for row in rows("run", *CUBE, "--collective", "reduce_scatter,allgather"):
        if row["algo"] == "hring":
            over, case = (
                float(row["time_us"]) / float(row["bound_us"]),
                f"`hring` {row['collective']}",
            )
            yield Figure(
                f"{case} over its bound, 3-cube", "emulated", f"{over:.2f}×", "1.3×", over <= 1.3
            )
    yield _groups()
