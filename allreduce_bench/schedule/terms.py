"""Count how many ranks' inputs each partial sum holds.

An average of floats needs the count, because it scales each partial sum down to avoid overflow.
"""

from collections.abc import Callable, Collection
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.schedule.addresses import SPACE
from allreduce_bench.schedule.cells import KEYS_PER_NODE, Cells, Transfers, key
from allreduce_bench.schedule.lowering import Transfer
from allreduce_bench.schedule.replay import advance, runs
from allreduce_bench.schedule.steps import Ints, Mark, Schedule, Step
from allreduce_bench.schedule.traffic import batches

_CELLS_AT_ONCE = 1 << 24
_STEP, _IS_COPY, _SRC, _DST, _LO, _HI, _MARKS, _TERMS, _OWN_TERMS, _SHIFT = map(
    Transfer._fields.index,
    ("step", "is_copy", "src", "dst", "lo", "hi", "marks", "terms", "own_terms", "shift"),
)


class _Counts:
    """These symbolic values count inputs: each node starts with 1, and adding adds the counts."""

    def __init__(self, nodes: int) -> None:
        self.inputs: NDArray = np.ones(nodes, np.int32)

    def add(self, a: NDArray, b: NDArray) -> NDArray:
        return a + b


def with_terms(
    table: Ints, node: int, start: Callable[[], Schedule], helpers: Collection[int]
) -> Ints:
    """Return the transfer table of `node`, with the columns `terms` and `own_terms` filled in.

    These count the ranks' inputs in the arriving value and in the node's own value, for each
    addition on the node. A transfer is split where the counts change along its span. To find the
    counts, the whole schedule, which `start` returns, is run as far as the node's last addition.

    If the additions have Mark.TREE, the table is returned unchanged. Their partial sums have twice
    an element's size, and are not scaled by these counts.
    """
    arrives = table[:, _DST] == node
    adds = table[arrives & (table[:, _IS_COPY] == 0)]
    if (adds[:, _MARKS] & Mark.TREE).all():
        return table
    steps = int(adds[:, _STEP].max()) + 1
    counted = arrives & np.isin(table[:, _STEP], adds[:, _STEP])
    if table[0, _LO] >= SPACE:
        rows = _counted_by_address(table[counted], list(islice(start(), steps)), helpers)
        return np.concatenate((table[~counted], rows))
    cuts, nodes = np.empty(0, np.int64), 0
    for batch in batches(islice(start(), steps)):
        cuts = np.union1d(cuts, np.concatenate((batch.lo, batch.hi)))
        nodes = max(nodes, 1 + int(batch.src.max(initial=0)), 1 + int(batch.dst.max(initial=0)))

    parts, counts, stride = [table[~counted]], _Counts(nodes), _CELLS_AT_ONCE // nodes
    rows = table[counted]
    firsts = np.searchsorted(rows[:, _STEP], np.arange(steps + 1))
    for first in range(0, len(cuts) - 1, stride):
        window = cuts[first : first + stride + 1]
        state = np.repeat(counts.inputs, len(window) - 1)
        for number, step in enumerate(islice(start(), steps)):
            if len(own := rows[firsts[number] : firsts[number + 1]]):
                parts.append(_counted(own, window, state.reshape(nodes, -1)))
            if number + 1 < steps:
                advance(state, step, number, window, min(helpers, default=nodes), counts)
    return np.concatenate(parts)


def _counted_by_address(rows: Ints, steps: list[Step], helpers: Collection[int]) -> Ints:
    """Return the transfers in `rows`, with the columns `terms` and `own_terms` filled in.

    This does the work of `with_terms` for a schedule whose moves name their buffers. `steps` are
    the schedule's first steps. A transfer may be split where the counts could change along its
    span.
    """
    by_step = {number: Transfers.of(list(step)) for number, step in enumerate(steps) if step}
    ends = np.concatenate([transfers.ends for transfers in by_step.values()])
    nodes = 1 + int(ends.max()) // KEYS_PER_NODE
    cells, parts = Cells(_Counts(nodes), min(helpers, default=nodes), [], ends), []
    for number, transfers in by_step.items():
        if not len(transfers.number):
            continue
        fragments = cells.fragments(transfers)
        for row in rows[rows[:, _STEP] == number]:
            first, end = key(row[_SRC], row[[_LO, _HI]])
            distance = key(row[_DST], row[_SHIFT]) - key(row[_SRC], 0)
            is_own = (fragments.written - fragments.read == distance) & (fragments.read >= first)
            own = fragments.only(is_own & (fragments.read < end))
            own = own.only(np.unique(own.read, return_index=True)[1])
            found = np.tile(row, (len(own.read), 1))
            found[:, _LO] = own.read % KEYS_PER_NODE
            found[:, _HI] = found[:, _LO] + own.length
            found[:, _TERMS] = cells.value[cells.at(own.read)]
            found[:, _OWN_TERMS] = cells.value[cells.at(own.written)]
            parts.append(found)
        cells.advance(fragments)
    return np.concatenate(parts)


def _counted(rows: Ints, cuts: Ints, state: NDArray) -> Ints:
    """Return the transfers in `rows`, clipped to the range of `cuts`, with their input counts.

    `state` gives each node's count for each range between neighbouring cuts. A transfer is split
    where the count of its sender or its receiver changes.
    """
    first, end = (np.searchsorted(cuts, rows[:, c].clip(cuts[0], cuts[-1])) for c in (_LO, _HI))
    row = np.repeat(np.arange(len(rows)), end - first)
    if not len(row):
        return rows[:0]
    piece = runs(first[end > first], (end - first)[end > first])
    keys = np.stack((row, state[rows[row, _SRC], piece], state[rows[row, _DST], piece]))
    starts = np.flatnonzero(np.diff(keys, prepend=-1).any(axis=0))
    found = rows[row[starts]]
    found[:, _LO] = cuts[piece[starts]]
    found[:, _HI] = cuts[piece[np.append(starts[1:], len(piece)) - 1] + 1]
    found[:, _TERMS], found[:, _OWN_TERMS] = keys[1:, starts]
    return found
