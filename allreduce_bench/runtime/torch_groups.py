"""Helper functions for the transports over torch.distributed. This module imports torch lazily."""

import sys
from typing import Any

from allreduce_bench.runtime import torch_private
from allreduce_bench.runtime.rendezvous import unused_part


def libraries_of(group: Any) -> set[str]:
    """Return the backends of a torch process group, such as {"gloo", "nccl"}.

    The set is empty if `group` is not a torch process group.
    """
    dist = sys.modules.get("torch.distributed")  # whoever holds a group has imported it
    if not (dist and dist.is_initialized() and isinstance(group, dist.ProcessGroup)):
        return set()
    return {part.partition(":")[2] for part in dist.get_backend_config(group).split(",")}


def own_store(group: Any, timeout: float) -> Any:
    """Return the key-value store of `group`, under a new prefix that all its ranks agree on.

    Keys left by arb's earlier connections are not visible under this prefix.
    """
    return unused_part(torch_private.store_of(group), group.rank(), group.size(), timeout)


def reduce_op(op: str) -> Any:
    """Return torch's `ReduceOp` for the operator named `op`."""
    import torch.distributed as dist

    return getattr(dist.ReduceOp, "PRODUCT" if op == "prod" else op.upper())
