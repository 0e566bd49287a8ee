"""Follow chosen pieces of the buffer through a schedule, and record each of their transfers.

This is for a schedule on one vector. contents.py serves schedules whose moves name their buffers.

A piece is a span of the buffer that no transfer divides, so one element can stand for its piece.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.schedule.goal import Held, held
from allreduce_bench.schedule.origins import Origin, origin_of
from allreduce_bench.schedule.replay import Conflict, TooLarge, advance, runs
from allreduce_bench.schedule.steps import Ints, Schedule, Step
from allreduce_bench.schedule.values import Expressions

_FIELDS = ("piece", "step", "move", "lane", "src", "dst", "sent", "had", "got")
UNKNOWN = -1  # what a receiver holds after a step that cannot be replayed


class Hop(NamedTuple):
    """A hop is one transfer of one piece of the buffer, with whose inputs the data holds."""

    step: int
    lane: int
    op: str
    src: int
    dst: int
    sent: Held
    got: Held | None  # what the receiver holds once the whole step is done
    origin: Origin | None
    places: tuple[int, int] | None = None  # if the move names buffers, the addresses at both ends


class Moment(NamedTuple):
    """A moment is one step of a schedule, with each node's symbolic values before and after it.

    `before` and `after` have a row for each node, and a column for each element that is followed.
    `lo` and `hi` in `moves` are indexes of these columns, not offsets in the buffer. `after` is
    None if the step has conflicting copies or is too large to run.
    """

    number: int
    moves: Step
    before: Ints
    after: Ints | None


def moments(
    schedule: Schedule, elements: Ints, ranks: int, values: Expressions
) -> Iterator[Moment]:
    """Run `schedule` on symbolic values for the given `elements`, and yield a Moment for each step.

    `elements` must be in ascending order. A step that has conflicting copies, or is too large, is
    the last one yielded.
    """
    state, cuts = np.repeat(values.inputs, len(elements)), np.arange(len(elements) + 1)
    before = state.reshape(len(values.inputs), -1).copy()
    for number, step in enumerate(schedule):
        moves = [
            move._replace(lo=elements.searchsorted(move.lo), hi=elements.searchsorted(move.hi))
            for move in step
        ]
        after = None
        with suppress(Conflict, TooLarge):
            advance(state, moves, number, cuts, ranks, values)
            after = state.reshape(before.shape).copy()
        yield Moment(number, moves, before, after)
        if after is None:
            return
        before = after


@dataclass(frozen=True, eq=False)
class History:
    """A history lists the transfers that move one piece of the buffer.

    `table` has a row for each transfer, in step order. The column `sent` is the value that travels.
    `had` and `got` are the receiver's value before and after the step. Each value is the number of
    a symbolic sum in `values`.
    """

    table: np.recarray
    end: Ints  # each node's last value
    ops: list[str]  # "add" or "copy" for each move, indexed by the table's column `move`
    values: Expressions
    wanted: int  # the ranks that must contribute, as a bit mask
    ranks: int  # the number of ranks; nodes with this number or a higher one are helpers

    def held(self, tree: int) -> Held:
        """Return whose inputs the symbolic sum number `tree` holds, lacks or repeats."""
        return held(self.values, tree, self.wanted)

    def hop(self, index: int) -> Hop:
        """Return the transfer in row `index` of the table."""
        _, step, move, lane, src, dst, sent, _, got = self.table[index].tolist()
        op, after = self.ops[move], None if got == UNKNOWN else self.held(got)
        return Hop(step, lane, str(op), src, dst, self.held(sent), after, origin_of(op))

    def holding(self, trees: Ints, nodes: int, twice: bool = False) -> NDArray[np.bool_]:
        """Return whether each sum in `trees` holds the input of any node in the bit mask `nodes`.

        With `twice`, only an input that the value holds more than once counts.
        """
        distinct, index = np.unique(trees, return_inverse=True)
        found = [bool(self.values.contents(tree)[twice] & nodes) for tree in distinct.tolist()]
        return np.array(found, bool)[index]

    def leading_to(self, node: int) -> NDArray[np.bool_]:
        """Return a mask of the transfers whose data is part of the final value of `node`."""
        table, needed = self.table, np.arange(len(self.end)) == node
        step, src, dst, move = table.step, table.src, table.dst, table.move
        found, copies = np.zeros(len(table), bool), np.array([op == "copy" for op in self.ops])
        edges = np.flatnonzero(np.diff(step, prepend=-1, append=-1)).tolist()
        for start, stop in reversed(list(pairwise(edges))):
            rows = slice(start, stop)
            found[rows] = needed[dst[rows]]
            needed[dst[rows][copies[move[rows]] | (dst[rows] >= self.ranks)]] = False
            needed[src[rows][found[rows]]] = True
        return found


def follow(
    schedule: Schedule, elements: Ints, wanted: list[int], ranks: int, values: Expressions
) -> list[History]:
    """Return the history of each of `elements`, which must be in ascending order.

    `wanted` gives, for each element, a bit mask of the ranks that must contribute to it.
    """
    parts, ops = [np.empty((len(_FIELDS), 0), np.int64)], list[str]()
    end = np.repeat(values.inputs[:, None], len(elements), 1)
    for number, moves, before, after in moments(schedule, elements, ranks, values):
        end = before if after is None else after
        for move in moves:
            if len(real := np.flatnonzero(move.hi > move.lo)):
                widths = (move.hi - move.lo)[real]
                piece = runs(move.lo[real], widths)
                src, dst = np.repeat(move.src[real], widths), np.repeat(move.dst[real], widths)
                got = UNKNOWN if after is None else after[dst, piece]
                sent_had_got = before[src, piece], before[dst, piece], got
                row = np.broadcast_arrays(
                    piece, number, len(ops), move.lane, src, dst, *sent_had_got
                )
                parts.append(np.stack(row))
                ops.append(move.op)
    table = np.rec.fromarrays(list(np.hstack(parts)), names=_FIELDS)  # type: ignore[call-overload]
    return [
        History(table[table.piece == piece], end[:, piece], ops, values, each, ranks)
        for piece, each in enumerate(wanted)
    ]
