"""The Python API against the C loop, and the DDP hook against stock Gloo, on two ranks."""

from collections.abc import Callable, Iterator
from functools import partial

from .harness import Figure
from .turns import on_ranks, seconds, take_turns

CALLS = 100
WIDTH, LAYERS, BATCH = 1024, 4, 4  # 17 MB of gradients from little arithmetic


def measure() -> Iterator[Figure]:
    calls, steps = on_ranks(_rank)
    for size, times in calls.items():
        for kind in ("numpy array", "torch tensor"):
            extra = (times[kind] - times["C"]) * 1e6
            value = f"{extra:.2f} µs above {times['C'] * 1e6:.2f} µs"
            case = f"Python API against the C loop, {kind}, {size} B"
            yield Figure(case, "measured", value, "at most 1.5 µs", extra <= 1.5)
    ratio = steps["stock"] / steps["hook"]
    times = ", ".join(f"{name} {time * 1e3:.1f} ms" for name, time in steps.items())
    case = f"Speedup of a DDP step with the hook over Gloo, {LAYERS} layers of {WIDTH}×{WIDTH}"
    yield Figure(case, "measured", f"{ratio:.2f}× ({times})", "at least 1.3×", ratio >= 1.3)


def _calls(size: int) -> dict[str, float]:
    import torch

    from allreduce_bench import Allreduce

    with Allreduce(transport="shm") as allreduce:
        tensor = allreduce(torch.zeros(size // 4))
        (collective,) = (plan.collective for plan in allreduce._communicator.plans.values())
        collective.buffer.zero()
        timers = {
            "C": lambda: collective.time(2, CALLS, None, None)[1],
            "numpy array": partial(seconds, CALLS, allreduce, tensor.numpy()),
            "torch tensor": partial(seconds, CALLS, allreduce, tensor),
        }
        return take_turns(timers, 200)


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
    return take_turns({name: partial(seconds, 3, trainer(*h)) for name, h in hooks.items()}, 15)


def _rank() -> object:
    return [{size: _calls(size) for size in (8, 16384)}, _steps()]
