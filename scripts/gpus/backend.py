"""One rank of torchrun: `backend.py DEVICE` checks the torch backend beside NCCL."""

import os
import sys

import torch
import torch.distributed as dist

import allreduce_bench.torch_backend  # noqa: F401


def check(device: str) -> None:
    if device == "cuda":
        gpu = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(gpu)
        dist.init_process_group("cpu:arb,cuda:nccl", device_id=gpu)
        if dist.group.WORLD.bound_device_id != gpu:
            sys.exit("the group has lost its device_id")
    else:
        dist.init_process_group("arb")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for place in ("cpu", device):
        dist.all_reduce(data := torch.ones(4099, device=place))
        if set(data.tolist()) != {ranks}:
            sys.exit(f"all_reduce is wrong on {place}")
    # Every rank sends first, which deadlocks on NCCL unless the two really are one batch.
    sent, received = (torch.full((1 << 22,), value, device=device) for value in (rank, -1))
    ahead, behind = (rank + 1) % ranks, (rank - 1) % ranks
    batch = [dist.P2POp(dist.isend, sent, ahead), dist.P2POp(dist.irecv, received, behind)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    if not received.eq(behind).all():
        sys.exit(f"batch_isend_irecv is wrong on {device}")
    dist.destroy_process_group()


if __name__ == "__main__":
    if os.environ.get("ARB_SHARE_GPU") == "1":
        os.environ["NCCL_HOSTID"] = f"arb-{os.environ['RANK']}"
    check(sys.argv[1])
