"""From one node's transfers to a collective. This alone chooses the executor."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from allreduce_bench.runtime import shm
from allreduce_bench.runtime.backend import Backend
from allreduce_bench.runtime.buffers import Buffer
from allreduce_bench.runtime.collective import Collective, Reduction
from allreduce_bench.runtime.native import binding
from allreduce_bench.runtime.native.collective import Native, Tile
from allreduce_bench.schedule.lowering import lower
from allreduce_bench.schedule.steps import Ints
from allreduce_bench.schedule.tape import Tape, assemble, batched

_TAG_RANGE = 1 << 15  # of one tape


def is_staged(device: str, backend: type[Backend], shares: bool) -> bool:
    """Whether buffers on `device` are reduced in a copy on the host."""
    return device != "cpu" and (shares or device not in backend.sends_from)


class Piece(NamedTuple):
    """A node's transfers in an allreduce of `length` elements, run over `passes` such spans."""

    table: Ints
    length: int
    passes: int = 1


@dataclass(frozen=True)
class Tapes:
    """A schedule laid out for one node, still without memory."""

    tiles: tuple[Tile, ...]
    hosted: tuple[tuple[int, int], ...]  # spans that take the host path

    @property
    def scratch(self) -> int:
        return max((tile.tape.scratch for tile in self.tiles), default=0)


@dataclass(frozen=True)
class Binder:
    backend: Backend
    reduction: Reduction
    shared: Collection[int] | None = None  # peers reached through shared memory; None for p2p
    staged: bool = False  # GPU buffers are reduced on the host
    host: int | None = None  # the host node, where pinned memory plays it instead of a process

    @classmethod
    def on(
        cls,
        device: str,
        backend: Backend,
        reduction: Reduction,
        shared: Collection[int] | None,
        host: int | None = None,
    ) -> Self:
        """The binder for buffers on `device`."""
        if device == "cpu":
            return cls(backend, reduction, shared)
        staged = is_staged(device, type(backend), shared is not None)
        return cls(backend, reduction, shared, staged, host)

    def lay_out(
        self, pieces: Sequence[Piece], number: int = 0, wrap: Callable[[Tape], Tape] | None = None
    ) -> Tapes:
        """Tapes with different `number`s get different tags, as far as the backend has them."""
        backend, members = self.backend, self.backend.members
        first_tag = number % ((backend.largest_tag + 1) // _TAG_RANGE) * _TAG_RANGE
        tiles = []
        hosted: list[tuple[int, int]] = []
        for table, count, passes in pieces:
            longest = backend.longest // self.reduction.itemsize
            program = lower(table, members.node, members.is_helper, longest)
            if self.host is not None:
                from allreduce_bench.runtime.hostpath import separate

                program, hosted = separate(program, self.host)
            if backend.tags:
                tape = assemble(program, 2 * count, self.shared or ())
            else:
                tape = assemble(batched(program), 0, self.shared or ())
            envelopes = tuple(e._replace(tag=first_tag + e.tag) for e in tape.envelopes)
            tape = replace(tape, envelopes=envelopes)
            tiles.append(Tile(wrap(tape) if wrap else tape, count, passes))
        return Tapes(tuple(tiles), tuple(hosted))

    def scratch(self, tapes: Sequence[Tapes], device: str) -> Buffer:
        """Enough for any one of `tapes`, which may share it if they never run at once."""
        size = max((each.scratch for each in tapes), default=0) * self.reduction.itemsize
        return Buffer.allocate(size, "cpu" if self.staged else device)

    def bind(self, tapes: Tapes, buffer: Buffer, scratch: Buffer) -> Collective:
        """Every node must bind its tapes of the same schedule together."""
        backend, reduction = self.backend, self.reduction
        if tapes.hosted:
            from allreduce_bench.runtime.hostpath import HostPath

            summing = replace(self, reduction=replace(reduction, op=reduction.combine))
            device_part = summing.bind(replace(tapes, hosted=()), buffer, scratch)
            return HostPath(backend, device_part, tapes.hosted, reduction)
        if self.staged:
            from allreduce_bench.runtime.cuda import Staged, pinned

            buffer.mirror = buffer.mirror or pinned(buffer.size)
            return Staged(buffer, replace(self, staged=False).bind(tapes, buffer.mirror, scratch))
        if self.shared is not None:
            return shm.bind_shared(backend, tapes.tiles, buffer, scratch, reduction)
        (tile,) = tapes.tiles
        if buffer.device == "cpu" and "cpu" in backend.sends_from and binding.is_built():
            collective = Native(backend, buffer, reduction)
            collective.append_tile(tile, scratch)
            return collective
        from allreduce_bench.runtime.executor import Executor

        return Executor(backend, tile.tape, buffer, scratch, reduction)
