"""What the backends over torch.distributed share. Importing this does not import torch."""

import gc
import importlib.util
import sys
from typing import Any

from allreduce_bench.errors import Unsupported


def require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise Unsupported("torch is not installed; `pip install torch`, or use --backend mpi")


def load_torch() -> Any:
    """`torch.distributed`, for arb's own processes.

    What it loads lives for ever, and the garbage collector's passes over that would only delay
    each rank's start and end.
    """
    if "torch.distributed" not in sys.modules:
        gc.disable()
        try:
            importlib.import_module("torch.distributed")
        finally:
            gc.freeze()
            gc.enable()
    return sys.modules["torch.distributed"]


def libraries_of(group: Any) -> set[str]:
    """The libraries behind a user's process group; none if it is not one."""
    dist = sys.modules.get("torch.distributed")  # whoever holds a group has imported it
    if not (dist and dist.is_initialized() and isinstance(group, dist.ProcessGroup)):
        return set()
    return {part.partition(":")[2] for part in dist.get_backend_config(group).split(",")}


def reduce_op(op: str) -> Any:
    import torch.distributed as dist

    return getattr(dist.ReduceOp, "PRODUCT" if op == "prod" else op.upper())
