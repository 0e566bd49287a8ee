"""Replay a schedule whose moves name their buffers, to show people what each place holds.

This serves `arb check --steps`, and the history of a wrong value. history.py does the same for a
schedule on one vector. As in cells.py, a key is a node and an address on that node, as one number.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from allreduce_bench.collectives.kind import EVERY
from allreduce_bench.schedule.addresses import SPACE, address
from allreduce_bench.schedule.cells import KEYS_PER_NODE, UNSET, Cells, Transfers, key
from allreduce_bench.schedule.flaws import MOST_HOPS, Cause, Flaw
from allreduce_bench.schedule.goal import Goal, Held
from allreduce_bench.schedule.history import Hop
from allreduce_bench.schedule.origins import origin_of
from allreduce_bench.schedule.steps import BufferName, Ints, Move
from allreduce_bench.schedule.values import Expressions
from allreduce_bench.topology.graph import Topology

# After a step with one of these flaws, the buffers have no definite contents.
UNREPLAYABLE = (Cause.UNSET, Cause.CONFLICT, Cause.REREAD, Cause.MIXED)
_NOTHING = -1  # stands for the symbolic sum of memory that nothing has written


class Blame(NamedTuple):
    """A blame says where a wrong value lies, why it is wrong, and which transfer caused that."""

    cause: Cause
    key: int
    step: int | None = None
    transfer: int | None = None  # the index among all transfers of the schedule


class Contents:
    """This class holds what all buffers contain, while `steps` are replayed one after another."""

    def __init__(self, steps: list[list[Move]], goal: Goal, topology: Topology, once: bool) -> None:
        kind, ranks = goal.kind, len(goal.live)
        self._goal, self._owed = goal, kind.deliveries(ranks, goal.count)
        self._values = Expressions(topology.ranks + len(topology.helpers), goal.live, once)
        firsts = np.cumsum([0, *(sum(len(move.src) for move in step) for step in steps)]).tolist()
        self._transfers = {n: Transfers.of(step, firsts[n]) for n, step in enumerate(steps) if step}
        output = key(goal.live[self._owed.rank], address(BufferName.OUTPUT))
        self._block_ends = output + self._owed.hi
        cuts = [output + self._owed.lo, *(each.ends for each in self._transfers.values())]
        lengths = [int(kind.input_edges(rank, ranks, goal.count)[-1]) for rank in range(ranks)]
        inputs = zip(goal.live.tolist(), lengths)
        self._cells = Cells(self._values, topology.ranks, inputs, np.concatenate(cuts))

    def fragments(self, step: int) -> Transfers | None:
        """Return the transfers of `step`, split by `Cells.fragments`, or None if it has none."""
        transfers = self._transfers.get(step)
        return self._cells.fragments(transfers) if transfers and len(transfers.number) else None

    def advance(self, step: int) -> None:
        if fragments := self.fragments(step):
            self._cells.advance(fragments)

    def at(self, keys: Ints) -> Ints:
        """Return what the memory at each of `keys` holds, as rows of two numbers.

        The first number identifies the symbolic sum, or is _NOTHING. The second says which element
        of the ranks' inputs was summed.
        """
        cell = self._cells.at(keys)
        sums = np.where(self._cells.writer[cell] == UNSET, _NOTHING, self._cells.value[cell])
        return np.stack((sums, self._cells.elements(keys)), 1)

    def held(self, place: int, tree: int, element: int) -> Held:
        """Return whose inputs the value at the key `place` holds, lacks or repeats.

        `tree` and `element` are the row that the method `at` gave for `place`. The value lacks
        nothing if it is the right result for its place in an output, or if it is a reduction over
        all ranks.
        """
        everyone = self._values.wanted
        if tree == _NOTHING:
            return Held(0, 0, everyone, 0)
        once, twice = self._values.contents(tree)
        is_right = self._wanted(place) == (once, element)
        is_complete = is_right or (self._goal.kind.reduces and once == everyone)
        missing = 0 if is_complete else everyone & ~once or everyone
        return Held(once, twice, missing, 0, None if element == place % SPACE else element)

    def _wanted(self, place: int) -> tuple[int, int] | None:
        """Return what must end at the key `place`, or None if `place` is not in an output.

        The result is a bit mask of the ranks that must contribute, and the element of their inputs.
        """
        if place % KEYS_PER_NODE // SPACE != BufferName.OUTPUT:
            return None
        block = int(np.searchsorted(self._block_ends, place, "right"))
        if block == len(self._block_ends) or self._block_ends[block] - place > SPACE:
            return None
        _, lo, _, source, element = (int(column[block]) for column in self._owed)
        ranks = self._values.wanted if source == EVERY else 1 << int(self._goal.live[source])
        return ranks, element + place % SPACE - lo


@dataclass(frozen=True)
class _Logged:
    """This records the transfers of one step, for tracing the history of a wrong value.

    `sent` says what each of `fragments` carried, and `got` what its target held after the step.
    Both are results of `Contents.at`. `got` is None if the step could not be replayed.
    """

    step: int
    fragments: Transfers
    sent: Ints
    got: Ints | None


def flaw_of(
    steps: list[list[Move]], goal: Goal, topology: Topology, once: bool, blame: Blame
) -> Flaw:
    """Replay `steps`, and return the Flaw that shows which transfers led to a wrong value.

    `blame` says where that value lies. `once` says whether counting an input twice is an error.
    """
    steps = steps[: 0 if blame.step is None else blame.step + 1]
    contents, log = Contents(steps, goal, topology, once), []
    for step in range(len(steps)):
        if fragments := contents.fragments(step):
            sent, got = contents.at(fragments.read), None
            if step != blame.step or blame.cause not in UNREPLAYABLE:
                contents.advance(step)
                got = contents.at(fragments.written)
            log.append(_Logged(step, fragments, sent, got))
    ops = [move.op for step in steps for move in step for _ in move.src]
    hops, blamed = [], None
    for logged, row, skipped in _leading_to(blame.key, log):
        fragment = logged.fragments.only(row)
        read, written = int(fragment.read) + skipped, int(fragment.written) + skipped
        (src, source), (dst, target) = (divmod(end, KEYS_PER_NODE) for end in (read, written))
        carried = contents.held(read, *(logged.sent[row] + (0, skipped)).tolist())
        after = None
        if logged.got is not None:
            after = contents.held(written, *(logged.got[row] + (0, skipped)).tolist())
        op, lane = ops[fragment.number], int(fragment.lane)
        hop = Hop(
            logged.step, lane, str(op), src, dst, carried, after, origin_of(op), (source, target)
        )
        hops.append(hop)
        if fragment.number == blame.transfer:
            blamed = hop
    node, at = divmod(blame.key, KEYS_PER_NODE)
    shown = sorted(hops[:MOST_HOPS], key=lambda hop: hop.step)
    return Flaw(blame.cause, (at, at + 1), blamed, tuple(shown), len(hops), node=node)


def _leading_to(place: int, log: list[_Logged]) -> Iterator[tuple[_Logged, int, int]]:
    """Yield the transfers that contributed to the last value at the key `place`, latest first.

    Each result has three parts: the entry of `log` for the step, the transfer's index in that
    entry's `fragments`, and the offset within the transfer of the element that contributed.
    """
    needed = {place}
    for logged in reversed(log):
        fragments, keys = logged.fragments, np.array([*sorted(needed), 1 << 62])
        reached = keys[np.searchsorted(keys, fragments.written)]
        rows = np.flatnonzero(reached < fragments.written + fragments.length)
        skipped = (reached - fragments.written)[rows]
        needed -= set(reached[rows[fragments.is_copy[rows]]].tolist())
        needed |= set((fragments.read[rows] + skipped).tolist())
        yield from ((logged, row, skip) for row, skip in zip(rows.tolist(), skipped.tolist()))
