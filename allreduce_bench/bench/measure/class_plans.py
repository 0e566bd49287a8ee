"""A worker's side of `--size-classes`, which runs plans as the torch backend does.

A size class is a range of sizes that share one plan. Each call cuts that plan to its own length.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from allreduce_bench.bench.measure.workspace import Workspace
from allreduce_bench.collectives import ALLREDUCE
from allreduce_bench.plan import size_classes
from allreduce_bench.plan.planner import ClassSlice
from allreduce_bench.plan.program import Choice
from allreduce_bench.runtime.binder import Binder
from allreduce_bench.runtime.buffers import Buffer
from allreduce_bench.runtime.communicator import Communicator, Queued
from allreduce_bench.runtime.descriptions import describe
from allreduce_bench.runtime.native.collective import Native
from allreduce_bench.runtime.planning import (
    add_to_table,
    class_reduction,
    needs_receipts,
    plan_kind,
)
from allreduce_bench.runtime.tape.layout import Tapes
from allreduce_bench.schedule.lowering import Piece
from allreduce_bench.schedule.tape import Envelope, Tape, room_for

# Adds the faults' hooks to a tape, given the bytes that each of its messages carries.
Wrap = Callable[[Tape, Callable[[Envelope], int]], Tape]


@dataclass(frozen=True)
class _Bound:
    """The plan of one size class, bound to its transport and ready to run.

    Each plan gets a communicator of its own. A communicator's table holds one plan for each size
    class, so algorithms that are being compared would otherwise replace each other's plans.
    """

    communicator: Communicator
    native: Native


class ClassPlans:
    """Builds and caches one node's plans for size classes.

    If several sizes of a replay fall in the same class, they share one plan.
    """

    def __init__(self) -> None:
        self._bound: dict[Hashable, _Bound] = {}

    def lay_out(
        self, space: Workspace, choice: Choice, pieces: tuple[Piece, ...], wrap: Wrap
    ) -> Tapes:
        """Return this node's tapes for the size class, with the faults' hooks added."""
        cut, binder = _own_cut(space, choice), _binder(space)
        itemsize = binder.reduction.itemsize
        tapes = binder.lay_out(cut.served.to_run(pieces))
        lengths = [(tile.count, tile.passes) for tile in tapes.tiles]
        runs = cut.served.passes_over(cut.block // itemsize, lengths)
        tiles = []
        for tile, piece, own_runs in zip(tapes.tiles, pieces, runs):
            size_of = partial(_mean_bytes, piece, tile.count, own_runs, itemsize)
            tiles.append(replace(tile, tape=wrap(tile.tape, size_of)))
        return replace(tapes, tiles=tuple(tiles))

    def bind(self, space: Workspace, number: int, choice: Choice) -> Queued:
        """Return a callable for prepared call `number`, which runs the plan of its size class.

        The plan is bound on first use. All nodes must bind the same calls at the same time.
        """
        cut, binder = _own_cut(space, choice), _binder(space)
        reduction = binder.reduction
        every_class = tuple(each.served for each in choice.cuts)
        key = number, reduction, space.groups, every_class
        if key not in self._bound:
            # Binding needs buffers of the class's full size. They are never touched, so use no RAM.
            count = cut.served.elements(reduction.collective, cut.ranks, reduction.itemsize)
            unused = reduction.operands(count, binder.index)
            native = binder.bind(space.tapes[number][0], unused, space.scratch)
            assert isinstance(native, Native)
            communicator = Communicator(binder.transport, is_native=True)
            plan = communicator.plans[key] = communicator.register("", native)
            add_to_table(communicator, plan_kind(reduction), cut.served, plan)
            self._bound[key] = _Bound(communicator, native)
        return _CutCall(self._bound[key], space, cut.block)


class _CutCall(Queued):
    """A call for which the C core looks up the size class's plan and cuts it to length."""

    def __init__(self, bound: _Bound, space: Workspace, block: int) -> None:
        description = describe(space.binder.reduction, space.work.count)
        super().__init__(bound.communicator, bound.native.on(space.operands), description)
        self._call.kind, self._call.block = plan_kind(_binder(space).reduction), block

    def _forget_plan(self) -> None:
        """Make the next call look up and cut its plan again, since another size may share it."""
        self._call.job = None

    def __call__(self) -> None:
        self._forget_plan()
        super().__call__()

    def time(
        self, samples: int, calls: int, barrier: Callable[[], None] | None, source: Buffer | None
    ) -> list[float]:
        self._forget_plan()
        return super().time(samples, calls, barrier, source)


def _own_cut(space: Workspace, choice: Choice) -> ClassSlice:
    """Return the size class and block size of the group that this node belongs to."""
    return next(cut for cut in choice.cuts if cut.group == space.group)


def _binder(space: Workspace) -> Binder:
    """Return a binder for the reduction that the torch backend would plan for this call."""
    asked = space.binder.reduction
    reduction = class_reduction(asked.collective, asked.dtype, asked.op, asked.ranks)
    if asked.collective == ALLREDUCE:  # which torch never makes out of place
        reduction = replace(reduction, in_place=asked.in_place)
    has_receipts = needs_receipts(asked.collective, space.binder.transport)
    return replace(space.binder, reduction=reduction, elastic=True, has_receipts=has_receipts)


def _mean_bytes(
    piece: Piece, block: int, runs: list[tuple[int, int]], itemsize: int, envelope: Envelope
) -> int:
    """Return the mean size, in bytes, of the message `envelope` over the passes of one call.

    A long call runs the plan in several passes, and the last pass may be shorter. `runs` holds
    (elements per block, number of passes).
    """
    ends, total = np.array([envelope.lo, envelope.hi]), 0
    for kept, passes in runs:
        lo, hi = size_classes.kept_before(ends, piece.layout, block, kept).tolist()
        total += room_for(hi - lo, envelope.wide) * itemsize * passes
    return total // max(1, sum(passes for _, passes in runs))
