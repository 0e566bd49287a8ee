"""What limits the collectives on one host: kernels, memory, and the choice that `auto` makes."""

import time
from collections.abc import Iterator
from functools import partial
from statistics import median

from allreduce_bench.elements import FLOATS
from allreduce_bench.units import format_size

from .harness import Figure, rows, times
from .peers import WHEELS, environment
from .shm import SHM, SIZES
from .turns import gain, on_ranks, seconds, take_turns

JOB = ("run", "--backend", "mpi", "--transport", "shm", "--mode", "stream", "--algo", "auto")
LAUNCHES = 5


def _types(ranks: int) -> Iterator[Figure]:
    ratios: dict[tuple[str, str], list[float]] = {}
    for _ in range(LAUNCHES):
        found = rows(
            *JOB, "--ranks", ranks, "--sizes", "1M", "--dtype", "all", "--op", "all", "-n", 8
        )
        each = {(r["dtype"], r["op"]): float(r["time_us"]) for r in found if r["algo"] == "auto"}
        for case, took in each.items():
            ratios.setdefault(case, []).append(took / each["float32", "sum"])
    integers = [case for case in ratios if case[0] not in FLOATS and case[1] == "avg"]
    floats = [case for case in ratios if case[0] in FLOATS]
    kinds = [("Integer `avg`", 3, integers), ("Any floating type and operator", 1.5, floats)]
    for title, limit, wanted in kinds[: 1 + (ranks == 2)]:
        worst, case = max((median(ratios[case]), case) for case in wanted)
        value = f"{worst:.2f}× at worst ({' '.join(case)})"
        title += f" over the float32 sum, 1 MiB, {ranks} ranks"
        yield Figure(title, "measured", value, f"{limit}×", worst <= limit)


def _floor() -> dict[str, float]:
    import numpy as np

    from allreduce_bench import Allreduce

    allreduce, (a, b) = Allreduce(), np.ones((2, 16 << 20), "float32")

    def add() -> float:
        time.sleep(0.05 * allreduce.rank)  # rank 0 has the memory to itself
        return 0 if allreduce.rank else seconds(3, np.add, a, b, a)

    return take_turns({"add": add, "ours": partial(seconds, 3, allreduce, a)}, 15)


def _best_of_mpi() -> Figure:
    ratios: dict[int, float] = {}
    for library in WHEELS:
        job = ("--backend", "mpi", "--ranks", 2, *SHM, "--algo", "auto,vendor:algo=all", "-n", 8)
        for size, each in times(*job, python=environment(library) / "bin/python").items():
            ours = each.pop("auto")
            ratios[size] = min(ratios.get(size, float("inf")), min(each.values()) / ours)
    return gain("`auto` against the best algorithm of the best MPI", ratios, 1.25, 2)


def _choice(backend: str, transport: str) -> Figure:
    job = ("--backend", backend, "--transport", transport, "--ranks", 2, "--mode", "stream")
    algos = "auto,ring,halving,tree,oneshot,twoshot"
    found = times(*job, "--algo", algos, "--sizes", f"{SIZES},4K", "--runs", 3, "-n", 20)
    over, size = max(
        (each["auto"] / min(each[name] for name in algos.split(",")), size)
        for size, each in found.items()
    )
    case = f"`auto` over the best schedule, {backend}, {transport}"
    return Figure(
        case, "measured", f"{over:.2f}× at worst ({format_size(size)})", "1.15×", over <= 1.15
    )


def measure() -> Iterator[Figure]:
    yield from _types(2)
    yield from _types(3)
    found = on_ranks(_floor)
    over = found["ours"] / found["add"]
    value = f"{over:.2f}× ({found['ours'] * 1e3:.1f} ms against {found['add'] * 1e3:.1f})"
    yield Figure(
        "64 MiB over one process adding two buffers", "measured", value, "1.3×", over <= 1.3
    )
    for setting in (("mpi", "shm"), ("mpi", "p2p"), ("gloo", "p2p")):
        yield _choice(*setting)
    yield _best_of_mpi()
