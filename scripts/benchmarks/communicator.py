"""What a call through the torch backend costs: when it is small, the first, or short of cores."""

import os
import time
from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import Any

from allreduce_bench.units import parse_series

from .harness import Figure, Unavailable, busy_processes
from .turns import gain, on_ranks, seconds, take_turns

CROWDED_SIZES = parse_series("8..4M:8,4M")


def _groups(*names: str) -> dict[str, Any]:
    import torch.distributed as dist
    from torch.testing._internal.distributed import fake_pg  # noqa: F401  (registers "fake")

    import allreduce_bench.torch_backend  # noqa: F401

    return {name: dist.new_group(backend=name) for name in names}


def _pin(core_number: int) -> None:
    """Keep every thread of this process on one of its cores."""
    core = sorted(os.sched_getaffinity(0))[core_number]
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), [core])


def _small_call() -> dict[str, float]:
    import torch
    import torch.distributed as dist

    groups, data = _groups("fake", "arb"), torch.zeros(2)
    _pin(dist.get_rank())
    calls = {name: partial(dist.all_reduce, data, group=group) for name, group in groups.items()}
    return take_turns({name: partial(seconds, 200, call) for name, call in calls.items()}, 200)


def _first_calls() -> list[float]:
    """Return the seconds of the first call in each size class up to 1 MiB, the slower rank's."""
    import torch
    import torch.distributed as dist

    (group,), found = _groups("arb").values(), []
    for size in parse_series("32..1M"):
        data = torch.zeros(size // 4)
        dist.barrier(group)
        began = time.perf_counter()
        dist.all_reduce(data, group=group)
        found.append(time.perf_counter() - began)
    dist.all_reduce(slowest := torch.tensor(found), dist.ReduceOp.MAX)
    return slowest.tolist()


def _speedups(groups: dict[str, Any]) -> dict[int, float]:
    """Compare means and not medians, so that the time slices which a rank loses count too."""
    import torch
    import torch.distributed as dist

    found = {}
    for size in CROWDED_SIZES:
        data, calls = torch.zeros(size // 4), 100 if size < 1 << 20 else 20
        timers = {
            name: partial(seconds, calls, partial(dist.all_reduce, data, group=group))
            for name, group in groups.items()
        }
        rounds = [{name: timer() for name, timer in timers.items()} for _ in range(5)]
        found[size] = sum(each["gloo"] for each in rounds) / sum(each["arb"] for each in rounds)
    return found


def _on_one_core() -> dict[int, float]:
    groups = _groups("gloo", "arb")
    _pin(0)
    return _speedups(groups)


def _unpinned() -> dict[int, float]:
    return _speedups(_groups("gloo", "arb"))


def _beside_a_busy_process(function: Any, cores: set[int]) -> dict[int, float]:
    with busy_processes([["taskset", "-c", ",".join(map(str, cores))]]):
        return on_ranks(function)


def measure() -> Iterator[Figure]:
    if len(cores := sorted(os.sched_getaffinity(0))) < 2:
        raise Unavailable("this needs two cores")
    times = on_ranks(_small_call)
    ratio = times["arb"] / times["fake"]
    value = f"{ratio:.2f}× ({times['arb'] * 1e6:.1f} µs against {times['fake'] * 1e6:.1f})"
    case = "`dist.all_reduce` of 8 B on 2 pinned ranks, over the `fake` backend"
    yield Figure(case, "measured", value, "at most 1.75×", ratio <= 1.75)

    first = on_ranks(_first_calls)
    value = f"{median(first) * 1e3:.1f} ms in the median, {max(first) * 1e3:.1f} at worst"
    case = "The first call of a size class, 2 ranks, 32 B to 1 MiB"
    yield Figure(case, "measured", value, "at most 5 ms", max(first) <= 0.005)

    case = "Speedup over Gloo, 8 B to 4 MiB: 2 ranks"
    yield gain(f"{case} moved to one core", on_ranks(_on_one_core), 1)
    yield gain(f"{case} beside a busy process", _beside_a_busy_process(_unpinned, set(cores)), 1)
    crowded = _beside_a_busy_process(_on_one_core, {cores[0]})
    yield gain(f"{case} and a busy process on one core", crowded, 1)
