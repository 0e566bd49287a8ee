"""What the transports over torch.distributed share. Importing this does not import torch."""

import sys
from typing import Any

from allreduce_bench.runtime import torch_private
from allreduce_bench.runtime.rendezvous import unused_part


def libraries_of(group: Any) -> set[str]:
    """Return the names of the libraries behind `group`, or none if it is no process group."""
    dist = sys.modules.get("torch.distributed")  # whoever holds a group has imported it
    if not (dist and dist.is_initialized() and isinstance(group, dist.ProcessGroup)):
        return set()
    return {part.partition(":")[2] for part in dist.get_backend_config(group).split(",")}


def own_store(group: Any, timeout: float) -> Any:
    """Return a part of a user's group's store that no earlier connection of ours has used."""
    return unused_part(torch_private.store_of(group), group.rank(), group.size(), timeout)


def reduce_op(op: str) -> Any:
    """Return torch's `ReduceOp` for the operator named `op`."""
    import torch.distributed as dist

    return getattr(dist.ReduceOp, "PRODUCT" if op == "prod" else op.upper())
