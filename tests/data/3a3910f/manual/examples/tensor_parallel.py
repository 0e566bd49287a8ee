"""Decode tokens with each layer split over the ranks, as Megatron and vLLM do.

torchrun --standalone --nproc-per-node 2 examples/tensor_parallel.py arb    # or gloo
"""

import sys
import time

import torch
import torch.distributed as dist
from torch import nn

import allreduce_bench.torch_backend  # noqa: F401

HIDDEN, BLOCKS, TOKENS = 256, 8, 200


def decoder(group=None):
    """A function that takes one token through all blocks."""
    torch.manual_seed(dist.get_rank(group))
    share = 4 * HIDDEN // dist.get_world_size(group)
    blocks = [
        nn.Sequential(nn.Linear(HIDDEN, share), nn.GELU(), nn.Linear(share, HIDDEN))
        for _ in range(BLOCKS)
    ]

    @torch.inference_mode()
    def step():
        state = torch.ones(1, HIDDEN)
        for block in blocks:
            state = block(state)
            dist.all_reduce(state, group=group)
        return state

    return step


if __name__ == "__main__":
    dist.init_process_group(sys.argv[1])
    step = decoder()
    result, began = step(), time.perf_counter()
    for _ in range(TOKENS):
        step()
    if dist.get_rank() == 0:
        print(f"{TOKENS / (time.perf_counter() - began):.0f} tokens/s; sum {result.sum():.4f}")
    dist.destroy_process_group()
