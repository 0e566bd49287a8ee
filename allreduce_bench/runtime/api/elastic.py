"""Collectives on host memory of any length, from a few plans.

A plan serves every length up to its own: the C core cuts each span where the data ends. So a new
length needs no planning and no communication, and memory does not grow with the lengths seen.
"""

import warnings
from dataclasses import replace
from functools import partial

from allreduce_bench.collectives import ALLREDUCE, COLLECTIVES
from allreduce_bench.elements import ITEMSIZE
from allreduce_bench.errors import InputError, Unsupported
from allreduce_bench.runtime.api.interrupts import abortable
from allreduce_bench.runtime.api.plans import Agreed, Plans
from allreduce_bench.runtime.collective import Broken, Reduction
from allreduce_bench.runtime.native.collective import Native
from allreduce_bench.specs import Spec

Call = tuple[str, str, str]  # collective, type and operator
_LEAST, _FINER = 32, 4 << 10  # bytes in a block: of the first plan, and where they get denser
_MOST = 8 << 20  # longer blocks go in turns
_MOST_SENT = 4 << 20  # in the vector, where the library carries it: that needs scratch


def capacity(size: int) -> int:
    """The bytes in a block of the plan that serves `size`: a power of two, or halfway to one."""
    power = max(1 << (size - 1).bit_length(), _LEAST)
    return power // 4 * 3 if power > _FINER and size <= power // 4 * 3 else power


class Elastic:
    """Every rank must make the same calls on this, one at a time."""

    def __init__(self, plans: Plans, spec: Spec) -> None:
        self._plans, self._spec, self._connection = plans, spec, plans.connection
        self._ranks = ranks = plans.connection.control.members.ranks
        tiled = plans.transport == "shm" and len(plans.connection.local) == ranks
        self._most = {
            name: _MOST if tiled else capacity(_MOST_SENT // (1 if kind == ALLREDUCE else ranks))
            for name, kind in COLLECTIVES.items()
        }
        self._bound: dict[tuple[Call, int], Native] = {}
        self.names: dict[tuple[Call, int], str] = {}

    def run(self, call: Call, source: int, target: int, size: int, memory: object) -> None:
        """From one address to another, for blocks of `size` bytes that `memory` keeps alive."""
        done, most = 0, self._most[call[0]]
        try:
            while done < size:
                extent = min(size - done, most)
                key = call, capacity(extent)
                native = self._bound.get(key) or self._bind(*key)
                job, native.target.value = native.job, target + done
                job.input, job.pitch, job.extent = source + done, size, extent
                if status := native.run():
                    finish = partial(native.finish, status)
                    abortable(finish, self._connection.control.abort) if native.hooks else finish()
                done += extent
        except InputError:  # which all ranks get, between two calls
            raise
        except BaseException as error:
            self._bound.clear()
            raise self._connection.fail(error, memory) from error.__cause__

    def close(self) -> None:
        self._bound.clear()
        self._connection.close()

    def _bind(self, call: Call, size: int) -> Native:
        if self._connection.ended:
            raise Broken(self._connection.ended)
        kind, dtype, op = COLLECTIVES[call[0]], *call[1:]
        reduction = Reduction(dtype, op, self._ranks, kind, in_place=kind == ALLREDUCE)
        count = size // ITEMSIZE[dtype] * (1 if kind == ALLREDUCE else self._ranks)
        name, binder, pieces, _ = self._agree(count, reduction)
        binder = replace(binder, elastic=True)
        tapes = binder.lay_out(pieces, len(self._bound))
        unused = reduction.operands(count, binder.index)  # takes no RAM
        native = binder.bind(tapes, unused, binder.scratch([tapes], "cpu"))
        assert isinstance(native, Native)
        native.has_ended = self._connection.has_ended
        self._bound[call, size], self.names[call, size] = native, name
        return native

    def _agree(self, count: int, reduction: Reduction) -> Agreed:
        """An algorithm need not have every collective, nor fit every group."""
        try:
            return self._plans.agree(self._spec, count, reduction, "cpu")
        except Unsupported as reason:
            what = f"{self._spec} in the {reduction.collective.title}"
            warnings.warn(f"arb: auto stands in for {what}: {reason}", stacklevel=1)
            return self._plans.agree(Spec("auto"), count, reduction, "cpu")
