"""This module calls Gloo's built-in collectives."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import ClassVar

from allreduce_bench.bench.vendors.calls import VendorCalls
from allreduce_bench.collectives import ALLGATHER, ALLREDUCE, REDUCE_SCATTER
from allreduce_bench.runtime.buffers import Operands
from allreduce_bench.runtime.collective import Collective, Direct, Reduction
from allreduce_bench.runtime.torch_groups import reduce_op
from allreduce_bench.runtime.transports.gloo import GlooTransport


class GlooCalls(VendorCalls[GlooTransport]):
    """This calls Gloo's collectives through torch's process group."""

    vendor_names: ClassVar = {
        ALLREDUCE: "Gloo allreduce",
        REDUCE_SCATTER: "Gloo reduce-scatter",
        ALLGATHER: "Gloo allgather",
    }
    copies_first = True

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
        import torch.distributed as dist

        from allreduce_bench.runtime.executor import divider

        kind, ranks = reduction.collective, self._ranks.group
        source = operands.input.tensor(reduction.dtype)
        result = operands.output.tensor(reduction.dtype)
        options = dist.AllreduceOptions() if kind.is_replicated else dist.ReduceScatterOptions()
        options.reduceOp = reduce_op(reduction.combine)
        if kind == ALLREDUCE:
            start = partial(ranks.allreduce, [result], options)
        elif kind == REDUCE_SCATTER:
            start = partial(ranks._reduce_scatter_base, result, source, options)
        else:
            start = partial(ranks._allgather_base, result, source)
        divide = divider(operands.output, reduction)
        copies = kind == ALLREDUCE and not reduction.in_place

        def call() -> None:
            if copies:
                result.copy_(source)
            start().wait()
            if reduction.op == "avg":  # as Gloo's own average does, in the versions that have one
                divide()

        return Direct(operands, call)

    def barrier(self) -> Callable[[], None]:
        return lambda: self._ranks.group.barrier().wait()

    def abort(self) -> None:
        if self._ranks is not self.transport:
            self._ranks.abort()
