"""A plan that `Allreduce` runs on GPU memory, on the caller's current stream."""

from typing import Any

from allreduce_bench.runtime.api import operands
from allreduce_bench.runtime.binder import Binder
from allreduce_bench.runtime.buffers import Operands
from allreduce_bench.runtime.tape.layout import Tapes


class OnGpu:
    """This class runs a plan on GPU tensors, and allocates its scratch memory anew for each call.

    So a cached plan holds no GPU memory. That matters for DDP, whose first bucket holds all of the
    gradients, and whose plan for that bucket stays in the cache.
    """

    def __init__(self, binder: Binder, tapes: Tapes, count: int) -> None:
        self._binder, self._tapes, self._count = binder, tapes, count

    def reduce(self, data: Any, out: Any) -> None:
        binder, tapes = self._binder, self._tapes
        scratch = binder.scratch([tapes], "cuda")
        given, owed = operands.without_copy(data, scratch), operands.without_copy(out, scratch)
        if given and owed:
            binder.bind(tapes, Operands(given, owed, 0 if out is data else None), scratch)()
            return
        copies = binder.reduction.operands(self._count, binder.index, "cuda")
        operands.load(copies.input, data, binder.reduction.dtype)
        binder.bind(tapes, copies, scratch)()
        operands.store(copies.output, out, binder.reduction.dtype)
