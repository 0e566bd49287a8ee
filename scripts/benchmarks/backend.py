"""The torch backend against Gloo: each collective, whole steps, and more ranks than cores."""

import runpy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from .harness import ROOT, Figure, effort
from .turns import SIZES, gain, on_ranks, seconds, take_turns

WIDTH, LAYERS, BATCH = 1024, 4, 4  # 17 MB of gradients from little arithmetic
HIDDEN, BLOCKS = 256, 8  # of the model that decodes one token
STEPS = {  # the speedup that each should reach
    "DDP step": 1.5,
    "FSDP2 step": 1.5,
    "Tensor-parallel decoding step": 3,
    "Tensor-parallel decoding step through DTensor": 3,
}


def _groups() -> dict[str, Any]:
    import torch.distributed as dist

    import allreduce_bench.torch_backend  # noqa: F401

    return {name: dist.new_group(backend=name) for name in ("gloo", "arb")}


def _collectives() -> dict[str, dict[int, float]]:
    import torch
    import torch.distributed as dist

    groups, ranks = _groups(), dist.get_world_size()
    found: dict[str, dict[int, float]] = {}
    for size in SIZES:
        block = torch.zeros(max(size // 4 // ranks, 1))
        whole = block.repeat(ranks)
        for name, call in {
            "Allreduce": partial(dist.all_reduce, whole),
            "Reduce-scatter": partial(dist.reduce_scatter_single, block, whole),
            "All-gather": partial(dist.all_gather_single, whole, block),
        }.items():
            calls = 10 if size < 1 << 20 else 1
            timers = {n: partial(seconds, calls, partial(call, group=g)) for n, g in groups.items()}
            times = take_turns(timers, 9 if ranks == 2 else 3)
            found.setdefault(name, {})[size] = times["gloo"] / times["arb"]
    return found


def decoder(group: Any) -> Callable[[], object]:
    """The step of the README's example."""
    return runpy.run_path(str(ROOT / "examples/tensor_parallel.py"))["decoder"](group)


def _step(name: str, group: Any) -> Callable[[], object]:
    import torch
    from torch import nn
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    # By its name, or torch's caches would take one group's mesh for the other's.
    mesh = DeviceMesh.from_group(group, "cpu", mesh_dim_names=(group.group_name,))
    if name == "Tensor-parallel decoding step":
        return decoder(group)
    if name.endswith("DTensor"):
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        blocks = (
            nn.Sequential(nn.Linear(HIDDEN, 4 * HIDDEN), nn.GELU(), nn.Linear(4 * HIDDEN, HIDDEN))
            for _ in range(BLOCKS)
        )
        model = nn.Sequential(*(parallel.parallelize_module(each, mesh, plan) for each in blocks))
        return torch.no_grad()(lambda: model(torch.ones(1, HIDDEN)).sum().item())
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    if name.startswith("DDP"):
        model = nn.parallel.DistributedDataParallel(model, process_group=group)
    else:
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
    inputs, optimizer = torch.randn(BATCH, WIDTH), torch.optim.SGD(model.parameters(), lr=1e-3)

    def step() -> None:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    return step


def _steps() -> dict[str, dict[str, float]]:
    groups = _groups().items()
    return {
        name: take_turns({n: partial(seconds, 3, _step(name, g)) for n, g in groups}, 15)
        for name in STEPS
    }


def measure() -> Iterator[Figure]:
    for name, times in on_ranks(_steps).items():
        ratio = times["gloo"] / times["arb"]
        value = f"{ratio:.2f}× ({times['arb'] * 1e3:.1f} ms against {times['gloo'] * 1e3:.1f})"
        case, target = f"Speedup over Gloo, 2 ranks: {name}", f"at least {STEPS[name]}×"
        yield Figure(case, "measured", value, target, ratio >= STEPS[name])
    for ranks in effort([2, 8], [2, 4, 8]):
        for name, ratios in on_ranks(_collectives, ranks).items():
            case = f"Speedup over Gloo, {ranks} ranks, 8 B to 64 MiB: {name}"
            yield gain(case, ratios, 5 if ranks == 2 else 1)
