"""One rank of torchrun: `api.py DEVICE LIBRARY` checks the Python API, `api.py DEVICE` the hook."""

import itertools
import os
import runpy
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from allreduce_bench import Allreduce

LARGE = 16 << 20


def values(rank: int, count: int, dtype: torch.dtype) -> torch.Tensor:
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(0, 9, (2, count), generator=generator, device="cpu").to(dtype)


def check(device: str, library: str) -> None:
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group(library)
    rank, ranks = dist.get_rank(), range(dist.get_world_size())
    torch.set_default_device(device)  # arb's own host tensors must stay on the host
    for algo in ("auto", "ring", "tree"):
        with Allreduce(algo=algo, timeout=60) as allreduce:
            before = torch.cuda.memory_allocated()
            for count, dtype in itertools.product((1, 300_007), (torch.float32, torch.bfloat16)):
                right = sum(values(other, count, dtype) for other in ranks)
                for place in (device, "cpu"):
                    dense, strided = (values(rank, count, dtype).to(place) for _ in range(2))
                    allreduce(dense)
                    allreduce(strided.T)
                    if not (dense.cpu().equal(right) and strided.cpu().equal(right)):
                        sys.exit(f"{algo} is wrong on {2 * count} {dtype} on {place}")
            del dense, strided
            allreduce(torch.zeros(LARGE // 4))
            if (kept := torch.cuda.memory_allocated() - before) > LARGE // 2:
                sys.exit(f"{algo} keeps {kept} bytes on the GPU between calls")
    dist.destroy_process_group()


if __name__ == "__main__":
    if os.environ.get("ARB_SHARE_GPU") == "1":
        os.environ["NCCL_HOSTID"] = f"arb-{os.environ['RANK']}"
    if len(sys.argv) == 3:
        check(*sys.argv[1:])
    else:
        example = runpy.run_path(str(Path(__file__).resolve().parents[2] / "examples/ddp.py"))
        sys.exit(example["main"]("ring", sys.argv[1]))
