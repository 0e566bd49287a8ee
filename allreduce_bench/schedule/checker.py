"""Prove that a plan is its collective, or say where it is not."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.collectives import Kind
from allreduce_bench.schedule.lowering import lower, split
from allreduce_bench.schedule.plan import Layout, Plan
from allreduce_bench.schedule.replay import ScheduleError, TooLarge, replay
from allreduce_bench.schedule.steps import Ints, Schedule
from allreduce_bench.schedule.traffic import batches, traffic
from allreduce_bench.schedule.values import Expressions, Fingerprints, Values
from allreduce_bench.schedule.waits import check_waits
from allreduce_bench.topology.graph import Topology

__all__ = ["Proof", "ScheduleError", "check"]

# A cell is a piece of the buffer on one node; see replay.py.
MOST_EXACT_CELLS = 1 << 19
MOST_EXACT_TRANSFERS = 1 << 17
MAX_CELLS = 1 << 28
MAX_TRANSFERS = 1 << 26
MAX_TRANSFERS_PER_STEP = 1 << 22
_CELLS_AT_ONCE = 1 << 24
_FORECAST_FROM = 1 << 21  # transfers

Start = Callable[[], Schedule]


class Race(ScheduleError):
    """The result may depend on timing."""


@dataclass(frozen=True)
class Proof:
    """What a live rank is owed holds each input once, added in one order, over live routes.

    An exact proof also shows that the lowered programs cannot deadlock. Any other rests on random
    fingerprints, and does not lower the schedule.
    """

    exact: bool


@dataclass(frozen=True)
class Demands:
    """What a proof asks beyond every input reaching every rank."""

    once: bool = True  # no input counts twice
    one_order: bool = True  # all ranks add in the same order
    lanes_apart: bool = True
    no_wait_cycle: bool = True  # when nothing is tagged or buffered
    copies_apart: bool = True


EVERYTHING = Demands()


@dataclass(frozen=True, eq=False)
class _Goal:
    """What the live ranks must end with."""

    kind: Kind
    live: Ints
    layout: Layout | None
    one_order: bool

    def owners(self, starts: Ints) -> Ints:
        """Of the pieces that start there, as places among the live ranks."""
        assert self.layout
        edges, at = self.layout.edges, self.layout.at
        return at[np.searchsorted(edges, starts, "right") - 1] // (edges[-1] // len(self.live))

    def missed(self, sums: NDArray, starts: Ints, values: Values) -> NDArray[np.bool_]:
        """Whether each live rank lacks something that it is owed, piece by piece."""
        if not self.kind.reduces:
            return sums != values.inputs[self.live[self.owners(starts)]]
        if not self.kind.gathers:
            owed = self.owners(starts), np.arange(len(starts))
            missed = np.zeros(sums.shape, bool)
            missed[owed] = ~values.are_complete(sums[owed])
            return missed
        if self.one_order:
            return ~values.are_complete(sums[0]) | (sums != sums[0])
        return ~values.are_complete(sums)


def check(
    plan: Plan, topology: Topology, count: int, seed: int = 0, demands: Demands = EVERYTHING
) -> Proof:
    """Prove each of the plan's schedules on `count` elements. Raises ScheduleError if one is
    wrong, and Unsupported if one is too large to prove."""
    exact, demands = [], replace(demands, one_order=demands.one_order and plan.same_bits)
    for number, start in enumerate(plan.schedules):
        goal = _Goal(plan.collective, topology.live_ranks, plan.layout(number), demands.one_order)
        exact.append(_check_schedule(start, goal, topology, count, seed, demands))
    if len(plan.schedules) > 1 and demands.copies_apart:
        _check_apart(plan, topology)
    return Proof(all(exact))


def _check_schedule(
    start: Start, goal: _Goal, topology: Topology, count: int, seed: int, demands: Demands
) -> bool:
    nodes, live = topology.ranks + len(topology.helpers), topology.live_ranks
    cuts, transfers = _survey(start(), goal, topology, count, demands.lanes_apart)
    exact = nodes * len(cuts) <= MOST_EXACT_CELLS and transfers <= MOST_EXACT_TRANSFERS
    values: Values = (
        Expressions(nodes, live, demands.once) if exact else Fingerprints(nodes, live, seed)
    )
    stride = _CELLS_AT_ONCE // nodes
    for first in range(0, len(cuts) - 1, stride):
        window = cuts[first : first + stride + 1]
        sums = replay(start(), window, topology.ranks, values)[live]
        if len(bad := np.flatnonzero(goal.missed(sums, window[:-1], values).any(0))):
            piece = window[bad[0] : bad[0] + 2]
            raise ScheduleError(_explain(start, piece, goal, topology, demands))
    if exact and demands.no_wait_cycle:
        tables = enumerate(split(start(), nodes))
        check_waits({node: lower(table, node, node >= topology.ranks) for node, table in tables})
    return exact


def _survey(
    schedule: Schedule, goal: _Goal, topology: Topology, count: int, lanes_apart: bool
) -> tuple[Ints, int]:
    """Check bounds, routes and lanes. Gives the cuts in the buffer, and how many transfers."""
    nodes = topology.ranks + len(topology.helpers)
    cuts, transfers, moved = goal.layout.edges if goal.layout else np.unique([0, count]), 0, 0.0
    outside = np.setdiff1d(np.arange(topology.ranks), topology.healthy.live_ranks)
    owned = np.empty((3, 0), dtype=np.int64)
    for step, lane, src, dst, lo, hi in batches(_bounded(schedule)):
        strays = (np.minimum(src, dst) < 0) | (np.maximum(src, dst) >= nodes)
        bad, cause = strays | (lo < 0) | (hi > count), "is outside the nodes or the buffer"
        if len(outside) and not bad.any():
            bad, cause = np.isin(src, outside) | np.isin(dst, outside), "leaves its group"
        if not bad.any():
            bad, cause = ~topology.reachable(src, dst), "has no live route"
        if bad.any():
            at = bad.argmax()
            raise ScheduleError(
                f"in step {step[at]}, the transfer of elements [{lo[at]}, {hi[at]}) "
                f"from node {src[at]} to node {dst[at]} {cause}"
            )
        if lanes_apart:
            owned = _lane_spans(np.hstack((owned, (lo, hi, lane))))
        cuts = np.sort(np.concatenate((cuts, lo, hi)))
        cuts, transfers = cuts[np.diff(cuts, prepend=-1) > 0], transfers + len(src)
        # Each element moves p−1 times in each half, so the share moved so far foretells the rest.
        moved += float((hi - lo).sum())
        rest = goal.kind.halves * (len(goal.live) - 1) * count / max(moved, 1)
        forecast = transfers * max(1, rest * (transfers > _FORECAST_FROM))
        if nodes * (len(cuts) - 1) > MAX_CELLS or forecast > MAX_TRANSFERS:
            raise TooLarge(
                f"a proof is limited to {MAX_TRANSFERS:,} transfers, and to {MAX_CELLS:,} pieces "
                "of buffer over all ranks; use fewer ranks (4,096 fit) or fewer elements"
            )
    return cuts, transfers


def _bounded(schedule: Schedule) -> Schedule:
    for step in schedule:
        if sum(len(move.src) for move in step) > MAX_TRANSFERS_PER_STEP:
            raise TooLarge(
                f"a proof is limited to {MAX_TRANSFERS_PER_STEP:,} transfers in one step; "
                "use fewer ranks (2,048 fit an all-to-all)"
            )
        yield step


def _lane_spans(spans: Ints) -> Ints:
    """Merge the columns (lo, hi, lane) that overlap, which must be of one lane."""
    lo, hi, lane = spans[:, np.argsort(spans[0], kind="stable")]
    reach = np.maximum.accumulate(hi)
    joins = np.concatenate(([False], lo[1:] < reach[:-1]))[: len(lo)]
    if len(clashes := np.flatnonzero(joins & (lane != np.roll(lane, 1)))):
        at = clashes[0]
        raise Race(
            f"lanes {lane[at - 1]} and {lane[at]} overlap in elements "
            f"[{lo[at]}, {min(hi[at], reach[at - 1])}), but lanes do not wait for each other"
        )
    return np.stack((lo[~joins], reach[np.roll(~joins, -1)], lane[~joins]))


def _explain(start: Start, piece: Ints, goal: _Goal, topology: Topology, demands: Demands) -> str:
    """Replay one bad piece exactly, and say what is wrong with it."""
    live, span = topology.live_ranks, f"elements [{piece[0]}, {piece[1]})"
    values = Expressions(topology.ranks + len(topology.helpers), live, demands.once)
    sums = replay(start(), piece, topology.ranks, values)[live, 0]
    complete = ~replace(goal, one_order=False).missed(sums[:, None], piece[:1], values)[:, 0]
    if not goal.kind.reduces:
        owner = live[goal.owners(piece[:1])[0]]
        return f"rank {live[complete.argmin()]} does not end {span} with what rank {owner} brought"
    if complete.all() and not (demands.one_order and goal.kind.gathers):
        raise TooLarge("it counts inputs twice, and is too large to prove that none is missing")
    if complete.all():
        other = live[np.argmax(sums != sums[0])]
        return (
            f"ranks {live[0]} and {other} add {span} in different orders, "
            "so their floating-point results would differ; if that is meant, give same_bits=False "
            "to planned() or @algorithm"
        )
    foreign, missing, doubled = values.flaws(sums[complete.argmin()])
    causes = [f"what {topology.node_name(n)} sent before it had received" for n in foreign[:1]]
    causes += [f"the contribution of {_ranks(missing)} missing"] if missing else []
    causes += [f"the contribution of {_ranks(doubled)} doubled"] if doubled and not foreign else []
    return f"rank {live[complete.argmin()]} ends {span} with {' and '.join(causes)}"


def _ranks(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 6} more" if len(ranks) > 6 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:6]))}{more}"


def _check_apart(plan: Plan, topology: Topology) -> None:
    loads = (traffic(Plan(plan.name, (start,)), topology, 1).link_bytes for start in plan.schedules)
    used = [load.reshape(-1, 2).any(axis=1) for load in loads]
    for one, other in combinations(range(len(used)), 2):
        if len(shared := topology.links[used[one] & used[other]]):
            raise ScheduleError(
                f"copies {one} and {other} share link {shared[0][0]}-{shared[0][1]}, "
                "so one cut would stop both"
            )
