"""Run a schedule on symbolic values, which stand for the ranks' data.

This is for a schedule on one vector. cells.py serves schedules whose moves name their buffers.

The buffer is cut into pieces wherever a transfer starts or ends, so all elements of a piece go
through the same transfers. A cell is one piece on one node.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.errors import ArbError, Unsupported
from allreduce_bench.schedule.order import joins, reduced
from allreduce_bench.schedule.steps import Ints, Mark, Schedule, Step
from allreduce_bench.schedule.values import Addable, Values

MAX_CELLS_PER_STEP = 1 << 25


class ScheduleError(ArbError):
    """A schedule is not correct. The message names the place and the cause."""


class Conflict(ScheduleError):
    """This error says that two copies write the same elements of one node in the same step."""

    def __init__(self, step: int, sources: Ints, node: int, span: tuple[int, int]) -> None:
        super().__init__(
            f"conflicting writes: in step {step}, nodes {sources[0]} and {sources[1]} both copy to "
            f"elements [{span[0]}, {span[1]}) of node {node}"
        )
        self.step, self.node, self.span = step, node, span


class TooLarge(Unsupported):
    """This error says that a schedule is too large for the checker."""


class _Transfers(NamedTuple):
    """These are the transfers of one step, with one array for each field.

    A span is given in pieces, the ranges between neighbouring cuts of the buffer, not in elements.
    """

    is_copy: NDArray[np.bool_]
    src: Ints
    dst: Ints
    first: Ints  # the first piece
    pieces: Ints  # how many pieces it covers
    src_position: Ints
    dst_position: Ints
    marks: Ints


class Arrivals(NamedTuple):
    """This class holds the symbolic values that one step delivers, as parallel arrays.

    Each array has one entry for each delivered value. `cell` is the place that the value reaches,
    as an index into the array of all nodes' values.
    """

    cell: Ints
    value: NDArray
    src: Ints
    src_position: Ints
    dst_position: Ints
    replaces: NDArray[np.bool_]  # whether the cell's own value is discarded


def replay(schedule: Schedule, cuts: Ints, ranks: int, values: Values) -> NDArray:
    """Run `schedule` on symbolic `values`, and return what each node holds at the end.

    The result has a row for each node, and a column for each range of elements between neighbouring
    `cuts`. The nodes numbered `ranks` and above are helpers, which have no input.
    """
    width = len(cuts) - 1
    state = np.repeat(values.inputs, width)
    for number, step in enumerate(schedule):
        if any(move.marks for move in step):
            _advance_marked(state, step, number, cuts, ranks, values)
        else:
            advance(state, step, number, cuts, ranks, values)
    return state.reshape(-1, width)


def _advance_marked(
    state: NDArray, step: Step, number: int, cuts: Ints, ranks: int, values: Values
) -> None:
    """Apply one step to `state`, as `advance` does, and check the marks on the step's additions.

    Raise ScheduleError unless Mark.PARTIAL is on exactly the additions that send a partial sum, and
    Mark.UNFINISHED is on exactly those that leave the receiver with an incomplete sum.
    """
    if (transfers := _within(step, cuts)) is None:
        return
    width = len(cuts) - 1
    src, dst, marks = (
        np.repeat(column, transfers.pieces)
        for column in (transfers.src, transfers.dst, transfers.marks)
    )
    piece = runs(transfers.first, transfers.pieces)
    sent = state[src * width + piece]
    advance(state, step, number, cuts, ranks, values)
    truths = {
        Mark.PARTIAL: sent != values.inputs[src],
        Mark.UNFINISHED: ~values.are_complete(state[dst * width + piece]),
    }
    for mark, truth in truths.items():
        if (wrong := (marks != 0) & (truth != (marks & mark.value != 0))).any():
            at = wrong.argmax()
            flaw = "lacks" if truth[at] else "must not have"
            raise ScheduleError(
                f"in step {number}, the addition of element {cuts[piece[at]]} from node {src[at]} "
                f"to node {dst[at]} {flaw} the mark {mark.name}"
            )


def advance(
    state: NDArray, step: Step, number: int, cuts: Ints, ranks: int, values: Addable
) -> None:
    """Apply the transfers of `step`, which is step `number` of its schedule, to `state`.

    `state` is a flat array of symbolic values. It has one value for each range between neighbouring
    `cuts`: first all values of node 0, then those of node 1, and so on. Raise Conflict if two
    copies write the same value, and TooLarge if the step moves too many values.
    """
    width = len(cuts) - 1
    if (transfers := _within(step, cuts)) is None:
        return
    if transfers.pieces.sum() > MAX_CELLS_PER_STEP:
        raise TooLarge(f"step {number} moves too much to prove; use fewer ranks or elements")
    starts = transfers.dst * width + transfers.first
    written = runs(starts, transfers.pieces)
    arriving = state[runs(transfers.src * width + transfers.first, transfers.pieces)]
    replaces = transfers.is_copy | (transfers.dst >= ranks)

    writes_overlap = (np.sort(starts)[1:] < np.sort(starts + transfers.pieces)[:-1]).any()
    if writes_overlap:
        _refuse_two_copies(transfers, written, cuts, number)
        columns = transfers.src, transfers.src_position, transfers.dst_position, replaces
        by_cell: list[NDArray] = [np.repeat(column, transfers.pieces) for column in columns]
        arrivals = Arrivals(written, arriving, *by_cell)
        meet(state, arrivals, values, in_tree=bool((transfers.marks & Mark.TREE.value).any()))
    elif not replaces.any():
        state[written] = values.add(state[written], arriving)
    else:
        if not replaces.all():
            adds = np.repeat(~replaces, transfers.pieces)
            arriving[adds] = values.add(state[written[adds]], arriving[adds])
        state[written] = arriving


def _within(step: Step, cuts: Ints) -> _Transfers | None:
    """Return the step's transfers, clipped to the range of `cuts`, or None if none is left."""
    if not (moves := list(step)):
        return None
    lengths = [len(move.src) for move in moves]
    is_copy = np.repeat([move.op == "copy" for move in moves], lengths)
    marks = np.repeat([move.marks.value for move in moves], lengths)
    src, dst, lo, hi, *positions = map(np.concatenate, zip(*(move[1:7] for move in moves)))
    lo, hi = np.maximum(lo, cuts[0]), np.minimum(hi, cuts[-1])
    if not len(real := np.flatnonzero(lo < hi)):
        return None
    first = np.searchsorted(cuts, lo[real])
    pieces = np.searchsorted(cuts, hi[real]) - first
    others = (column[real] for column in (*positions, marks))
    return _Transfers(is_copy[real], src[real], dst[real], first, pieces, *others)


def first_true(mask: NDArray[np.bool_]) -> int | None:
    """Return the index of the first true entry of `mask`, or None if it has none."""
    return int(mask.argmax()) if mask.any() else None


def runs(starts: Ints, lengths: Ints) -> Ints:
    """Concatenate the ranges [starts[i], starts[i] + lengths[i]). No length may be zero."""
    ends = np.cumsum(lengths)
    if ends[-1] == len(starts):
        return starts
    cells = np.repeat(starts - (ends - lengths), lengths)
    cells += np.arange(ends[-1])
    return cells


def _refuse_two_copies(transfers: _Transfers, written: Ints, cuts: Ints, step: int) -> None:
    """Raise Conflict if two copies in this step write the same elements of the same node."""
    copied = np.repeat(transfers.is_copy, transfers.pieces)
    cells, times = np.unique(written[copied], return_counts=True)
    if (times > 1).any():
        cell = cells[np.argmax(times > 1)]
        node, piece = divmod(int(cell), len(cuts) - 1)
        sources = np.repeat(transfers.src, transfers.pieces)[copied & (written == cell)]
        raise Conflict(step, sources, node, (int(cuts[piece]), int(cuts[piece + 1])))


def meet(state: NDArray, arrivals: Arrivals, values: Addable, in_tree: bool = False) -> None:
    """Update the cells of `state` with `arrivals`, of which several may reach the same cell.

    The values that meet are added in the order of their nodes' positions, as in a real run.
    """
    written, arriving, src, src_position, dst_position, replaced = arrivals
    by_source = np.lexsort((src, written))
    firsts = np.flatnonzero(np.diff(written[by_source], prepend=-1))
    own = by_source[firsts[~np.logical_or.reduceat(replaced[by_source], firsts)]]
    # The sort is stable, so a tie of positions goes to the cell's own value, then the lower node.
    cell = np.concatenate((written[own], written[by_source]))
    order = np.lexsort((np.concatenate((dst_position[own], src_position[by_source])), cell))
    cell, operands = cell[order], np.concatenate((state[written[own]], arriving[by_source]))[order]

    firsts = np.flatnonzero(np.diff(cell, prepend=-1))
    counts, total = np.diff(firsts, append=len(cell)), operands[firsts]
    if in_tree:
        for count in np.unique(counts).tolist():
            alike = counts == count
            sources = (operands[firsts[alike] + index] for index in range(count))
            total[alike] = reduced(sources, joins(count, in_tree=True), values.add)
    else:
        for index in range(1, counts.max()):
            more = counts > index
            total[more] = values.add(total[more], operands[firsts[more] + index])
    state[cell[firsts]] = total
