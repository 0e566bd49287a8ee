"""NCCL's own collectives, through torch.distributed except for the allreduce out of place."""

import ctypes
import os
import re
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, ClassVar

from allreduce_bench.bench.vendors.calls import VendorCalls
from allreduce_bench.bench.vendors.library import Forced
from allreduce_bench.bench.vendors.nccl_group import GroupTransport
from allreduce_bench.collectives import ALLGATHER, ALLREDUCE, REDUCE_SCATTER
from allreduce_bench.errors import Unsupported, one_line
from allreduce_bench.runtime.buffers import Operands
from allreduce_bench.runtime.collective import Broken, Collective, Direct, Reduction
from allreduce_bench.runtime.torch_groups import reduce_op

# Their numbers in nccl.h
_TYPES = {"int8": 0, "uint8": 1, "int32": 2, "int64": 4}
_TYPES |= {"float16": 6, "float32": 7, "float64": 8, "bfloat16": 9}
_OPS = ("sum", "prod", "max", "min", "avg")
# How NCCL refuses an algorithm. The class of the exception differs between versions of torch.
_REFUSAL = re.compile("invalid ?usage|no algorithm", re.IGNORECASE)


class NcclCalls(VendorCalls[GroupTransport]):
    vendor_names: ClassVar = {
        ALLREDUCE: "ncclAllReduce",
        REDUCE_SCATTER: "ncclReduceScatter",
        ALLGATHER: "ncclAllGather",
    }
    averages = True

    def __init__(self, transport: GroupTransport) -> None:
        import torch.distributed as dist

        super().__init__(transport)
        self._dist, self._group, self._token = dist, transport.group, transport.token
        self._forced: dict[Forced, Any] = {}  # their groups
        # After a split: the ranks of all groups that call at once, as torch numbers them.
        self.siblings: Sequence[list[int]] = ()

    def vendor(self, operands: Operands, reduction: Reduction) -> Collective:
        return self._own(self._group, operands, reduction)

    def forced(self, forced: Forced, operands: Operands, reduction: Reduction) -> Collective:
        """A group's communicator is made at its first call. NCCL refuses one that it cannot run."""
        before = {name: os.environ.get(name) for name, _ in forced.variables}
        try:
            os.environ.update({name: str(value) for name, value in forced.variables})
            if forced not in self._forced:
                self._forced[forced] = new_group(self.siblings, self.transport.members.timeout)
                self._dist.all_reduce(self._token, group=self._forced[forced])
            collective = self._own(self._forced[forced], operands, reduction)
            collective()
        except RuntimeError as error:
            if not _REFUSAL.search(str(error)):
                raise
            raise Unsupported(one_line(error)) from None
        finally:
            for name, value in before.items():
                os.environ.pop(name) if value is None else os.environ.update({name: value})
        return collective

    def _own(self, group: Any, operands: Operands, reduction: Reduction) -> Collective:
        dist, kind, op = self._dist, reduction.collective, reduce_op(reduction.op)
        given, owed = (each.tensor(reduction.dtype) for each in (operands.input, operands.output))
        if kind == REDUCE_SCATTER:  # torch has renamed both
            scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
            call = partial(scatter, owed, given, op, group)
        elif kind == ALLGATHER:
            gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
            call = partial(gather, owed, given, group)
        elif reduction.in_place:
            call = partial(dist.all_reduce, owed, op, group)
        else:
            return Direct(operands, _out_of_place(group, operands, reduction))
        return Direct(operands, call)

    def barrier(self) -> Callable[[], None]:
        """It holds up the stream, not the CPU: the GPUs leave it together, with work in hand."""
        return lambda: self._dist.all_reduce(self._token, group=self._group)


def new_group(siblings: Sequence[list[int]], timeout: float) -> Any:
    """Make a group of each of the `siblings`, or else one of all ranks. Return this rank's."""
    import torch.distributed as dist

    limit = timedelta(seconds=timeout)
    if not siblings:
        return dist.new_group(timeout=limit)
    return dist.new_subgroups_by_enumeration(siblings, timeout=limit)[0]


def _out_of_place(group: Any, operands: Operands, reduction: Reduction) -> Callable[[], None]:
    """torch's allreduce works only in place, so this calls NCCL's, on the group's communicator."""
    import torch

    try:
        comm = group._get_backend(torch.device("cuda"))._comm_ptr()
        allreduce = ctypes.CDLL(torch._C.__file__).ncclAllReduce
    except AttributeError:
        raise Unsupported(f"torch {torch.__version__} gives no way to NCCL's own call") from None
    pointer, number = ctypes.c_void_p, ctypes.c_int
    allreduce.argtypes = [pointer, pointer, ctypes.c_size_t, number, number, pointer, pointer]
    count, how = operands.input.size // reduction.itemsize, _TYPES[reduction.dtype]
    given = operands.input.address, operands.output.address, count, how, _OPS.index(reduction.op)

    def call() -> None:
        if code := allreduce(*given, comm, torch.cuda.current_stream().cuda_stream):
            raise Broken(f"ncclAllReduce returned error {code}")

    return call
