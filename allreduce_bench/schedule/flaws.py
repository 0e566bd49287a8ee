"""Explain why a proof failed: find the transfer to blame, and the history of its data.

The search here is for a schedule on one vector. contents.py builds the `Flaw` of a schedule whose
moves name their buffers.

A piece is a span of the buffer that no transfer divides. A piece's History has a table of the
transfers that move the piece, and a "row" below is an index into that table.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.schedule.goal import Goal, Held, ranges
from allreduce_bench.schedule.history import History, Hop, follow
from allreduce_bench.schedule.origins import lines
from allreduce_bench.schedule.replay import Conflict, ScheduleError, TooLarge, first_true
from allreduce_bench.schedule.steps import Ints, Schedule
from allreduce_bench.schedule.values import Expressions, members
from allreduce_bench.topology.graph import Topology

MOST_HOPS = 32  # transfers that a Flaw keeps of a piece's history
# These limits bound the work of the search for the first flaw.
_MOST_PIECES, _MOST_CELLS, _MOST_ROWS, _MOST_MISSING = 256, 1 << 14, 1 << 22, 16
_MOST_TERMS = 16  # the most terms that an error message shows of a sum
_Mask = NDArray[np.bool_]


class Cause(Enum):
    """The kinds of mistake that the checker can name."""

    DOUBLED = "doubled"
    LOST = "lost"
    STUCK = "stuck"
    UNSET = "nothing received yet"
    ORDER = "orders part"
    CONFLICT = "two copies meet"
    OVERLAP = "lanes overlap"
    ROUTE = "cannot arrive"
    # The following causes occur only in schedules whose moves name their buffers.
    REREAD = "reads what its step writes"
    MIXED = "adds other elements"
    RESULT = "wrong result"


@dataclass(frozen=True)
class Flaw:
    """A Flaw holds the facts about one mistake in a schedule, for a report to show."""

    cause: Cause
    span: tuple[int, int]
    blamed: Hop | None  # None if a contribution never moved
    hops: tuple[Hop, ...]  # the span's transfers; if they are many, only the relevant ones
    transfers: int  # how many transfers move the span in the whole schedule
    ends: tuple[tuple[int, Held], ...] = ()  # each wrong rank that is shown, with its final value
    # Two ranks that add in different orders, with their sums.
    sums: tuple[tuple[int, str], ...] = ()
    alternative: int = 0  # the index of the wrong schedule in its plan
    node: int | None = None  # if the moves name their buffers, `span` holds addresses on this node


class Flawed(ScheduleError):
    """This error says that a schedule is wrong. Its `flaw` says where and why."""

    def __init__(self, message: str, flaw: Flaw) -> None:
        super().__init__(message)
        self.flaw = flaw


class Race(Flawed):
    """This error says that two lanes move the same elements, so the result may depend on timing."""


class _Finding(NamedTuple):
    """A finding is one possible cause of a wrong result.

    `row` is the transfer to blame, as an index into the History's table. `words` explains the cause
    in the error message.
    """

    cause: Cause
    row: int | None
    words: str
    relevant: _Mask  # the rows that a short history should keep


@dataclass(frozen=True)
class Suspect:
    """A Suspect is a schedule that is being checked.

    Each public method builds the error for one way in which the check can fail.
    """

    start: Callable[[], Schedule]
    goal: Goal
    topology: Topology
    once: bool
    alternative: int

    def unroutable(self, step: int, src: int, dst: int, span: tuple[int, int], why: str) -> Flawed:
        """Return the error for a transfer that cannot reach its receiver."""
        (history,) = self._follow(np.array(span[:1]), step)
        table = history.table
        chosen = (table.step == step) & (table.src == src) & (table.dst == dst)
        row = first_true(chosen)
        return Flawed(
            f"in step {step}{_line(history, row)}, the transfer of {_elements(span)} "
            f"from node {src} to node {dst} {why}",
            self._flaw(history, span, _Finding(Cause.ROUTE, row, "", table.step >= 0)),
        )

    def conflicting(self, conflict: Conflict) -> Flawed:
        """Return the error for two copies that write the same elements in one step."""
        (history,) = self._follow(np.array(conflict.span[:1]), conflict.step)
        table = history.table
        meeting = np.flatnonzero(
            (table.step == conflict.step) & (table.dst == conflict.node)
        ).tolist()
        rows = list(islice((row for row in meeting if history.hop(row).op == "copy"), 2))
        found = _Finding(Cause.CONFLICT, rows[-1], "", table.dst == conflict.node)
        return Flawed(
            f"{conflict}{_line(history, *rows)}", self._flaw(history, conflict.span, found)
        )

    def overlapping(self, lanes: Sequence[int], span: tuple[int, int], until: int) -> Race:
        """Return the error for two lanes that have both moved `span` in or before step `until`."""
        (history,) = self._follow(np.array(span[:1]), until)
        lane = history.table.lane
        rows = sorted(row for each in lanes if (row := first_true(lane == each)) is not None)
        uses = " and ".join(f"lane {lane[row]} {_when(history, row)}" for row in rows)
        found = _Finding(Cause.OVERLAP, max(rows, default=None), "", np.isin(lane, lanes))
        message = (
            f"lanes {lanes[0]} and {lanes[1]} overlap in {_elements(span)}, but lanes do not wait "
            "for each other"
        )
        if len(rows) > 1:
            message += f"; the first to move them are {uses}"
        return Race(message, self._flaw(history, span, found))

    def wrong(self, starts: Ints, stops: Ints, transfers: int) -> Flawed:
        """Return the error for wrong results, explaining the span that went wrong first.

        The spans [starts[i], stops[i]) all end with a wrong value. If they are many, only the first
        ones are examined. `transfers` is the schedule's number of transfers.
        """
        most = max(
            1, min(_MOST_PIECES, _MOST_CELLS // self.topology.ranks, _MOST_ROWS // (transfers + 1))
        )
        spans = zip(starts.tolist(), stops.tolist())
        errors = [self._explain(*each) for each in zip(self._follow(starts[:most]), spans)]
        if not any(errors):
            raise TooLarge("it counts inputs twice, and is too large to prove that none is missing")
        return min(filter(None, errors), key=lambda e: _blame_order(e.flaw.cause, e.flaw.blamed))

    def _follow(self, elements: Ints, until: int | None = None) -> list[History]:
        """Return the history of each element, up to and including step `until`."""
        ranks = self.topology.ranks
        values = Expressions(ranks + len(self.topology.helpers), self.goal.live, self.once)
        wanted = [self.goal.wanted(element, values) for element in elements.tolist()]
        steps = islice(self.start(), None if until is None else until + 1)
        return follow(steps, elements, wanted, ranks, values)

    def _flaw(self, history: History, span: tuple[int, int], found: _Finding, *ranks: int) -> Flaw:
        """Build the Flaw for the finding `found`, with the final values of `ranks`.

        If the history has more than MOST_HOPS transfers, the Flaw keeps only relevant transfers
        around the transfer that is blamed.
        """
        rows = np.arange(len(history.table))
        if len(rows) > MOST_HOPS:
            near = found.row is not None and abs(rows - found.row) <= 2
            rows = rows[found.relevant | near]
            at = len(rows) if found.row is None else int(rows.searchsorted(found.row))
            rows = rows[: max(MOST_HOPS, at + MOST_HOPS // 4)][-MOST_HOPS:]
        blamed = None if found.row is None else history.hop(found.row)
        return Flaw(
            found.cause,
            span,
            blamed,
            hops=tuple(map(history.hop, rows.tolist())),
            transfers=len(history.table),
            ends=tuple((rank, history.held(history.end[rank])) for rank in ranks),
            alternative=self.alternative,
        )

    def _explain(self, history: History, span: tuple[int, int]) -> Flawed | None:
        """Return the error for the wrong result in `span`, or None if `history` shows no flaw."""
        goal, live, name = self.goal, self.goal.live, self.topology.node_name
        sums, start = history.end[live], np.array(span[:1])
        missed = replace(goal, one_order=False).missed(sums[:, None], start, history.values)[:, 0]
        if not missed.any():
            if not (goal.one_order and (sums != sums[0]).any() and goal.kind.is_replicated):
                return None
            return self._orders(history, span, int(live[0]), int(live[np.argmax(sums != sums[0])]))
        rank = int(live[missed.argmax()])
        wanted = goal.wanted(span[0], history.values, int(missed.argmax()))
        history = replace(history, wanted=wanted)
        end, feeding = history.held(history.end[rank]), history.leading_to(rank)
        missing = members(end.missing)
        candidates = [self._unset(history, feeding), self._doubled(history, feeding)]
        candidates += [self._lost(history, rank, other) for other in missing[:_MOST_MISSING]]
        found = min(
            filter(None, candidates),
            key=lambda f: _blame_order(f.cause, None if f.row is None else history.hop(f.row)),
        )
        if goal.kind.reduces:
            foreign, doubled = members(end.foreign), members(end.twice)
            causes = [f"what {name(n)} sent before it had received" for n in foreign[:1]]
            if missing:
                causes.append(f"the contribution of {_ranks(missing)} missing")
            if doubled:
                causes.append(f"the contribution of {_ranks(doubled)} doubled")
            outcome = f"ends {_elements(span)} with {' and '.join(causes)}"
        else:
            owner = members(history.wanted)[0]
            outcome = f"does not end {_elements(span)} with what rank {owner} brought"
        flaw = self._flaw(history, span, found, rank)
        return Flawed(f"rank {rank} {outcome}; {found.words}", flaw)

    def _unset(self, history: History, feeding: _Mask) -> _Finding | None:
        """Find the first transfer that uses a node's buffer before the node has valid data.

        `feeding` marks the transfers that lead to the wrong result.
        """
        table, name = history.table, self.topology.node_name
        early = history.holding(table.sent, ~history.wanted)
        if (
            row := first_true(feeding & (early | history.holding(table.got, ~history.wanted)))
        ) is None:
            return None
        meeting = (table.step == table.step[row]) & (table.dst == table.dst[row])
        if (sender := first_true(meeting & early)) is not None:
            words = f"{name(table.src[sender])} sends them before it has received them"
            return _Finding(Cause.UNSET, sender, f"{_when(history, sender)}, {words}", feeding)
        words = f"{name(table.dst[row])} adds to what it has not received; that takes a copy"
        return _Finding(Cause.UNSET, row, f"{_when(history, row)}, {words}", feeding)

    def _doubled(self, history: History, feeding: _Mask) -> _Finding | None:
        """Find the first transfer that makes a sum hold an input twice.

        `feeding` marks the transfers that lead to the wrong result, and only these are searched.
        """
        table, name = history.table, self.topology.node_name
        if (
            first := first_true(feeding & history.holding(table.got, history.wanted, True))
        ) is None:
            return None
        dst, twice = table.dst[first], history.held(table.got[first]).twice
        meeting = (table.step == table.step[first]) & (table.dst == dst)
        row = int(np.flatnonzero(meeting & history.holding(table.sent, twice))[-1])
        again = members(history.held(table.sent[row]).once & twice)
        words = f"{name(dst)} gets that of {_ranks(again)} again, from {name(table.src[row])}"
        relevant = feeding & history.holding(table.sent, twice)
        return _Finding(Cause.DOUBLED, row, f"{_when(history, row)}, {words}", relevant)

    def _lost(self, history: History, rank: int, other: int) -> _Finding:
        """Find where the input of rank `other` stopped or was overwritten on its way to `rank`."""
        table, name, bit = history.table, self.topology.node_name, 1 << other
        sent, had, got = (history.holding(table[key], bit) for key in ("sent", "had", "got"))
        arrival = _last(sent & ~had)  # the last transfer that brought the input to a new node
        whose = f"that of rank {other}"
        furthest = other if arrival is None else table.dst[arrival]
        # While some node still holds the contribution, only an overwrite on this rank or on a
        # helper can be to blame.
        forgotten = furthest >= history.ranks and not history.held(history.end[furthest]).once & bit
        gone = forgotten or not history.holding(history.end, bit).any()
        wiped = had & ~got & (table.dst == (furthest if gone else rank))
        if arrival is None:
            fate = "never leaves it"
        else:
            fate = f"gets no further than {name(table.dst[arrival])}, {_when(history, arrival)}"
        if (row := _last(wiped)) is None:
            return _Finding(Cause.STUCK, arrival, f"{whose} {fate}", sent)
        meeting = np.flatnonzero(wiped & (table.step == table.step[row])).tolist()
        row = next((each for each in meeting if history.hop(each).op == "copy"), row)
        hop = history.hop(row)
        words = f"{_when(history, row)}, {name(hop.src)} overwrites it on {name(hop.dst)}"
        if hop.op == "add":
            words += ", which keeps only what arrives in one step"
        whose += f" {fate}, and" if gone else f" is on rank {rank}, but"
        return _Finding(Cause.LOST, row, f"{whose} {words}", sent | wiped)

    def _orders(self, history: History, span: tuple[int, int], one: int, other: int) -> Flawed:
        """Return the error for two ranks that add the same inputs in different orders."""
        values, feeding = history.values, history.leading_to(other)
        trees = int(history.end[one]), int(history.end[other])
        ours, theirs = map(values.subtrees, trees)
        row = first_true(feeding & ~np.isin(history.table.got, list(ours)))
        found = _Finding(Cause.ORDER, row, "", feeding | history.leading_to(one))
        shared = ours & theirs if len(self.goal.live) > _MOST_TERMS else set()
        sums = tuple(zip((one, other), (_spelled(values, tree, shared) for tree in trees)))
        since = "" if row is None else f", first {_when(history, row)}"
        return Flawed(
            f"ranks {one} and {other} add {_elements(span)} in different orders{since}, "
            "so their floating-point results would differ; if that is meant, give same_bits=False "
            "to planned() or @algorithm",
            replace(self._flaw(history, span, found), sums=sums),
        )


def _blame_order(cause: Cause, blamed: Hop | None) -> tuple[bool, bool, int]:
    """Return a sort key that puts the best explanation of a failed proof first.

    A wrong sum goes before a different order of additions. An input that merely never arrived
    (STUCK) shows only at the end of the schedule, so other causes of a wrong sum go before it.
    Otherwise the cause in the earliest step goes first.
    """
    return cause is Cause.ORDER, cause is Cause.STUCK, blamed.step if blamed else 1 << 62


def _spelled(values: Expressions, tree: int, closed: set[int]) -> str:
    """Return the symbolic sum `tree` as text with brackets, such as '(0 + 1) + 2'.

    A partial sum is shortened to a set of ranks, such as '{0-3}', if it is in `closed`, or if the
    text already has _MOST_TERMS terms.
    """
    opened, waiting = set[int](), [tree]
    while waiting and len(opened) < _MOST_TERMS - 1:
        if (each := waiting.pop(0)) not in closed and (sides := values.sides(each)):
            opened.add(each)
            waiting += sides

    def text(each: int) -> str:
        if each in opened:
            sides = sorted(values.sides(each), key=lambda side: members(values.contents(side)[0]))
            return f"({' + '.join(map(text, sides))})"
        ranks = ranges(members(values.contents(each)[0]))
        return f"{{{ranks}}}" if values.sides(each) else ranks

    return text(tree).removeprefix("(").removesuffix(")")


def _last(rows: _Mask) -> int | None:
    return int(np.flatnonzero(rows)[-1]) if rows.any() else None


def _line(history: History, *rows: int | None) -> str:
    """Return the source lines that made the transfers in `rows`, as ' (mine.py, line 7)'.

    Return '' if the lines are unknown, as they are for built-in algorithms.
    """
    origins = {history.hop(row).origin for row in rows if row is not None}
    return f" ({text})" if (text := lines(filter(None, origins))) else ""


def _when(history: History, row: int) -> str:
    return f"in step {history.table.step[row]}{_line(history, row)}"


def _elements(span: tuple[int, int]) -> str:
    return f"elements [{span[0]}, {span[1]})"


def _ranks(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 6} more" if len(ranks) > 6 else ""
    noun = "ranks" if len(ranks) > 1 else "rank"
    return f"{noun} {', '.join(map(str, ranks[:6]))}{more}"
