"""Write an allreduce once; prove it, simulate it, run it and break it.

The names in `__all__` are what plugins, training code and notebooks build on. They load on first
use, so that importing the package does not import numpy.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "errors": ("ArbError", "Unsupported"),
    "schedule.steps": ("Group", "Move", "add", "copy"),
    "schedule.plan": ("Plan",),
    "schedule.halves": ("halves",),
    "schedule.combinators": ("folded", "nested", "parallel", "pipelined", "reordered"),
    "schedule.exchanges": ("exchanging", "scattering", "in_turns"),
    "algorithms.shared.context": ("Context", "algorithm", "planned"),
    "algorithms.ring": ("ring_allreduce", "ring_reduce_scatter", "ring_allgather"),
    "runtime.api.allreduce": ("Allreduce",),
    "runtime.api.ddp": ("ddp_hook",),
    "frames.functions": ("run", "simulate", "check", "read_results"),
}
__all__ = [name for names in _HOMES.values() for name in names]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
