"""This module calls NCCL's built-in collectives.

The calls go through torch.distributed, except for the out-of-place forms that torch lacks.
"""

import ctypes
import os
import re
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, ClassVar

from allreduce_bench.bench.vendors.calls import VendorCalls, sendrecv_on, without_result
from allreduce_bench.bench.vendors.library import Forced
from allreduce_bench.bench.vendors.nccl_group import GroupTransport
from allreduce_bench.collectives import (
    ALLGATHER,
    BARRIER,
    REDUCE_SCATTER,
    Alltoall,
    Broadcast,
    Reduce,
    Sendrecv,
)
from allreduce_bench.errors import Unsupported, one_line
from allreduce_bench.runtime.buffers import Operands
from allreduce_bench.runtime.collective import Broken, Collective, Direct, Reduction
from allreduce_bench.runtime.torch_groups import reduce_op

# The numbers that nccl.h gives to types. An operator's number is its position in _OPS.
_TYPES = {"int8": 0, "uint8": 1, "int32": 2, "int64": 4}
_TYPES |= {"float16": 6, "float32": 7, "float64": 8, "bfloat16": 9}
_OPS = ("sum", "prod", "max", "min", "avg")
# How NCCL refuses an algorithm. The class of the exception differs between versions of torch.
_REFUSAL = re.compile("invalid ?usage|no algorithm", re.IGNORECASE)


class NcclCalls(VendorCalls[GroupTransport]):
    """This calls NCCL's collectives, with a process group of its own for each forced algorithm."""

    vendor_names: ClassVar = {
        "allreduce": "ncclAllReduce",
        "reduce_scatter": "ncclReduceScatter",
        "allgather": "ncclAllGather",
        "alltoall": "torch's all_to_all_single",  # which NCCL calls it makes depends on the version
        "alltoallv": "torch's all_to_all_single",
        "broadcast": "ncclBroadcast",
        "reduce": "ncclReduce",
        "sendrecv": "ncclSend and ncclRecv",
        "barrier": "ncclAllReduce of one element, because NCCL has no barrier",
    }
    averages = True

    def __init__(self, transport: GroupTransport) -> None:
        import torch.distributed as dist

        super().__init__(transport)
        self._dist = dist
        self._group = transport.group
        self._token = transport.token
        self._forced: dict[Forced, Any] = {}  # the process group for each forced algorithm
        # After a split: the ranks of all groups that call at once, as torch numbers them.
        self.siblings: Sequence[list[int]] = ()

    def vendor(self, operands: Operands, reduction: Reduction) -> Collective:
        return self._own(self._group, operands, reduction)

    def forced(self, forced: Forced, operands: Operands, reduction: Reduction) -> Collective:
        """Return a callable that runs NCCL's built-in collective with the algorithm `forced`.

        Each forced algorithm gets its own process group, which is created while NCCL_ALGO and
        NCCL_PROTO select that algorithm. This method also runs the collective once, for two
        reasons: torch creates a group's communicator only at its first call, and NCCL refuses an
        algorithm only when it is called. A refusal is raised as Unsupported.
        """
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
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value
        return collective

    def _own(self, group: Any, operands: Operands, reduction: Reduction) -> Collective:
        kind = reduction.collective
        if kind == BARRIER:
            return Direct(without_result(operands), self.barrier())
        if isinstance(kind, Sendrecv):
            return Direct(operands, sendrecv_on(self.transport, kind, operands))
        if not self.name_of(kind):
            raise Unsupported(f"NCCL has no {kind.title} of its own")
        if reduction.in_place or kind.in_blocks:
            return Direct(operands, self._through_torch(group, operands, reduction))
        return Direct(operands, _out_of_place(group, operands, reduction))

    def _through_torch(
        self, group: Any, operands: Operands, reduction: Reduction
    ) -> Callable[[], None]:
        """Return a function that calls the collective through torch.distributed."""
        dist, kind, op = self._dist, reduction.collective, reduce_op(reduction.op)
        source = operands.input.tensor(reduction.dtype)
        result = operands.output.tensor(reduction.dtype)
        if kind == REDUCE_SCATTER:  # torch has renamed both
            scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
            return partial(scatter, result, source, op, group)
        if kind == ALLGATHER:
            gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
            return partial(gather, result, source, group)
        if isinstance(kind, Alltoall):
            sent, received = operands.splits or (None, None)
            return partial(dist.all_to_all_single, result, source, received, sent, group)
        if isinstance(kind, Broadcast):
            return partial(dist.broadcast, result, dist.get_global_rank(group, kind.root), group)
        if isinstance(kind, Reduce):
            return partial(dist.reduce, source, dist.get_global_rank(group, kind.root), op, group)
        return partial(dist.all_reduce, result, op, group)

    def barrier(self) -> Callable[[], None]:
        """Return a barrier that blocks the CUDA stream and not the CPU.

        The GPUs then leave the barrier together, with their next calls already queued.
        """
        return lambda: self._dist.all_reduce(self._token, group=self._group)


def new_group(siblings: Sequence[list[int]], timeout: float) -> Any:
    """Create torch process groups, and return the group that this rank belongs to.

    Each list of ranks in `siblings` becomes one group. If `siblings` is empty, there is one group
    of all ranks.
    """
    import torch.distributed as dist

    limit = timedelta(seconds=timeout)
    if not siblings:
        return dist.new_group(timeout=limit)
    return dist.new_subgroups_by_enumeration(siblings, timeout=limit)[0]


def _out_of_place(group: Any, operands: Operands, reduction: Reduction) -> Callable[[], None]:
    """Return a function that calls NCCL directly, on the group's communicator.

    This is for an allreduce, a broadcast or a reduce, which torch offers only in place. An empty
    buffer has the address 0, which NCCL accepts on the ranks where it ignores that buffer.
    """
    import torch

    kind = reduction.collective
    name = NcclCalls.name_of(kind)
    try:
        comm = group._get_backend(torch.device("cuda"))._comm_ptr()
        function = getattr(ctypes.CDLL(torch._C.__file__), name)
    except AttributeError:
        raise Unsupported(f"torch {torch.__version__} gives no access to NCCL's own call") from None
    numbers = [_TYPES[reduction.dtype]]
    if kind.reduces:
        numbers.append(_OPS.index(reduction.op))
    if isinstance(kind, Broadcast | Reduce):
        numbers.append(kind.root)
    pointer, ints = ctypes.c_void_p, [ctypes.c_int] * len(numbers)
    function.argtypes = [pointer, pointer, ctypes.c_size_t, *ints, pointer, pointer]
    count = max(operands.input.size, operands.output.size) // reduction.itemsize
    bound = partial(function, operands.input.address, operands.output.address, count, *numbers)

    def call() -> None:
        if code := bound(comm, torch.cuda.current_stream().cuda_stream):
            raise Broken(f"{name} returned error {code}")

    return call
