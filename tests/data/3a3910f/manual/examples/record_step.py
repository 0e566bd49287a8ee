"""Record one training step of DDP or FSDP2, for `arb run --replay`.

torchrun --standalone --nproc-per-node 2 examples/record_step.py fsdp step.json.gz
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def make(kind):
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)), nn.Linear(512, 8))
    if kind == "ddp":
        return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in model:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def step(model):
    loss = model(torch.randn(8, 512)).square().mean()
    loss.backward()
    dist.all_reduce(loss.detach())


def main(kind="fsdp", file="step.json.gz"):
    dist.init_process_group("gloo")
    model = make(kind)
    for _ in range(2):  # DDP settles its buckets
        step(model)
    with torch.profiler.profile(record_shapes=True) as profile:
        step(model)
    if dist.get_rank() == 0:
        profile.export_chrome_trace(file)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
