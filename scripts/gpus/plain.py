"""One rank of torchrun: `plain.py DEVICE BYTES…` prints a plain all_reduce's µs at each size.

It uses none of arb. As nccl-tests does, it times calls back to back by the host's clock.
"""

import json
import os
import statistics
import sys
import time

import torch
import torch.distributed as dist

BATCHES, CALLS = 5, 20


def microseconds(size: int, device: str) -> float:
    """The median batch, on the slowest rank."""
    data, times = torch.zeros(size // 4, device=device), []
    finish = torch.get_device_module(device).synchronize
    for _ in range(1 + BATCHES):
        dist.all_reduce(data)
        finish()
        began = time.perf_counter()
        for _ in range(CALLS):
            dist.all_reduce(data)
        finish()
        times.append((time.perf_counter() - began) / CALLS * 1e6)
    slowest = torch.tensor(times[1:], device=device)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return statistics.median(slowest.tolist())


def main(device: str, *sizes: str) -> None:
    if os.environ.get("ARB_SHARE_GPU") == "1":
        os.environ["NCCL_HOSTID"] = f"arb-{os.environ['RANK']}"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    times = {size: microseconds(int(size), device) for size in sizes}
    if dist.get_rank() == 0:
        print(json.dumps(times), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
