"""A program that knows nothing of arb. Each rank checks its results, and says what ran them.

Its one argument, if any, is the backend's name. Each rank prints one line of JSON.
"""

import json
import os
import statistics
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import distributed_c10d


def runner_of(group, device="cpu"):
    backend = group._get_backend(torch.device(device))
    return getattr(backend, "wrapped_pg", backend).name()


def time_small_sums(rank, ranks):
    """Return the median seconds of 100 allreduces."""
    seconds = []
    for _ in range(100):
        data = torch.full((256,), rank + 1.0)
        began = time.perf_counter()
        dist.all_reduce(data)
        seconds.append(time.perf_counter() - began)
        assert data.tolist() == [ranks * (ranks + 1) / 2] * 256
    return statistics.median(seconds)


def train(rank, ranks):
    """Return whether DDP has read the backend's memory as if it were Gloo's."""
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1, bias=False))
    for _ in range(3):
        model.zero_grad()
        model(torch.full((1, 4), float(rank))).sum().backward()
        assert model.module.weight.grad.tolist() == [[(ranks - 1) / 2] * 4]
    return "gloo_num_threads" in model._get_ddp_logging_data()


def check_that_it_passes_for_gloo(group):
    backend = group._get_backend(torch.device("cpu"))
    assert dist.get_backend(group) == group._get_backend_name() == "gloo"
    dist.monitored_barrier(group)
    if dist.get_debug_level() != dist.DebugLevel.DETAIL:  # which wraps the backend
        assert isinstance(backend, dist.ProcessGroupGloo)
        distributed_c10d._set_pg_timeout(timedelta(seconds=123), group)
        assert backend.options._timeout == timedelta(seconds=123)


def main(backend=None, **where):
    dist.init_process_group(backend, timeout=timedelta(seconds=120), **where)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    found = {"rank": rank, "seconds": time_small_sums(rank, ranks), "cast": train(rank, ranks)}
    assert dist.group.WORLD.name() == "gloo"
    named = dist.new_group(backend="gloo")
    check_that_it_passes_for_gloo(named)
    dist.broadcast(word := torch.tensor([rank]), ranks - 1, named)
    assert word.item() == ranks - 1
    by_device = dist.new_group(backend="cpu:gloo")
    last = dist.new_group([ranks - 1], backend="gloo")
    if rank == ranks - 1:
        dist.all_reduce(word, group=last)
        assert word.item() == rank and dist.get_process_group_ranks(last) == [rank]
    runners = {runner_of(group) for group in (dist.group.WORLD, named, by_device)}
    runners.add(runner_of(named, "cuda"))
    dist.Backend.register_backend("built_on_gloo", dist.ProcessGroupGloo, devices=["cpu"])
    own = {runner_of(dist.new_group(backend="built_on_gloo"))}
    own.add(dist.ProcessGroupGloo(dist.HashStore(), 0, 1).name())
    found |= {"runners": sorted(runners), "own": sorted(own)}
    os.write(1, f"{json.dumps(found)}\n".encode())
    dist.barrier()


if __name__ == "__main__":
    if "RANK" not in os.environ:
        os.environ.update(RANK=os.environ["SLURM_PROCID"], WORLD_SIZE=os.environ["SLURM_NTASKS"])
    main(*sys.argv[1:])
    dist.destroy_process_group()
