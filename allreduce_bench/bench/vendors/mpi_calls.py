"""This module calls MPI's built-in collectives.

The calls go through arb's C core, as arb's own algorithms do, so both are timed in the same way.
"""

import ctypes
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar

from allreduce_bench.bench.vendors.calls import VendorCalls, without_result
from allreduce_bench.bench.vendors.intel_mpi import IntelMpi
from allreduce_bench.bench.vendors.library import LARGEST, Forced
from allreduce_bench.bench.vendors.mpich import Mpich
from allreduce_bench.bench.vendors.open_mpi import OpenMpi
from allreduce_bench.collectives import BARRIER, REDUCE_SCATTER, Broadcast, Reduce, Sendrecv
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
    fold,
    place,
)
from allreduce_bench.runtime.transports.base import SENDRECV_TAG
from allreduce_bench.runtime.transports.mpi import MpiTransport
from allreduce_bench.runtime.transports.mpi_library import load, tolerant

LIBRARIES = {kind.vendor: kind for kind in (OpenMpi, Mpich, IntelMpi)}  # whose algorithms we know
_TYPES = {"float32": "FLOAT", "float64": "DOUBLE"}


class MpiCalls(VendorCalls[MpiTransport]):
    """This calls MPI's built-in collectives.

    They run on a communicator that leaves out the helpers, the nodes that have no input.
    """

    vendor_names: ClassVar = {
        "allreduce": "MPI_Allreduce",
        "reduce_scatter": "MPI_Reduce_scatter_block",
        "allgather": "MPI_Allgather",
        "alltoall": "MPI_Alltoall",
        "alltoallv": "MPI_Alltoallv",
        "broadcast": "MPI_Bcast",
        "reduce": "MPI_Reduce",
        "sendrecv": "MPI_Sendrecv",
        "barrier": "MPI_Barrier",
    }
    forced_copies: ClassVar = {"broadcast": "with a copy on the root"}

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
            name = "UINT16_T"  # the call only copies, so any type of the right width will do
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

        A vector that is too long for one MPI call is split among several calls. That cannot be done
        for a reduce-scatter, an all-gather or an all-to-all, so these raise Unsupported instead.
        """
        kind, size = reduction.collective, operands.output.size
        if kind == BARRIER:
            return self._barrier_on(comm, without_result(operands))
        if not (name := self.name_of(kind)):
            raise Unsupported(f"MPI has no {kind.title} of its own")
        wire = self.transport.wire_on(comm, name, *self._handles(reduction))
        if reduction.in_place and kind == REDUCE_SCATTER:
            # MPI leaves the block at the input's start.
            operands = Operands(operands.input, operands.input.part(0, size))
        collective = Native(self.transport, operands, reduction, wire)
        if kind.in_blocks:
            calls = [self._call_on_blocks(collective)]
        else:
            calls = list(self._calls_on_pieces(collective, comm.rank))
        is_root = isinstance(kind, Broadcast) and comm.rank == kind.root
        # Out of place, a broadcast's root copies its input to its output. It does so after the MPI
        # call, so that the other ranks need not wait for the copy.
        copies = is_root and not reduction.in_place
        divides = kind.has_operator and reduction.op == "avg"
        if operands.output.device != "cpu":
            collective.append(calls)
            return _on_device(collective, copies, divides)
        if copies:
            calls.append(fold(place(0, OUTPUT), [place(0, INPUT)], size))
        collective.append(calls, size, divides=divides)
        return collective

    def _call_on_blocks(self, collective: Native) -> Instruction:
        """Return the MPI call for a reduce-scatter, an all-gather or an all-to-all."""
        operands, reduction = collective.operands, collective.reduction
        kind, itemsize = reduction.collective, reduction.itemsize
        elements = max(operands.input.size, operands.output.size) // itemsize
        block = elements // reduction.ranks
        if (elements if operands.splits else block) > LARGEST:
            raise Unsupported(
                f"{self.name_of(kind)} cannot take a block this long, "
                "because it counts elements in a C int"
            )
        source = place(int(self._mpi.IN_PLACE)) if reduction.in_place else place(0, INPUT)
        call = Instruction(
            Kind.CALL_ALLREDUCE if kind.reduces else Kind.CALL_ALLGATHER,
            count=block,
            target=place(0, OUTPUT),
            sources=(Place * 1)(source),
        )
        if operands.splits:
            sent, received = operands.splits
            call.kind, call.count = Kind.CALL_ALLTOALLV, reduction.ranks
            _attach(collective, call, [*sent, *_offsets(sent), *received, *_offsets(received)])
        return call

    def _calls_on_pieces(self, collective: Native, rank: int) -> Iterator[Instruction]:
        """Yield the MPI calls for an allreduce, a broadcast, a reduce or a sendrecv.

        Each call covers one piece of the vector. Only a very long vector has more than one piece.
        """
        operands, reduction = collective.operands, collective.reduction
        kind, longest = reduction.collective, self.transport.longest
        size = max(operands.input.size, operands.output.size)
        for start in range(0, size or 1, longest):
            call = Instruction(count=min(longest, size - start) // reduction.itemsize)
            source, target = place(start, INPUT), place(start, OUTPUT)
            reduced = place(int(self._mpi.IN_PLACE)) if reduction.in_place else source
            if isinstance(kind, Broadcast):
                call.kind, call.peer = Kind.CALL_BCAST, kind.root
                target = source if rank == kind.root else target
            elif isinstance(kind, Reduce):
                call.kind, call.peer = Kind.CALL_REDUCE, kind.root
                source, target = (reduced, target) if rank == kind.root else (source, place(0))
            elif isinstance(kind, Sendrecv):
                call.kind, call.tag = Kind.CALL_SENDRECV, SENDRECV_TAG
                _attach(collective, call, kind.peers(rank, reduction.ranks))
            else:
                call.kind, source = Kind.CALL_ALLREDUCE, reduced
            call.target, call.sources = target, (Place * 1)(source)
            yield call

    def barrier(self) -> Callable[[], None]:
        return self._barrier_on(self._ranks, Operands.of(Buffer.allocate(0)))

    def _barrier_on(self, comm: Any, operands: Operands) -> Collective:
        nothing, wire = Reduction("int8", "sum", 1), self.transport.wire_on(comm)
        collective = Native(self.transport, operands, nothing, wire)
        collective.append([Instruction(Kind.CALL_BARRIER)])
        if operands.output.device != "cpu":
            return _on_device(collective, copies=False, divides=False)
        return collective

    def abort(self) -> None:
        if tolerant():
            for comm in (self._ranks, *self._forced.values()):
                comm.Revoke()


def _offsets(lengths: Sequence[int]) -> list[int]:
    """Return where each block starts, if blocks of these lengths lie one after the other."""
    return list(itertools.accumulate(lengths[:-1], initial=0))


def _attach(collective: Native, call: Instruction, numbers: Sequence[int]) -> None:
    """Give `call` an array of C ints, which lives as long as `collective` does."""
    array = (ctypes.c_int * len(numbers))(*numbers)
    collective.kept.append(array)
    call.cell = (ctypes.addressof(array), None)


def _on_device(collective: Native, copies: bool, divides: bool) -> Collective:
    """Wrap the MPI call `collective` for GPU buffers, which the C core cannot copy or divide.

    After the call, torch copies the input to the output if `copies` is true, and divides the output
    by the number of ranks if `divides` is true.
    """
    from allreduce_bench.runtime.executor import divide

    operands, reduction = collective.operands, collective.reduction
    result = operands.output.tensor(reduction.dtype)

    def call() -> None:
        operands.input.settle()  # MPI knows nothing of streams
        collective()
        if copies:
            operands.output.copy_from(operands.input)
        if divides:
            divide(result, reduction.ranks)

    return Direct(operands, call)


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
