"""Turn one node's transfers into a `Collective`, run by the C core or by the Python executor."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

from allreduce_bench.plan.tiles import SOCKET_PIECE
from allreduce_bench.runtime.buffers import Buffer, Operands
from allreduce_bench.runtime.collective import Broken, Collective, Reduction
from allreduce_bench.runtime.native import binding
from allreduce_bench.runtime.native.collective import Native
from allreduce_bench.runtime.tape.layout import Role, Tapes, lay_out
from allreduce_bench.runtime.transports import shm
from allreduce_bench.runtime.transports.base import Transport
from allreduce_bench.runtime.transports.tcp import Sockets
from allreduce_bench.schedule.lowering import Piece
from allreduce_bench.schedule.tape import Tape


def is_staged(device: str, transport: type[Transport], by_c_core: bool) -> bool:
    """Return whether buffers on `device` must be copied to the host to be reduced.

    `by_c_core` says that messages use shared memory or arb's own sockets, which need host memory.
    """
    return device != "cpu" and (by_c_core or device not in transport.sends_from)


@dataclass(frozen=True)
class Binder:
    """A binder turns one node's transfers into a collective that is ready to run.

    `lay_out` makes the tapes, which are flat lists of instructions. `bind` then attaches them to
    buffers and to an executor.
    """

    transport: Transport
    reduction: Reduction
    shared: Collection[int] | None = None  # peers reached through shared memory; None for p2p
    staged: bool = False  # GPU buffers are reduced on the host
    host: int | None = None  # on GPUs: the schedule's host node, which `HostPath` stands in for
    index: int = 0  # this rank's index among the ranks that take part
    elastic: bool = False  # the C core may also run the tapes on shorter vectors
    is_native: bool = True  # the C core may be used, if it was built
    on_sockets: bool = False  # the other peers are reached through the transport's `sockets`
    has_receipts: bool = False  # every receiver answers its senders; see tape/receipts.py

    @classmethod
    def on(
        cls,
        device: str,
        transport: Transport,
        reduction: Reduction,
        shared: Collection[int] | None,
        host: int | None = None,
        index: int = 0,
        on_sockets: bool = False,
    ) -> Self:
        """Return the binder for buffers on `device`."""
        if device == "cpu":
            return cls(transport, reduction, shared, index=index, on_sockets=on_sockets)
        staged = is_staged(device, type(transport), shared is not None or on_sockets)
        return cls(transport, reduction, shared, staged, host, index, on_sockets=on_sockets)

    def lay_out(self, pieces: Sequence[Piece], wrap: Callable[[Tape], Tape] | None = None) -> Tapes:
        """Turn this node's transfers, `pieces`, into tapes (flat lists of instructions).

        If `wrap` is given, each tape is replaced by `wrap(tape)`.
        """
        transport, members = self.transport, self.transport.members
        role = Role(
            node=members.node,
            index=self.index,
            is_helper=members.is_helper,
            shared=self.shared or (),
            has_tags=transport.tags,
            longest=SOCKET_PIECE if self.on_sockets else transport.longest,
            folds_early=self.on_sockets,
            host=self.host,
            elastic=self.elastic,
            has_receipts=self.has_receipts,
        )
        tapes = lay_out(pieces, self.reduction, role)
        if not wrap:
            return tapes
        tiles = tuple(replace(tile, tape=wrap(tile.tape)) for tile in tapes.tiles)
        return replace(tapes, tiles=tiles)

    def scratch(self, tapes: Sequence[Tapes], device: str) -> Buffer:
        """Allocate scratch memory that is large enough for any one of `tapes`.

        The tapes may share this memory if they never run at the same time.
        """
        size = max((each.scratch for each in tapes), default=0) * self.reduction.itemsize
        return Buffer.allocate(size, "cpu" if self.staged else device)

    def bind(self, tapes: Tapes, operands: Operands, scratch: Buffer) -> Collective:
        """Return a collective that replays `tapes` on `operands`.

        All nodes must bind their tapes of the same schedule together.
        """
        transport, reduction = self.transport, self.reduction
        if tapes.hosted:
            from allreduce_bench.runtime.hostpath import HostPath

            device_part = self.bind(replace(tapes, hosted=()), operands, scratch)
            return HostPath(transport, device_part, tapes.hosted, reduction)
        if self.staged:
            from allreduce_bench.runtime.cuda import Staged, pinned

            operands.mirror = mirror = operands.mirror or operands.like(pinned)
            return Staged(operands, replace(self, staged=False).bind(tapes, mirror, scratch))
        on_host = operands.output.device == "cpu" and "cpu" in transport.sends_from
        if self.shared is None and not (on_host and self.is_native and binding.is_built()):
            from allreduce_bench.runtime.executor import Executor

            (tile,) = tapes.tiles
            return Executor(transport, tile, operands, scratch, reduction)
        collective = Native(transport, operands, reduction, sockets=self._sockets_for(tapes))
        if self.shared is None:
            for tile in tapes.tiles:
                collective.append_tile(tile, scratch)
        else:
            shm.bind_shared(collective, self.shared, tapes.tiles, scratch)
        return collective

    def _sockets_for(self, tapes: Tapes) -> Sockets | None:
        """Connect arb's own sockets to the peers that `tapes` need, and return the sockets.

        Return None if the library (Gloo or MPI) is to carry the messages instead.
        """
        if not self.on_sockets:
            return None
        transport, sockets = self.transport, self.transport.sockets
        if sockets is None:
            raise Broken("aborted")
        envelopes = (envelope for tile in tapes.tiles for envelope in tile.tape.envelopes)
        peers = {transport.members.index[each.peer] for each in envelopes if not each.shared}
        return sockets if sockets.reach(transport, peers) else None
