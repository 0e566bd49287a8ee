"""This module loads torch in arb's own processes. Importing the module does not import torch."""

import gc
import importlib.util
import sys
from typing import Any

from allreduce_bench.errors import Unsupported


def require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise Unsupported("torch is not installed; `pip install torch`, or use --backend mpi")


def load_torch() -> Any:
    """Import and return `torch.distributed`, and hide its objects from the garbage collector.

    Those objects live as long as the process, so scanning them would only delay each rank's start
    and end.
    """
    if "torch.distributed" not in sys.modules:
        gc.disable()
        try:
            importlib.import_module("torch.distributed")
        finally:
            gc.freeze()
            gc.enable()
    return sys.modules["torch.distributed"]
