"""This module calls MPI's built-in collectives.

The calls go through arb's C core, as arb's own algorithms do, so both are timed in the same way.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ClassVar

from allreduce_bench.bench.vendors.calls import VendorCalls
from allreduce_bench.bench.vendors.intel_mpi import IntelMpi
from allreduce_bench.bench.vendors.library import Forced
from allreduce_bench.bench.vendors.mpich import Mpich
from allreduce_bench.bench.vendors.open_mpi import OpenMpi
from allreduce_bench.collectives import ALLGATHER, ALLREDUCE, REDUCE_SCATTER
from allreduce_bench.errors import Unsupported
from allreduce_bench.runtime.buffers import Buffer, Operands
from allreduce_bench.runtime.collective import Collective, Direct, Reduction
from allreduce_bench.runtime.native.collective import Native
from allreduce_bench.runtime.native.instructions import (
    INPUT,
    OUTPUT,
    Instruction,
    Kind,
    Place,
    place,
)
from allreduce_bench.runtime.transports.mpi import MpiTransport
from allreduce_bench.runtime.transports.mpi_library import load, tolerant

LIBRARIES = {kind.vendor: kind for kind in (OpenMpi, Mpich, IntelMpi)}  # whose algorithms we know
_TYPES = {"float32": "FLOAT", "float64": "DOUBLE"}


class MpiCalls(VendorCalls[MpiTransport]):
    """This calls MPI's built-in collectives.

    They run on a communicator that leaves out the helpers, the nodes that have no input.
    """

    vendor_names: ClassVar = {
        ALLREDUCE: "MPI_Allreduce",
        REDUCE_SCATTER: "MPI_Reduce_scatter_block",
        ALLGATHER: "MPI_Allgather",
    }

    def __init__(self, transport: MpiTransport) -> None:
        super().__init__(transport)
        members = transport.members
        self._mpi = load()
        self._ranks = transport.comm
        if members.ranks < len(members.nodes):
            self._ranks = transport.comm.Split(members.is_helper)
        self._forced: dict[Forced, Any] = {}  # the communicator for each forced algorithm

    def vendor(self, operands: Operands, reduction: Reduction) -> Collective:
        return self._own(self._ranks, operands, reduction)

    def forced(self, forced: Forced, operands: Operands, reduction: Reduction) -> Collective:
        kind = LIBRARIES[self._mpi.get_vendor()[0]]
        if forced not in self._forced:
            on_gpu = operands.output.device != "cpu"
            self._forced[forced] = kind.communicator(self._ranks, forced, on_gpu)
        collective = self._own(self._forced[forced], operands, reduction)
        kind.rehearse(forced, collective)
        return Within(collective, lambda: kind.calling(forced))

    def _handles(self, reduction: Reduction) -> tuple[int, int]:
        """Return MPI's handles for the type and the operator, or raise Unsupported."""
        mpi, dtype = self._mpi, reduction.dtype
        name = _TYPES.get(dtype, f"{dtype.upper()}_T")
        if reduction.itemsize == 2 and not reduction.collective.reduces:
            name = "UINT16_T"  # an all-gather only copies, so any type of the right width will do
        kind = getattr(mpi, name, mpi.DATATYPE_NULL)
        op = getattr(mpi, reduction.combine.upper())
        try:
            kind.Get_size()  # raises for a null type, on which MPICH's reduction would abort
            op.Reduce_local([bytearray(8), 1, kind], [bytearray(8), 1, kind])
        except (mpi.Exception, ValueError):
            lacks = f"{reduction.combine} of {reduction.dtype}"
            raise Unsupported(f"{self.transport.library} has no {lacks}") from None
        return kind.handle, op.handle

    def _own(self, comm: Any, operands: Operands, reduction: Reduction) -> Collective:
        """Return a callable that runs MPI's built-in collective on the communicator `comm`.

        An allreduce that is too long for one MPI call is split into several calls.
        """
        kind, itemsize, size = reduction.collective, reduction.itemsize, operands.output.size
        wire = self.transport.wire_on(comm, self.vendor_names[kind], *self._handles(reduction))
        if (
            reduction.in_place and kind == REDUCE_SCATTER
        ):  # MPI leaves the block at the input's start
            operands = Operands(operands.input, operands.input.part(0, size))
        spans = [(0, min(size, operands.input.size))]
        if kind == ALLREDUCE:
            starts = range(0, size or 1, self.transport.longest)
            spans = [(start, min(self.transport.longest, size - start)) for start in starts]
        elif spans[0][1] // itemsize >= 1 << 31:
            raise Unsupported(
                f"{self.vendor_names[kind]} cannot take a block this long, "
                "because it counts elements in a C int"
            )
        on_host = operands.output.device == "cpu"
        collective = Native(self.transport, operands, reduction, wire)
        in_place = place(int(self._mpi.IN_PLACE))
        calls = [
            Instruction(
                Kind.REDUCE if kind.reduces else Kind.GATHER,
                count=length // itemsize,
                target=place(start, OUTPUT),
                sources=(Place * 1)(in_place if reduction.in_place else place(start, INPUT)),
            )
            for start, length in spans
        ]
        collective.append(calls, size, divides=on_host and reduction.op == "avg")
        if on_host:
            return collective

        from allreduce_bench.runtime.executor import divide

        tensor = operands.output.tensor(reduction.dtype)

        def on_device() -> None:
            operands.input.settle()  # MPI knows nothing of streams
            collective()
            if reduction.op == "avg":
                divide(tensor, reduction.ranks)

        return Direct(operands, on_device)

    def barrier(self) -> Callable[[], None]:
        nothing, wire = Reduction("int8", "sum", 1), self.transport.wire_on(self._ranks)
        collective = Native(self.transport, Operands.of(Buffer.allocate(0)), nothing, wire)
        collective.append([Instruction(Kind.BARRIER)])
        return collective

    def abort(self) -> None:
        if tolerant():
            for comm in (self._ranks, *self._forced.values()):
                comm.Revoke()


class Within(Collective):
    """This wraps the collective `inner`, so that it runs inside the context manager `context()`.

    The method `time` enters the context before it starts the clock.
    """

    def __init__(
        self, inner: Collective, context: Callable[[], AbstractContextManager[None]]
    ) -> None:
        super().__init__(inner.operands)
        self._inner, self._context = inner, context

    def __call__(self) -> None:
        with self._context():
            self._inner()

    def time(
        self, samples: int, calls: int, barrier: Callable[[], None] | None, source: Buffer | None
    ) -> list[float]:
        with self._context():
            seconds = self._inner.time(samples, calls, barrier, source)
        self.began = self._inner.began
        return seconds
