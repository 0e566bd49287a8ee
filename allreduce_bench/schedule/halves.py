"""Derive other collectives from an allreduce.

A reduce-scatter and an all-gather come from an allreduce that consists of those two halves. A
broadcast and a reduce come from any allreduce on one vector (see pruning.py), and a barrier is an
allreduce of one element.

A reduce-scatter pattern may leave a rank with pieces from all over the buffer, whereas the
collective gives each rank one contiguous block. If all ranks own equally much, a Layout maps the
pieces to the blocks and no data moves. Otherwise one more step sends each piece to the rank whose
block it is in.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np

from allreduce_bench.collectives import BARRIER, Kind
from allreduce_bench.collectives.kind import Rooted
from allreduce_bench.errors import Unsupported
from allreduce_bench.schedule.origins import origin_of, stamped
from allreduce_bench.schedule.plan import Layout, Plan
from allreduce_bench.schedule.pruning import pruned
from allreduce_bench.schedule.replay import ScheduleError
from allreduce_bench.schedule.steps import Group, Ints, Move, Pattern, Schedule, Step, copy

# The collectives that `as_collective` makes from an allreduce.
HALVES = ("reduce_scatter", "allgather")
ROOTED = ("broadcast", "reduce")
DERIVED = ("allreduce", *HALVES, *ROOTED, "barrier")


@dataclass(frozen=True)
class Halves:
    """This allreduce pattern also offers its reduce-scatter and its all-gather separately.

    Calling it gives the steps of the whole allreduce.
    """

    whole: Pattern
    scatter: Pattern
    gather: Pattern
    owners: Pattern  # lists what each member owns after `scatter`, as copies to itself

    def __call__(self, group: Group) -> Schedule:
        return self.whole(group)

    @property
    def parts(self) -> tuple[Pattern, ...]:
        return self.whole, self.scatter, self.gather, self.owners


def halves(
    scatter: Pattern, gather: Pattern | None = None, owned: Callable[[Group], Group] = Group.shard
) -> Halves:
    """Build an allreduce from the reduce-scatter `scatter` and the all-gather `gather`.

    `owned` gives the span that each member has fully reduced after `scatter`. The default
    all-gather is `scatter` run backwards, with `copy` in place of `add`.
    """
    second = gather or (lambda group: _backwards(scatter(group)))
    return Halves(
        lambda group: chain(scatter(group), second(group)),
        scatter,
        second,
        lambda group: [[copy(owned(group), to=owned(group))]],
    )


def wrapped(pattern: Pattern, wrap: Callable[[Pattern], Pattern]) -> Pattern:
    """Return `wrap(pattern)`. If `pattern` is a `Halves`, wrap each of its parts instead.

    `wrap` must therefore work on a reduce-scatter or an all-gather alone.
    """
    return Halves(*map(wrap, pattern.parts)) if isinstance(pattern, Halves) else wrap(pattern)


@dataclass(frozen=True)
class Applied:
    """This class binds a pattern to a group. Calling it returns the schedule.

    A closure would hide the pattern. Here `as_collective` can read the pattern, and take its
    reduce-scatter or its all-gather.
    """

    pattern: Pattern
    group: Group

    def __call__(self) -> Schedule:
        return self.pattern(self.group)


def as_collective(plan: Plan, kind: Kind, ranks: Ints, count: int) -> Plan:
    """Return the plan for `kind`, one of the DERIVED collectives, made from an allreduce `plan`.

    A plan that already does `kind` is returned unchanged. Block i of the vector belongs to
    `ranks[i]`. Raise Unsupported if `kind` is a reduce-scatter or an all-gather, and the plan's
    pattern was not built by `halves()`.
    """
    if plan.collective == kind:
        return plan
    if kind == BARRIER:  # an allreduce of the barrier's token
        return replace(plan, collective=kind)
    if isinstance(kind, Rooted):
        return by_pruning(plan, kind, ranks, count)
    found = []
    for start in plan.schedules:
        if not (isinstance(start, Applied) and isinstance(start.pattern, Halves)):
            raise Unsupported(
                f"{plan.name} has only an allreduce, and no {kind.title}: that takes a pattern "
                "from halves(); ring, halving, circulant, twoshot, hring, rail, tree, forest, "
                "stable and auto have one, as have swing and trivance in form=bandwidth"
            )
        found.append(_half(start.pattern, start.group, kind, ranks, count))
    schedules, layouts = zip(*found)
    return replace(plan, schedules=schedules, layouts=layouts, collective=kind)


def by_pruning(plan: Plan, kind: Kind, ranks: Ints, count: int) -> Plan:
    """Return a plan for `kind`, made by dropping the transfers of an allreduce that it can spare.

    `plan` is the allreduce. pruning.py says for which collectives this works.
    """

    def start(allreduce: Callable[[], Schedule]) -> Schedule:
        return pruned(allreduce(), kind, ranks, count)

    schedules = tuple(partial(start, allreduce) for allreduce in plan.schedules)
    # Only one rank gets each sum, so no two ranks can disagree.
    return replace(plan, schedules=schedules, collective=kind, same_bits=True)


def _half(
    pattern: Halves, group: Group, kind: Kind, ranks: Ints, count: int
) -> tuple[Callable[[], Schedule], Layout]:
    """Return a function that starts the reduce-scatter or the all-gather of `pattern`.

    The second result maps the schedule's pieces to their positions in the user's buffer.
    """
    node, lo, hi, lane = _owned(pattern.owners(group), count)
    block = count // len(ranks)
    # Lay the pieces end to end, owner by owner. `at` is where each one then starts.
    by_owner = np.argsort(node, kind="stable")
    ends = np.cumsum((hi - lo)[by_owner])
    at = np.empty_like(lo)
    at[by_owner] = ends - (hi - lo)[by_owner]
    handover: list[Step] = []
    if count and not ((ranks[at // block] == node) & (at % block + hi - lo <= block)).all():
        # Some piece would not lie within its owner's block. So keep the buffer's own order, and
        # send each piece to the rank whose block it is in.
        edges = np.union1d(lo, np.arange(0, count + 1, block))
        piece = np.searchsorted(lo, edges[:-1], "right") - 1
        src, dst, lane = node[piece], ranks[edges[:-1] // block], lane[piece]
        columns = np.stack((src, dst, edges[:-1], edges[1:], src, dst))
        moves = []
        for each in np.unique(lane):
            moving = columns[:, (lane == each) & (src != dst)]
            moves.append(Move("copy", *moving, int(each)))  # type: ignore[call-arg]
        handover = [moves]
        lo = at = np.arange(0, count, block)

    def start() -> Schedule:
        if kind.reduces:
            return chain(pattern.scatter(group), handover)
        return chain(_backwards(handover), pattern.gather(group))

    return start, Layout(np.append(lo, count), at)


def _owned(owners: Schedule, count: int) -> Ints:
    """Return a table of which node holds each piece of the buffer after the reduce-scatter.

    The table's rows are node, lo, hi and lane. It has a column for each piece, in buffer order.
    Raise ScheduleError unless every element has exactly one owner.
    """
    moves = [move for step in owners for move in step]
    columns = [np.stack((m.src, m.lo, m.hi, np.full_like(m.src, m.lane))) for m in moves]
    table = np.hstack([np.empty((4, 0), np.int64), *columns])
    table = table[:, table[2] > table[1]]
    table = table[:, np.argsort(table[1], kind="stable")]
    starts, due = np.append(table[1], count), np.append(0, table[2])
    if (flawed := starts != due).any():
        start, end = starts[flawed][0], due[flawed][0]
        raise ScheduleError(
            f"its reduce-scatter leaves element {min(start, end)} with "
            f"{'no owner' if start > end else 'two owners'}"
        )
    return table


def _backwards(schedule: Schedule) -> Iterator[Step]:
    """Yield the steps in reverse order, with each transfer turned into a copy the other way."""
    for step in reversed([[each] if isinstance(each, Move) else each for each in schedule]):
        yield [_reversed(move) for move in step]


def _reversed(move: Move) -> Move:
    op, src, dst, lo, hi, src_position, dst_position, lane, *_ = move
    if move.names_buffers:
        raise Unsupported("moves that name their buffers cannot run backwards; give `gather` too")
    return Move(stamped("copy", origin_of(op)), dst, src, lo, hi, dst_position, src_position, lane)
