"""The Python API against the C loop, and the DDP hook against stock Gloo, on two ranks.

Contenders take turns within one launch, so that a busy machine slows them alike.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

from benchmarks.harness import ROOT, Figure, Unavailable

CALLS = 100
WIDTH, LAYERS, BATCH = 1024, 4, 4  # 17 MB of gradients from little arithmetic


def measure() -> Iterator[Figure]:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr", "127.0.0.1"]
    done = subprocess.run(
        [*torchrun, "--nproc-per-node", "2", "-m", "benchmarks.training"],
        env=os.environ | {"PYTHONPATH": str(ROOT / "scripts"), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise Unavailable(done.stderr.strip())
    calls, steps = json.loads(done.stdout.splitlines()[-1])
    for size, times in calls.items():
        for kind in ("numpy array", "torch tensor"):
            extra = (times[kind] - times["C"]) * 1e6
            value = f"{extra:.2f} µs above {times['C'] * 1e6:.2f} µs"
            case = f"Python API against the C loop, {kind}, {size} B"
            yield Figure(case, "measured", value, "at most 5 µs", extra <= 5)
    ratio = steps["stock"] / steps["hook"]
    times = ", ".join(f"{name} {seconds * 1e3:.1f} ms" for name, seconds in steps.items())
    case = f"DDP step, {LAYERS} layers of {WIDTH}×{WIDTH}, batch {BATCH}"
    yield Figure(case, "measured", f"{ratio:.2f}× ({times})", "1.3× stock Gloo", ratio >= 1.3)


def _take_turns(timers: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    samples = [{name: timer() for name, timer in timers.items()} for _ in range(rounds)]
    return {name: median(sample[name] for sample in samples[3:]) for name in timers}


def _seconds(calls: int, function: Callable[..., object], *arguments: object) -> float:
    function(*arguments)  # brings the ranks into step
    began = time.perf_counter()
    for _ in range(calls):
        function(*arguments)
    return (time.perf_counter() - began) / calls


def _calls(size: int) -> dict[str, float]:
    import torch

    from allreduce_bench import Allreduce

    with Allreduce(transport="shm") as allreduce:
        tensor = allreduce(torch.zeros(size // 4))
        (collective,) = (bound.native for bound in allreduce._bound.values())
        collective.buffer.zero()
        timers = {
            "C": lambda: collective.time(2, CALLS, None, None)[1],
            "numpy array": partial(_seconds, CALLS, allreduce, tensor.numpy()),
            "torch tensor": partial(_seconds, CALLS, allreduce, tensor),
        }
        return _take_turns(timers, 200)


def _steps() -> dict[str, float]:
    import torch
    from torch import nn
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

    from allreduce_bench import Allreduce, ddp_hook

    def trainer(*hook: object) -> Callable[[], None]:
        layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
        model, inputs = nn.parallel.DistributedDataParallel(layers), torch.randn(BATCH, WIDTH)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        if hook:
            model.register_comm_hook(*hook)

        def step() -> None:
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()

        return step

    hooks = {"stock": (), "hook": (Allreduce(), ddp_hook), "no communication": (None, noop_hook)}
    return _take_turns({name: partial(_seconds, 3, trainer(*h)) for name, h in hooks.items()}, 15)


def _rank() -> None:
    import torch.distributed as dist

    dist.init_process_group("gloo")
    found = [{size: _calls(size) for size in (8, 16384)}, _steps()]
    if dist.get_rank() == 0:
        print(json.dumps(found))
    dist.destroy_process_group()


if __name__ == "__main__":
    _rank()
