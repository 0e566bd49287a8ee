"""Contenders that take turns within one launch, so that a busy machine slows them alike."""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from allreduce_bench.units import format_size, parse_series

from .harness import LIMIT, ROOT, Figure, finish, succeeded
from .sizes import ALL

SIZES = parse_series(ALL)
RANK_VARIABLES = {
    "PYTHONPATH": str(ROOT / "scripts"),
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def torchrun(ranks: int) -> list[str]:
    """Return the words that make Python start torchrun, with `ranks` ranks on this host."""
    where = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", str(ranks)]
    no_logs = ["--log-dir", os.devnull]  # otherwise torchrun leaves a folder in /tmp
    return ["-m", "torch.distributed.run", *no_logs, *where]


def on_ranks(
    function: Callable[[], object], ranks: int = 2, python: Path | str = sys.executable, **env: str
) -> Any:
    """Return what `function` returns on rank 0 of a torchrun whose default group is Gloo's."""
    command = [
        str(python),
        *torchrun(ranks),
        "-m",
        __name__,
        function.__module__,
        function.__name__,
    ]
    done = succeeded(finish(command, LIMIT, **(env | RANK_VARIABLES)))
    return json.loads(done.out.splitlines()[-1])


def take_turns(timers: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    samples = [{name: timer() for name, timer in timers.items()} for _ in range(rounds + 2)]
    return {name: median(sample[name] for sample in samples[2:]) for name in timers}


def seconds(calls: int, function: Callable[..., object], *arguments: object) -> float:
    function(*arguments)  # brings the ranks into step
    began = time.perf_counter()
    for _ in range(calls):
        function(*arguments)
    return (time.perf_counter() - began) / calls


def gain(case: str, ratios: dict[Any, float], least: float, mean: float = 0) -> Figure:
    """Return the figure for the speedup at each size. The targets are its worst and its mean."""
    size, typical = min(ratios, key=ratios.__getitem__), geometric_mean(ratios.values())
    value = f"{ratios[size]:.2f}× at worst ({format_size(int(size))})"
    value += f", {typical:.2f}× in geometric mean"
    target = f"at least {least:.3g}×"
    if mean:
        target += f", and {mean:g}× in the mean"
    return Figure(case, "measured", value, target, ratios[size] >= least and typical >= mean)


if __name__ == "__main__":
    import importlib

    import torch.distributed as dist

    dist.init_process_group("gloo")
    found = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])()
    if dist.get_rank() == 0:
        print(json.dumps(found))
    dist.destroy_process_group()
