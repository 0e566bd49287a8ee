"""What limits the collectives on one host: kernels, memory, and the choice that `auto` makes."""

import time
from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import Any

from allreduce_bench.elements import FLOATS
from allreduce_bench.units import format_size

from .harness import Figure, effort, rows, times
from .peers import WHEELS, environment
from .pinned import pinned
from .shm import SHM
from .sizes import ALL, SMALL, at_all_sizes
from .turns import gain, on_ranks, seconds, take_turns

TYPES_JOB = ("run", "--algo", "auto", *SHM, "--mode", "stream", "--sizes", "1M", "-n", 8)
SCHEDULES = ("auto", "ring", "halving", "tree", "oneshot", "twoshot")

Ratios = dict[tuple[str, str], float]  # by type and operator


def _over_the_float32_sum(launches: int, *flags: object, **how: Any) -> Ratios:
    """Return each case's time over that of the float32 sum in its launch, in the median."""
    ratios: dict[tuple[str, str], list[float]] = {}
    for _ in range(launches):
        found = rows(*TYPES_JOB, *flags, **how)
        each = {(r["dtype"], r["op"]): float(r["time_us"]) for r in found if r["algo"] == "auto"}
        for case, took in each.items():
            ratios.setdefault(case, []).append(took / each["float32", "sum"])
    return {case: median(own) for case, own in ratios.items()}


def _slowest(title: str, ratios: Ratios, ranks: int, limit: float) -> Figure:
    worst = max(ratios, key=ratios.__getitem__)
    value = f"{ratios[worst]:.2f}× at worst ({' '.join(worst)})"
    case = f"{title} over the float32 sum, 1 MiB, {ranks} pinned ranks"
    return Figure(case, "measured", value, f"at most {limit}×", ratios[worst] <= limit)


def _integer_averages(ratios: Ratios) -> Ratios:
    return {case: r for case, r in ratios.items() if case[0] not in FLOATS and case[1] == "avg"}


def _types() -> Iterator[Figure]:
    """Open MPI pins two ranks itself. Three ranks must divide by a number that no shift gives."""
    every_case = ("--backend", "mpi", "--ranks", 2, "--dtype", "all", "--op", "all")
    ratios = _over_the_float32_sum(effort(3, 5), *every_case)
    floats = {case: ratio for case, ratio in ratios.items() if case[0] in FLOATS}
    yield _slowest("Any floating type and operator", floats, 2, 1.5)
    yield _slowest("Integer `avg`", _integer_averages(ratios), 2, 3)
    flags = ("--backend", "gloo", "--dtype", "float32,int8,uint8,int32,int64", "--op", "sum,avg")
    ratios = _over_the_float32_sum(effort(1, 5), *flags, **pinned(3))
    yield _slowest("Integer `avg`", _integer_averages(ratios), 3, 3)


def _floor() -> dict[str, float]:
    import numpy as np

    from allreduce_bench import Allreduce

    allreduce, (a, b) = Allreduce(), np.ones((2, 16 << 20), "float32")

    def add() -> float:
        time.sleep(0.05 * allreduce.rank)  # rank 0 has the memory to itself
        return 0 if allreduce.rank else seconds(3, np.add, a, b, a)

    return take_turns({"add": add, "ours": partial(seconds, 3, allreduce, a)}, 15)


def _best_of_mpi() -> Figure:
    """Every algorithm of every library runs at every size. On shared memory, arb pins the ranks."""
    job = ("--backend", "mpi", "--ranks", 2, *SHM, "--algo", "auto,vendor:algo=all")
    sweep = ("--mode", "stream", "--sizes", ALL, "-n", effort(6, 12))
    ratios: dict[int, float] = {}
    for library in WHEELS:
        python = environment(library) / "bin/python"
        for size, each in times(*job, *sweep, python=python, limit=1800).items():
            ours = each.pop("auto")
            ratios[size] = min(ratios.get(size, float("inf")), min(each.values()) / ours)
    case = (
        "Speedup of `auto` over the best algorithm of the best MPI, 2 pinned ranks, 8 B to 64 MiB"
    )
    return gain(case, ratios, 1.5, 2.5)


def _choice(where: str, *flags: object, **how: Any) -> Figure:
    found = at_all_sizes("--algo", ",".join(SCHEDULES), *flags, small=f"{SMALL},4K", **how)
    over, size = max(
        (each["auto"] / min(each[name] for name in SCHEDULES), size) for size, each in found.items()
    )
    case = f"`auto` over the best schedule on {where}, 2 pinned ranks, 8 B to 64 MiB"
    value = f"{over:.2f}× at worst ({format_size(size)})"
    return Figure(case, "measured", value, "at most 1.15×", over <= 1.15)


def measure() -> Iterator[Figure]:
    yield from _types()
    found = on_ranks(_floor)
    over = found["ours"] / found["add"]
    value = f"{over:.2f}× ({found['ours'] * 1e3:.1f} ms against {found['add'] * 1e3:.1f})"
    case = "64 MiB on 2 ranks, over one process that adds two such buffers"
    yield Figure(case, "measured", value, "at most 1.3×", over <= 1.3)
    mpi = ("--backend", "mpi", "--ranks", 2)
    yield _choice("shared memory", *mpi, *SHM, samples=20)
    yield _choice("Open MPI's `p2p`", *mpi, "--transport", "p2p", samples=20)
    gloo = ("--backend", "gloo", "--transport", "p2p")
    yield _choice("Gloo's `p2p`", *gloo, samples=60, launches=1, **pinned(2))
    yield _best_of_mpi()
