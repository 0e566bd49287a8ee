"""Prove that a plan computes its collective, or say where it goes wrong."""

from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from allreduce_bench.schedule.addressed import MIXED_MOVES, AddressedProof
from allreduce_bench.schedule.addresses import names_buffers
from allreduce_bench.schedule.flaws import Suspect
from allreduce_bench.schedule.goal import Goal
from allreduce_bench.schedule.lowering import lower, split
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.replay import Conflict, ScheduleError, TooLarge, replay
from allreduce_bench.schedule.steps import Ints, Mark, Schedule
from allreduce_bench.schedule.traffic import batches, traffic
from allreduce_bench.schedule.values import Expressions, Fingerprints, Values
from allreduce_bench.schedule.waits import check_waits
from allreduce_bench.topology.graph import Topology

# A piece is a span of the buffer that no transfer divides. A cell is one piece on one node.
MOST_EXACT_CELLS = 1 << 19
MOST_EXACT_TRANSFERS = 1 << 17
MAX_CELLS = 1 << 28
MAX_TRANSFERS = 1 << 26
MAX_TRANSFERS_PER_STEP = 1 << 22
_CELLS_AT_ONCE = 1 << 24
_FORECAST_FROM = 1 << 21  # transfers


@dataclass(frozen=True)
class Proof:
    """This is the outcome of a check that passed: the plan is correct, and uses only live routes.

    If `exact` is true, every sum was followed symbolically, and each node's program was also
    checked for deadlock if that was demanded. If it is false, a schedule was too large for that.
    Its sums were compared by random 64-bit fingerprints, and it was not checked for deadlock.
    """

    exact: bool


@dataclass(frozen=True)
class Demands:
    """Demands say what a proof must show, besides that every output gets the right data."""

    once: bool = True  # no input counts twice
    one_order: bool = True  # all ranks add in the same order
    lanes_apart: bool = True  # no two lanes move the same element
    no_wait_cycle: bool = True  # no deadlock, even if messages have no tags and are not buffered
    copies_apart: bool = True  # a plan's redundant copies share no link


EVERYTHING = Demands()


def check(
    plan: Plan, topology: Topology, count: int, seed: int = 0, demands: Demands = EVERYTHING
) -> Proof:
    """Prove each of the plan's schedules on `count` elements.

    Raises ScheduleError if a schedule is wrong, and Unsupported if it is too large to prove.
    """
    if plan.defect:
        raise ScheduleError(plan.defect)
    demands = replace(demands, one_order=demands.one_order and plan.same_bits)
    exact = []
    for number, start in enumerate(plan.schedules):
        goal = Goal.of(plan, number, topology.live_ranks, count, demands.one_order)
        if names_buffers(start()):
            proof = AddressedProof(start, goal, topology, plan.cite)
            is_exact = proof.transfers <= MOST_EXACT_TRANSFERS
            proof.run(_values(topology, is_exact, seed, demands), demands.lanes_apart)
        else:
            suspect = Suspect(start, goal, topology, demands.once, number)
            is_exact = _check_on_one_vector(suspect, count, seed, demands)
        if is_exact and demands.no_wait_cycle:
            tables = enumerate(split(start(), topology.ranks + len(topology.helpers)))
            check_waits({node: lower(own, node, node >= topology.ranks) for node, own in tables})
        exact.append(is_exact)
    if len(plan.schedules) > 1 and demands.copies_apart:
        _check_apart(plan, topology)
    return Proof(all(exact))


def _values(topology: Topology, is_exact: bool, seed: int, demands: Demands) -> Values:
    nodes, live = topology.ranks + len(topology.helpers), topology.live_ranks
    return Expressions(nodes, live, demands.once) if is_exact else Fingerprints(nodes, live, seed)


def _check_on_one_vector(suspect: Suspect, count: int, seed: int, demands: Demands) -> bool:
    """Prove a schedule whose moves name no buffers. Return whether the proof is exact."""
    start, goal, topology = suspect.start, suspect.goal, suspect.topology
    nodes, live = topology.ranks + len(topology.helpers), topology.live_ranks
    if count and not goal.fits_one_vector:
        raise ScheduleError(
            f"the {goal.kind.title} moves blocks to other places in the vector, so each move must "
            "name its buffers, with .input(), .output() or .scratch()"
        )
    cuts, transfers = _survey(suspect, count, demands.lanes_apart)
    exact = nodes * len(cuts) <= MOST_EXACT_CELLS and transfers <= MOST_EXACT_TRANSFERS
    values = _values(topology, exact, seed, demands)
    stride = _CELLS_AT_ONCE // nodes
    for first in range(0, len(cuts) - 1, stride):
        window = cuts[first : first + stride + 1]
        try:
            sums = replay(start(), window, topology.ranks, values)[live]
        except Conflict as conflict:
            raise suspect.conflicting(conflict) from None
        if len(bad := np.flatnonzero(goal.missed(sums, window[:-1], values).any(0))):
            raise suspect.wrong(window[bad], window[bad + 1], transfers)
    return exact


def _survey(suspect: Suspect, count: int, lanes_apart: bool) -> tuple[Ints, int]:
    """Check a schedule's bounds, routes and lanes, and that it is small enough to prove.

    Return the sorted element offsets at which a transfer or a block starts or ends, and the number
    of transfers.
    """
    goal, topology = suspect.goal, suspect.topology
    nodes = topology.ranks + len(topology.helpers)
    cuts = goal.layout.edges
    transfers = 0
    moved = 0.0  # elements
    outside = np.setdiff1d(np.arange(topology.ranks), topology.healthy.live_ranks)
    owned = np.empty((3, 0), dtype=np.int64)
    for step, lane, src, dst, lo, hi, _ in batches(_marked_alike(_bounded(suspect.start()))):
        strays = (np.minimum(src, dst) < 0) | (np.maximum(src, dst) >= nodes)
        if (bad := strays | (lo < 0) | (hi > count)).any():
            at = bad.argmax()
            raise ScheduleError(
                f"in step {step[at]}, the transfer of elements [{lo[at]}, {hi[at]}) "
                f"from node {src[at]} to node {dst[at]} is outside the nodes or the buffer"
            )
        if len(outside):
            bad, cause = np.isin(src, outside) | np.isin(dst, outside), "leaves its group"
        if not bad.any():
            bad, cause = ~topology.reachable(src, dst), "has no live route"
        if bad.any():
            at = bad.argmax()
            span = int(lo[at]), int(hi[at])
            raise suspect.unroutable(int(step[at]), int(src[at]), int(dst[at]), span, cause)
        if lanes_apart:
            owned = _lane_spans(
                np.hstack((owned, (lo, hi, lane))), suspect, int(step.max(initial=0))
            )
        cuts = np.sort(np.concatenate((cuts, lo, hi)))
        cuts, transfers = cuts[np.diff(cuts, prepend=-1) > 0], transfers + len(src)
        # Estimate the total number of transfers early. `busbw_factor` is about how many vectors
        # each rank sends. The elements moved so far, divided by that volume, give the share of the
        # schedule that has been read.
        moved += float((hi - lo).sum())
        forecast: float = transfers
        if transfers > _FORECAST_FROM:
            to_move = goal.kind.busbw_factor(len(goal.live)) * len(goal.live) * count
            forecast *= max(1, to_move / max(moved, 1))
        if nodes * (len(cuts) - 1) > MAX_CELLS or forecast > MAX_TRANSFERS:
            raise TooLarge(
                f"a proof is limited to {MAX_TRANSFERS:,} transfers, and to {MAX_CELLS:,} pieces "
                "of buffer over all ranks; use fewer ranks (4,096 fit) or fewer elements"
            )
    return cuts, transfers


def _bounded(schedule: Schedule) -> Schedule:
    """Yield the schedule's steps unchanged. Raise TooLarge at a step with too many transfers."""
    for step in schedule:
        if sum(len(move.src) for move in step) > MAX_TRANSFERS_PER_STEP:
            raise TooLarge(
                f"a proof is limited to {MAX_TRANSFERS_PER_STEP:,} transfers in one step; "
                "use fewer ranks (2,048 fit an all-to-all)"
            )
        yield step


def _marked_alike(schedule: Schedule) -> Schedule:
    """Yield the schedule's steps unchanged, and check that their marks are used consistently.

    Marks are the flags that the `stable` algorithm puts on its additions. Raise ScheduleError if
    only some additions are marked, if a copy is marked, or if a marked addition lacks Mark.TREE.
    Also raise ScheduleError at a move that names its buffers, since this schedule's first move does
    not.
    """
    seen: set[bool] = set()
    for number, step in enumerate(schedule):
        for move in step:
            if move.names_buffers:
                raise ScheduleError(f"in step {number}, {MIXED_MOVES}")
            if move.op == "add" or move.marks:
                seen.add(bool(move.marks))
            if len(seen) > 1 or (move.marks and (move.op != "add" or Mark.TREE not in move.marks)):
                raise ScheduleError(
                    f"by step {number}, it has mixed the marked additions of `stable` with other "
                    "moves; use the whole of a stable schedule unchanged, or none of it"
                )
        yield step


def _lane_spans(spans: Ints, suspect: Suspect, step: int) -> Ints:
    """Return `spans` with overlapping spans merged. Raise Race if spans of two lanes overlap.

    `spans` has the three rows lo, hi and lane, and holds the schedule's transfers up to `step`.
    """
    lo, hi, lane = spans[:, np.argsort(spans[0], kind="stable")]
    reach = np.maximum.accumulate(hi)
    joins = np.concatenate(([False], lo[1:] < reach[:-1]))[: len(lo)]
    if len(clashes := np.flatnonzero(joins & (lane != np.roll(lane, 1)))):
        at = clashes[0]
        span = int(lo[at]), int(min(hi[at], reach[at - 1]))
        raise suspect.overlapping(lane[at - 1 : at + 1].tolist(), span, step)
    return np.stack((lo[~joins], reach[np.roll(~joins, -1)], lane[~joins]))


def _check_apart(plan: Plan, topology: Topology) -> None:
    """Raise ScheduleError if two of the plan's redundant copies use the same link."""
    loads = (traffic(Plan(plan.name, (start,)), topology, 1).link_bytes for start in plan.schedules)
    used = [load.reshape(-1, 2).any(axis=1) for load in loads]
    for one, other in combinations(range(len(used)), 2):
        if len(shared := topology.links[used[one] & used[other]]):
            raise ScheduleError(
                f"copies {one} and {other} share link {shared[0][0]}-{shared[0][1]}, "
                "so one cut would stop both"
            )
