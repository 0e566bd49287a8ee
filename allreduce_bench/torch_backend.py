"""Import this, and `torch.distributed.init_process_group("arb")` runs collectives on arb.

ARB_ALGO names the algorithm, ARB_PLUGINS lists files of your own as PATH lists folders,
ARB_TRANSPORT names the transport, and ARB_STATS names a file for a summary of the calls.
"""

import torch.distributed as dist

from allreduce_bench.runtime import torch_private
from allreduce_bench.runtime.api.torch_group import NAME, create_backend, lost_ranks

__all__ = ["lost_ranks"]


def register() -> None:
    """Make the backend known to torch. From torch 2.14, an entry point calls this."""
    dist.Backend.register_backend(NAME, create_backend, extended_api=True, devices=["cpu", "cuda"])


register()
torch_private.allow_monitored_barrier(NAME)
