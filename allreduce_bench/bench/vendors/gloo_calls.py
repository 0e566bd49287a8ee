"""This module calls Gloo's built-in collectives."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from allreduce_bench.bench.vendors.calls import VendorCalls, sendrecv_on, without_result
from allreduce_bench.collectives import (
    ALLGATHER,
    ALLREDUCE,
    BARRIER,
    REDUCE_SCATTER,
    Alltoall,
    Broadcast,
    Reduce,
    Sendrecv,
)
from allreduce_bench.errors import Unsupported
from allreduce_bench.runtime.buffers import Operands
from allreduce_bench.runtime.collective import Collective, Direct, Reduction
from allreduce_bench.runtime.torch_groups import reduce_op
from allreduce_bench.runtime.transports.gloo import GlooTransport


class GlooCalls(VendorCalls[GlooTransport]):
    """This calls Gloo's collectives through torch's process group."""

    vendor_names: ClassVar = {
        "allreduce": "Gloo allreduce",
        "reduce_scatter": "Gloo reduce-scatter",
        "allgather": "Gloo allgather",
        "alltoall": "Gloo alltoall",
        "alltoallv": "Gloo alltoallv",
        "broadcast": "Gloo broadcast",
        "reduce": "Gloo reduce",
        "sendrecv": "Gloo send and recv",
        "barrier": "Gloo barrier",
    }
    forced_copies: ClassVar = {
        "allreduce": "on a copy",
        "broadcast": "with a copy on the root",
        "reduce": "on a copy",
    }

    def __init__(self, transport: GlooTransport) -> None:
        """Choose the process group for Gloo's built-in collectives.

        Helpers (nodes that have no input) must not take part in these collectives. So if the run
        has helpers, the ranks form a second group without them.
        """
        import torch.distributed as dist

        super().__init__(transport)
        members, self._ranks = transport.members, transport
        if members.ranks < len(members.nodes) and not members.is_helper:
            ranks = replace(members, nodes=members.nodes[: members.ranks])
            self._ranks = GlooTransport(ranks, dist.PrefixStore("ranks", transport.store))

    def vendor(self, operands: Operands, reduction: Reduction) -> Collective:
        from allreduce_bench.runtime.executor import divider

        kind = reduction.collective
        if kind == BARRIER:
            return Direct(without_result(operands), self.barrier())
        if isinstance(kind, Sendrecv):
            if operands.input.device != "cpu":
                raise Unsupported("Gloo sends and receives only in host memory; use --device cpu")
            return Direct(operands, sendrecv_on(self._ranks, kind, operands))
        if isinstance(kind, Broadcast):
            return Direct(operands, self._broadcast(kind.root, operands, reduction))
        start = self._starter(operands, reduction)
        divide = divider(operands.output, reduction)
        divides = kind.has_operator and reduction.op == "avg"

        def call() -> None:
            start().wait()
            if divides:  # as Gloo's own average does, in the versions that have one
                divide()

        return Direct(operands, call)

    def _starter(self, operands: Operands, reduction: Reduction) -> Callable[[], Any]:
        """Return a function that starts the collective, and returns torch's `Work` for it."""
        import torch
        import torch.distributed as dist

        def with_operator(options: Any) -> Any:
            options.reduceOp = reduce_op(reduction.combine)
            return options

        kind, group = reduction.collective, self._ranks.group
        source = operands.input.tensor(reduction.dtype)
        result = operands.output.tensor(reduction.dtype)
        if kind == ALLGATHER:
            return partial(group._allgather_base, result, source)
        if kind == REDUCE_SCATTER:
            options = with_operator(dist.ReduceScatterOptions())
            return partial(group._reduce_scatter_base, result, source, options)
        if isinstance(kind, Alltoall):
            sent, received = operands.splits or ([], [])
            options = dist.AllToAllOptions()
            return partial(group.alltoall_base, result, source, received, sent, options)

        # Gloo's allreduce and reduce overwrite the one tensor that they are given, on every rank.
        if kind == ALLREDUCE:
            start = partial(group.allreduce, [result], with_operator(dist.AllreduceOptions()))
        elif isinstance(kind, Reduce):
            options = with_operator(dist.ReduceOptions())
            options.rootRank = kind.root
            if group.rank() != kind.root:
                result = source if reduction.in_place else torch.empty_like(source)
            start = partial(group.reduce, [result], options)
        else:
            raise Unsupported(f"Gloo has no {kind.title} of its own")

        def on_a_copy() -> Any:
            result.copy_(source)
            return start()

        return start if reduction.in_place else on_a_copy

    def _broadcast(self, root: int, operands: Operands, reduction: Reduction) -> Callable[[], None]:
        """Return a function that runs the broadcast.

        Out of place, the root copies its input to its output while Gloo's thread sends that input.
        """
        import torch.distributed as dist

        group, options = self._ranks.group, dist.BroadcastOptions()
        options.rootRank, is_root = root, group.rank() == root
        source = operands.input.tensor(reduction.dtype)
        result = operands.output.tensor(reduction.dtype)
        start = partial(group.broadcast, [source if is_root else result], options)
        copies = is_root and not reduction.in_place

        def call() -> None:
            work = start()
            if copies:
                result.copy_(source)
            work.wait()

        return call

    def barrier(self) -> Callable[[], None]:
        return lambda: self._ranks.group.barrier().wait()

    def abort(self) -> None:
        if self._ranks is not self.transport:
            self._ranks.abort()
