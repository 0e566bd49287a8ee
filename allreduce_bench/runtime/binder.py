"""From one node's transfers to a collective. This alone chooses the executor."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from allreduce_bench.elements import FLOATS
from allreduce_bench.runtime import shm
from allreduce_bench.runtime.backend import Backend
from allreduce_bench.runtime.buffers import Buffer, Operands
from allreduce_bench.runtime.collective import Collective, Reduction
from allreduce_bench.runtime.native import binding
from allreduce_bench.runtime.native.collective import Native, Tile
from allreduce_bench.schedule.lowering import lower
from allreduce_bench.schedule.placing import APART, Frame, placed
from allreduce_bench.schedule.plan import Layout
from allreduce_bench.schedule.steps import Ints
from allreduce_bench.schedule.tape import TAG_RANGE, Tape, assemble, batched


def is_staged(device: str, backend: type[Backend], shares: bool) -> bool:
    """Whether buffers on `device` are reduced in a copy on the host."""
    return device != "cpu" and (shares or device not in backend.sends_from)


class Piece(NamedTuple):
    """A node's transfers in a plan for `length` elements, run over `passes` such tiles."""

    table: Ints
    length: int
    passes: int = 1
    layout: Layout | None = None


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
    index: int = 0  # of the block that this rank owns
    elastic: bool = False  # its tapes also serve shorter vectors, in the C core

    @classmethod
    def on(
        cls,
        device: str,
        backend: Backend,
        reduction: Reduction,
        shared: Collection[int] | None,
        host: int | None = None,
        index: int = 0,
    ) -> Self:
        """The binder for buffers on `device`."""
        if device == "cpu":
            return cls(backend, reduction, shared, index=index)
        staged = is_staged(device, type(backend), shared is not None)
        return cls(backend, reduction, shared, staged, host, index)

    def lay_out(
        self, pieces: Sequence[Piece], number: int = 0, wrap: Callable[[Tape], Tape] | None = None
    ) -> Tapes:
        """Tapes with different `number`s get different tags, as far as the backend has them."""
        backend, members = self.backend, self.backend.members
        first_tag = number % ((backend.largest_tag + 1) // TAG_RANGE) * TAG_RANGE
        tiles = []
        hosted: list[tuple[int, int]] = []
        reduction = self.reduction
        blocks = 1 if reduction.collective.halves == 2 else reduction.ranks
        pitch = sum(piece.length * piece.passes for piece in pieces) // blocks
        pitch = APART if self.elastic else pitch
        for table, count, passes, layout in pieces:
            longest = backend.longest // reduction.itemsize
            program = lower(table, members.node, members.is_helper, longest)
            if self.host is not None:
                from allreduce_bench.runtime.hostpath import separate

                program, hosted = separate(program, self.host)
            if backend.tags:
                tape = assemble(program, 2 * count, self.shared or ())
            else:
                tape = assemble(batched(program), 0, self.shared or ())
            envelopes = tuple(e._replace(tag=first_tag + e.tag) for e in tape.envelopes)
            block, how = count // blocks, (reduction.collective, reduction.in_place)
            averages = reduction.op == "avg" and reduction.ranks > 1 and not members.is_helper
            scales = averages and reduction.dtype in FLOATS and not hosted
            frame = Frame(count, *how, layout, self.index, block, pitch, scales)
            if members.is_helper:
                frame = Frame(count)
            divides = averages and not (scales or hosted)
            tape = placed(replace(tape, envelopes=envelopes), frame, hosted)
            tiles.append(Tile(wrap(tape) if wrap else tape, block, passes, divides))
        return Tapes(tuple(tiles), tuple(hosted))

    def scratch(self, tapes: Sequence[Tapes], device: str) -> Buffer:
        """Enough for any one of `tapes`, which may share it if they never run at once."""
        size = max((each.scratch for each in tapes), default=0) * self.reduction.itemsize
        return Buffer.allocate(size, "cpu" if self.staged else device)

    def bind(self, tapes: Tapes, operands: Operands, scratch: Buffer) -> Collective:
        """Every node must bind its tapes of the same schedule together."""
        backend, reduction = self.backend, self.reduction
        if tapes.hosted:
            from allreduce_bench.runtime.hostpath import HostPath

            device_part = self.bind(replace(tapes, hosted=()), operands, scratch)
            return HostPath(backend, device_part, tapes.hosted, reduction)
        if self.staged:
            from allreduce_bench.runtime.cuda import Staged, pinned

            operands.mirror = mirror = operands.mirror or operands.like(pinned)
            return Staged(operands, replace(self, staged=False).bind(tapes, mirror, scratch))
        if self.shared is not None:
            return shm.bind_shared(backend, tapes.tiles, operands, scratch, reduction)
        (tile,) = tapes.tiles
        if operands.output.device == "cpu" and "cpu" in backend.sends_from and binding.is_built():
            collective = Native(backend, operands, reduction)
            collective.append_tile(tile, scratch)
            return collective
        from allreduce_bench.runtime.executor import Executor

        return Executor(backend, tile, operands, scratch, reduction)
