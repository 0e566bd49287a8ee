"""From one node's tables of transfers to a collective, on any backend, transport and device."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from allreduce_bench.runtime import shm
from allreduce_bench.runtime.backend import Backend, Collective, Reduction
from allreduce_bench.runtime.buffers import Buffer
from allreduce_bench.runtime.native.collective import Tile
from allreduce_bench.schedule.lowering import lower
from allreduce_bench.schedule.steps import Ints
from allreduce_bench.schedule.tape import Tape, assemble


class Piece(NamedTuple):
    """A node's transfers in an allreduce of `length` elements, run over `passes` such spans."""

    table: Ints
    length: int
    passes: int = 1


@dataclass(frozen=True)
class Layout:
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

    def lay_out(
        self, pieces: Sequence[Piece], wrap: Callable[[Tape], Tape] | None = None
    ) -> Layout:
        members, longest = self.backend.members, self.backend.longest // self.reduction.itemsize
        tiles = []
        hosted: list[tuple[int, int]] = []
        for table, count, passes in pieces:
            program = lower(table, members.node, members.is_helper, longest)
            if self.host is not None:
                from allreduce_bench.runtime.hostpath import separate

                program, hosted = separate(program, self.host)
            if self.shared is None:
                tape = self.backend.assemble(program, count)
            else:
                tape = assemble(program, 2 * count, self.shared)
            tiles.append(Tile(wrap(tape) if wrap else tape, count, passes))
        return Layout(tuple(tiles), tuple(hosted))

    def scratch(self, layouts: Sequence[Layout], device: str) -> Buffer:
        """Enough for any one of `layouts`, which may share it if they never run at once."""
        size = max((layout.scratch for layout in layouts), default=0) * self.reduction.itemsize
        return Buffer.allocate(size, "cpu" if self.staged else device)

    def bind(self, layout: Layout, buffer: Buffer, scratch: Buffer) -> Collective:
        """Every node must bind its layout of the same schedule together."""
        if layout.hosted:
            from allreduce_bench.runtime.hostpath import HostPath

            summing = replace(self, reduction=replace(self.reduction, op=self.reduction.combine))
            device_part = summing.bind(replace(layout, hosted=()), buffer, scratch)
            return HostPath(self.backend, device_part, layout.hosted, self.reduction)
        if self.staged:
            from allreduce_bench.runtime.cuda import Staged, pinned

            on_host = replace(self, staged=False)
            return Staged(buffer, on_host.bind(layout, pinned(buffer.size), scratch))
        if self.shared is not None:
            return shm.bind_shared(self.backend, layout.tiles, buffer, scratch, self.reduction)
        (tile,) = layout.tiles
        return self.backend.bind(tile.tape, buffer, scratch, self.reduction)
