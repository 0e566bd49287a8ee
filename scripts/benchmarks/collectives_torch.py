"""All-to-all, broadcast and reduce through `torch.distributed`, against Gloo."""

import itertools
import random
from collections.abc import Callable, Iterator
from functools import partial
from statistics import geometric_mean
from typing import Any

from allreduce_bench.units import format_size

from .harness import Figure, effort
from .hosts import on_hosts, require_namespaces
from .tcp import groups_to_compare, race
from .turns import SIZES, on_ranks, seconds

UNEVEN = "All-to-all with new splits at each call"


def _slowest(calls: int, call: Callable[[], object]) -> float:
    """Return the seconds per call of the slowest rank, since a root may finish first."""
    import torch
    import torch.distributed as dist

    own = torch.tensor(seconds(calls, call), dtype=torch.float64)
    dist.all_reduce(own, dist.ReduceOp.MAX)
    return own.item()


def _uneven(data: Any, group: Any) -> Callable[[], object]:
    """Return a function that runs an all-to-all of `data` on two ranks, with changing splits."""
    import torch.distributed as dist

    draw, rank, count = random.Random(0), dist.get_rank(), len(data)
    room, arguments = data.repeat(2), []
    for _ in range(101):
        table = [[kept, count - kept] for kept in (draw.randint(0, count) for _ in range(2))]
        received = [row[rank] for row in table]
        arguments.append((room[: sum(received)], data, received, table[rank], group))
    upcoming = itertools.cycle(arguments)
    return lambda: dist.all_to_all_single(*next(upcoming))


def _timer(name: str, data: Any, out: Any, group: Any) -> Callable[[], float]:
    import torch.distributed as dist

    if name == UNEVEN:
        call = _uneven(data, group)
    elif name == "All-to-all":
        call = partial(dist.all_to_all_single, out, data, group=group)
    else:
        call = partial(dist.broadcast if name == "Broadcast" else dist.reduce, data, 0, group=group)
    return partial(_slowest, 20 if data.nbytes < 1 << 20 else 1, call)


def _speedups() -> dict[str, dict[int, float]]:
    import torch

    groups = groups_to_compare()
    found: dict[str, dict[int, float]] = {}
    for size in SIZES:
        data, out = torch.zeros(size // 4), torch.zeros(size // 4)
        rounds = effort(9 if size < 8 << 20 else 3, 15)
        for name in ("All-to-all", "Broadcast", "Reduce", UNEVEN):
            ours, gloos = race(partial(_timer, name, data, out), groups, rounds)
            found.setdefault(name, {})[size] = gloos / ours
    return found


def _figures(where: str, found: dict[str, dict[str, float]], least: float) -> Iterator[Figure]:
    for name, ratios in found.items():
        worst, mean = min(ratios, key=ratios.__getitem__), geometric_mean(ratios.values())
        value = f"{mean:.2f}× in geometric mean, {ratios[worst]:.2f}× at worst"
        value += f" ({format_size(int(worst))})"
        case = f"Speedup over Gloo, 2 ranks on {where}, 8 B to 64 MiB: {name}"
        yield Figure(case, "measured", value, f"at least {least}× in the mean", mean >= least)


def measure() -> Iterator[Figure]:
    require_namespaces()
    yield from _figures("one host", on_ranks(_speedups), 5)
    yield from _figures("two hosts", on_hosts(_speedups), 2)
