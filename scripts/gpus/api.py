"""One rank of torchrun: `api.py DEVICE LIBRARY` checks the Python API, `api.py DEVICE` the hook."""

import itertools
import os
import runpy
import sys
from collections.abc import Callable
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
    if library == "nccl":
        check_own_communicator(rank, len(ranks))
    dist.destroy_process_group()


def check_own_communicator(rank: int, ranks: int) -> None:
    """A message of the user's is pending across a call, and the group outlives the Allreduce."""
    dist.all_reduce(torch.ones(1))
    letter, received, data = torch.full((2,), 100.0), torch.zeros(2), torch.ones(2 * ranks)

    def post(operation: object, tensor: torch.Tensor, peer: int) -> list[dist.Work]:
        return dist.batch_isend_irecv([dist.P2POp(operation, tensor, peer)])

    def exchange(between: Callable[[], object]) -> None:
        works = post(dist.isend, letter, 1) if rank == 0 else []
        between()
        works += post(dist.irecv, received.zero_(), 0) if rank == 1 else []
        for work in works:
            work.wait()

    with Allreduce(algo="ring", timeout=60) as allreduce:
        allreduce(data)  # making a connection waits for the peer, so both are made first
        exchange(lambda: None)
        exchange(lambda: allreduce(data.fill_(1)))
    dist.all_reduce(count := torch.ones(1))
    if set(data.tolist()) != {ranks} or (rank == 1 and not received.equal(letter)):
        sys.exit("a pending send was mixed up with the Allreduce's messages")
    if count.item() != ranks:
        sys.exit("the group is wrong after the Allreduce was closed")


if __name__ == "__main__":
    if os.environ.get("ARB_SHARE_GPU") == "1":
        os.environ["NCCL_HOSTID"] = f"arb-{os.environ['RANK']}"
    if len(sys.argv) == 3:
        check(*sys.argv[1:])
    else:
        example = runpy.run_path(str(Path(__file__).resolve().parents[2] / "examples/ddp.py"))
        sys.exit(example["main"]("ring", sys.argv[1]))
