"""Importing this module registers the backend for `torch.distributed.init_process_group("arb")`.

These environment variables configure the backend:

- ARB_ALGO names the algorithm.
- ARB_PLUGINS lists Python files with your own algorithms, separated by colons.
- ARB_TRANSPORT names the transport.
- ARB_STATS names the file to which a summary of the calls is written.
"""

import torch.distributed as dist

from allreduce_bench.runtime import torch_private
from allreduce_bench.runtime.api.torch_group import NAME, create_backend, lost_ranks

__all__ = ["lost_ranks"]


def register() -> None:
    """Register the backend "arb" with torch.

    Torch 2.14 and later call this function themselves, through the package's entry point.
    """
    dist.Backend.register_backend(NAME, create_backend, extended_api=True, devices=["cpu", "cuda"])


register()
torch_private.allow_monitored_barrier(NAME)
