"""The part of a schedule that is shown: its transfers, and what each node holds after each step.

The buffer is cut wherever a transfer starts or ends. The parts are called pieces, and count from 0.
If the moves name their buffers, the pieces run through the input, the output and scratch in turn.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from allreduce_bench.schedule.addresses import names_buffers
from allreduce_bench.schedule.cells import key
from allreduce_bench.schedule.contents import UNREPLAYABLE, Contents
from allreduce_bench.schedule.flaws import Cause, Flaw
from allreduce_bench.schedule.goal import Goal, Held, held, ranges
from allreduce_bench.schedule.history import moments
from allreduce_bench.schedule.origins import Origin, origin_of
from allreduce_bench.schedule.steps import Ints, Move, Schedule
from allreduce_bench.schedule.traffic import batches
from allreduce_bench.schedule.values import Expressions
from allreduce_bench.studies.check.buffers import Strip
from allreduce_bench.studies.check.choice import Selection
from allreduce_bench.studies.check.proofs import Checked
from allreduce_bench.topology.graph import Topology

_SAMPLE = 8  # how many nodes and steps are shown of a schedule with too many nodes
_MOST_CELLS = 1 << 17  # pieces that are replayed, over all nodes


class Room(NamedTuple):
    """The most nodes, steps and pieces that one view may show."""

    nodes: int
    steps: int
    pieces: int
    rows: int  # the limit on nodes times steps


class Send(NamedTuple):
    """One transfer, with its extent given in pieces."""

    lane: int
    op: str
    src: int
    dst: int
    pieces: range
    origin: Origin | None
    landing: range  # the receiver's pieces; the same as `pieces` unless the move names its buffers


State = dict[int, list[Held]]  # by node, what it holds of each piece that is shown


class StepView(NamedTuple):
    """One step of a view: its transfers, and what the nodes hold before and after."""

    step: int
    sends: list[Send]  # to or from the nodes that are shown
    before: State
    after: State | None  # None if the step has a conflict, and so no single outcome


@dataclass(frozen=True)
class View:
    """The part of one schedule that is printed or drawn."""

    checked: Checked
    topology: Topology
    copy: str  # names the copy, if the plan has several
    nodes: list[int]
    pieces: list[int]
    lanes: list[int]  # all lanes of the schedule, shown or not
    cuts: Ints
    owners: list[int]  # the rank that owns each of `pieces`, if the collective has blocks
    frames: list[StepView]
    flaw: Flaw | None
    left_out: list[str]  # notes on what had no room, and on how to see it
    strip: Strip | None = None  # where the buffers lie among the pieces, if the moves name them

    @property
    def count(self) -> int:
        """Return the number of elements in the call's vector."""
        return _count(self.checked)

    @property
    def mark(self) -> tuple[int, int, int] | None:
        """Return the (step, node, piece) of the first error, or None if no transfer is to blame."""
        if not (self.flaw and (hop := self.flaw.blamed)):
            return None
        return hop.step, hop.dst, _piece_of(self.flaw, self.cuts, self.strip)


def label(topology: Topology, node: int) -> str:
    """Return a rank's bare number, or the name of any other node."""
    return str(node) if node < topology.ranks else topology.node_name(node)


def views(checked: Checked, choice: Selection, roomy: Room, usual: Room) -> Iterator[View]:
    """Yield a view of each schedule of the checked plan.

    The `usual` limits on nodes, steps and pieces apply. Where the user selected some with an
    `--only-…` flag, the larger `roomy` limit applies instead.
    """
    chosen = (choice.rank, choice.step, choice.piece, choice)
    room = Room(*(large if given else small for given, large, small in zip(chosen, roomy, usual)))
    for number in range(len(checked.plan.schedules) if checked.plan else 0):
        yield _view(checked, number, choice, room)


def _view(checked: Checked, number: int, choice: Selection, room: Room) -> View:
    """Return the view of schedule `number`, with as many nodes, steps and pieces as `room` allows.

    The steps are executed symbolically, to find what each node holds before and after each step.
    """
    plan, request, algo = checked.plan, checked.request, checked.row.algo
    assert plan and request
    topology, start, layout = request.topology, plan.schedules[number], plan.layout(number)
    flaw = checked.flaw if checked.flaw and checked.flaw.alternative == number else None
    hop = flaw and flaw.blamed
    goal = Goal.of(plan, number, topology.live_ranks, _count(checked), one_order=False)
    edges, strip = layout.edges if layout else np.array([0, goal.count]), None
    if plan.defect or names_buffers(start()):
        if checked.row.status == "wrong" and not flaw:  # its moves may lie outside the buffers
            return View(checked, topology, "", [], [], [], edges, [], [], None, [])
        strip = Strip.of(goal)
        start = partial(strip.laid_out, start)
        edges = np.union1d(strip.edges, _landings(start()))
    cuts, every_step, lanes, active = _outline(start(), edges, topology)
    left_out = []

    def trimmed(numbers: Ints, most: int, noun: str) -> Ints:
        if len(numbers) > most:
            left_out.append(
                f"Of {len(numbers):,} {noun}s, only {ranges(np.sort(numbers[:most]).tolist(), 4)} "
                f"fit; choose others with --only-{noun}."
            )
        return np.sort(numbers[:most])

    nodes = choice.rank.of(active, algo)
    sampled = len(nodes) > room.nodes and not choice.rank
    suspects = [hop.src, hop.dst] if hop else []
    if flaw:
        suspects += [rank for rank, _ in flaw.ends]
    nodes = trimmed(_first(nodes, suspects), _SAMPLE if sampled else room.nodes, "rank")
    wanted = choice.piece.of(np.arange(len(cuts) - 1), algo)
    choice.step.of(every_step, algo)
    choice.lane.of(lanes, algo)

    def sent(steps: Ints) -> Iterator[tuple[int, int, str, Ints]]:
        """Yield (step, lane, op, transfers) for each move of `steps` that the view shows.

        `transfers` has a row for each transfer that is shown. The row holds the sender, the
        receiver, the sender's range of pieces, and the receiver's range of pieces. A range is two
        numbers: the first piece, and the last piece + 1.
        """
        shown, numbers = np.isin(np.arange(topology.nodes), nodes), set(steps.tolist())
        for step, moves in enumerate(islice(start(), max(numbers, default=-1) + 1)):
            if step not in numbers:
                continue
            for move in moves:
                if choice.lane.has(np.array([move.lane]))[0]:
                    at = np.flatnonzero(shown[move.src] | shown[move.dst])
                    ends = cuts.searchsorted(_ends(move)[:, at])
                    real = (wanted.searchsorted(ends[::2]) < wanted.searchsorted(ends[1::2])).any(0)
                    real &= move.lo[at] < move.hi[at]
                    if real.any():
                        rows = np.stack((move.src[at], move.dst[at], *ends), 1)[real]
                        yield step, int(move.lane), move.op, rows

    steps = np.unique([step for step, *_ in sent(every_step[choice.step.has(every_step)])])
    most = min(room.steps, room.rows // max(len(nodes), 1))
    most = _SAMPLE if sampled and not choice else most
    if hop and not choice.step:  # prefer the steps that lead up to the flaw
        end = max(most, int(steps.searchsorted(hop.step)) + 1 + most // 4)
        steps = _first(steps, steps[:end][-most:].tolist())
    steps = trimmed(steps, most, "step").astype(np.int64)

    sends: dict[int, list[Send]] = {step: [] for step in steps.tolist()}
    for step, lane, op, rows in sent(steps):
        sends[step] += (
            Send(lane, str(op), src, dst, range(lo, hi), origin_of(op), range(*landing))
            for src, dst, lo, hi, *landing in rows.tolist()
        )
    holders = topology.ranks + len(topology.helpers)
    most = min(room.pieces, max(1, _MOST_CELLS // holders))
    if choice.lane or len(wanted) > most:
        moved = _moved([send for step in sends.values() for send in step], len(cuts))
        moved = moved[np.isin(moved, wanted)]
        if len(moved) < len(wanted) and not choice.lane:
            left_out.append("Pieces that do not move here are left out.")
        wanted = moved
    flawed = [_piece_of(flaw, cuts, strip)] if flaw else []
    pieces = trimmed(_first(wanted, flawed), most, "piece")

    replayed = islice(plan.schedules[number](), max(sends, default=-1) + 1)
    replay = _Replay(goal, topology, request.demands(plan).once, nodes.tolist(), sends)
    if strip:
        frames = list(replay.in_buffers(replayed, strip.addresses(cuts[pieces]), flaw))
    else:
        frames = list(replay.on_one_vector(replayed, cuts[pieces]))
    if len(frames) < len(sends):
        left_out.append(
            f"The steps after {'the flaw' if strip else 'a conflict'} cannot be replayed."
        )
    owners = goal.live[goal.blocks_at(cuts[pieces])].tolist() if layout and len(pieces) else []
    copy = f"copy {number} of {len(plan.schedules)}" if len(plan.schedules) > 1 else ""
    shown = nodes.tolist(), pieces.tolist(), lanes.tolist()
    return View(checked, topology, copy, *shown, cuts, owners, frames, flaw, left_out, strip)


@dataclass(frozen=True)
class _Replay:
    """This class runs a schedule symbolically, to find what each of `nodes` holds.

    Its methods yield the state before and after each step that has an entry in `sends`. `once` says
    that an input may count only once in a result, which is so except for min and max.
    """

    goal: Goal
    topology: Topology
    once: bool
    nodes: list[int]
    sends: dict[int, list[Send]]

    def on_one_vector(self, schedule: Schedule, elements: Ints) -> Iterator[StepView]:
        goal, topology = self.goal, self.topology
        values = Expressions(topology.ranks + len(topology.helpers), goal.live, self.once)
        wanted = cache(lambda index: [goal.wanted(e, values, index) for e in elements.tolist()])
        # If all ranks must get the same result, the first rank's goal serves for every node.
        live = [] if goal.kind.is_replicated else goal.live.tolist()
        sources = {node: wanted(live.index(node) if node in live else 0) for node in self.nodes}
        content = cache(lambda tree, bits: held(values, tree, bits))

        def state(trees: Ints) -> State:
            return {n: list(map(content, trees[n].tolist(), sources[n])) for n in self.nodes}

        for step, _, before, after in moments(schedule, elements, topology.ranks, values):
            if step in self.sends:
                then = None if after is None else state(after)
                yield StepView(step, self.sends[step], state(before), then)

    def in_buffers(
        self, schedule: Schedule, addresses: Ints, flaw: Flaw | None
    ) -> Iterator[StepView]:
        """Yield the steps of a schedule whose moves name their buffers.

        If a wrong transfer stopped the proof, the step of that `flaw` is the last one.
        """
        steps = [list(step) for step in schedule]
        contents = Contents(steps, self.goal, self.topology, self.once)
        last = None  # the proof has followed all steps, unless it stopped at a wrong transfer
        if flaw and flaw.blamed and flaw.cause not in (Cause.RESULT, Cause.ORDER):
            last = flaw.blamed.step

        def state() -> State:
            keys = {node: key(node, addresses) for node in self.nodes}
            return {
                node: list(map(contents.held, own.tolist(), *contents.at(own).T.tolist()))
                for node, own in keys.items()
            }

        for step in range(len(steps) if last is None else min(len(steps), last + 1)):
            before = state() if step in self.sends else None
            is_known = not (flaw and step == last and flaw.cause in UNREPLAYABLE)
            if is_known:
                contents.advance(step)
            if before is not None:
                yield StepView(step, self.sends[step], before, state() if is_known else None)


def _count(checked: Checked) -> int:
    assert checked.request
    request = checked.request
    return request.collective.length(request.count, len(request.topology.live_ranks))


def _ends(move: Move) -> Ints:
    """Return four rows, with a column for each transfer of `move`.

    The rows are the span's start and end at the sender, and its start and end at the receiver.
    """
    landing = move.lo if move.dst_lo is None else move.dst_lo
    return np.stack((move.lo, move.hi, landing, landing + move.hi - move.lo))


def _landings(schedule: Schedule) -> Ints:
    """Return the offsets at which a span that is not empty starts or ends on its receiver."""
    ends = (_ends(move)[2:, move.hi > move.lo].ravel() for step in schedule for move in step)
    return np.unique(np.concatenate(list(ends)))


def _outline(schedule: Schedule, edges: Ints, topology: Topology) -> tuple[Ints, Ints, Ints, Ints]:
    """Return the boundaries of the pieces, and the steps, lanes and nodes that take part."""
    cuts, steps, lanes = np.unique(edges), edges[:0], edges[:0]
    active = np.isin(np.arange(topology.nodes), topology.live_ranks)
    for batch in batches(schedule):
        cuts = np.union1d(cuts, np.concatenate((batch.lo, batch.hi)))
        steps, lanes = np.union1d(steps, batch.step), np.union1d(lanes, batch.lane)
        active[batch.src] = active[batch.dst] = True
    return cuts, steps, lanes, np.flatnonzero(active)


def _first(numbers: Ints, favoured: list[int]) -> Ints:
    """Return `numbers` with the `favoured` ones moved to the front."""
    return numbers[np.argsort(~np.isin(numbers, favoured), kind="stable")]


def _moved(sends: list[Send], pieces: int) -> Ints:
    """Return the pieces that `sends` transfer. Pieces of the shortest transfers come first."""
    width = np.full(pieces, pieces)
    for span in sorted(
        {span for send in sends for span in (send.pieces, send.landing)}, key=len, reverse=True
    ):
        width[span.start : span.stop] = len(span)
    return np.argsort(width, kind="stable")[: np.count_nonzero(width < pieces)]


def _piece_of(flaw: Flaw, cuts: Ints, strip: Strip | None) -> int:
    offset = strip.offset_of(flaw.span[0]) if strip else flaw.span[0]
    return int(cuts.searchsorted(offset, "right")) - 1
