"""Count the traffic of a plan, without holding all its steps in memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.errors import Unsupported
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Ints, Mark, Move, Schedule
from allreduce_bench.topology.graph import Link, Topology

_BATCH = 1 << 17  # transfers that are routed together


@dataclass(frozen=True, eq=False)
class Traffic:
    """Traffic is the load that a plan puts on the network.

    All of a plan's redundant schedules run, so their transfers and bytes add up. `steps` is the
    length of the longest schedule. Empty transfers do not count, nor do steps that send nothing.
    """

    steps: int
    transfers: int
    sent_bytes: int  # by the busiest rank
    link_bytes: Ints  # per directed link
    nodes: frozenset[int]  # the nodes that send or receive
    received_bytes: Ints  # for each node


class TransferArrays(NamedTuple):
    """This holds consecutive transfers of a schedule, with one array for each field."""

    step: Ints
    lane: Ints
    src: Ints
    dst: Ints
    lo: Ints
    hi: Ints
    is_partial: NDArray[np.bool_]


def traffic(plan: Plan, topology: Topology, itemsize: int) -> Traffic:
    """Count a plan's steps, transfers and bytes. Raises Unsupported if a route is missing."""
    steps = transfers = 0
    sent, received = np.zeros((2, topology.nodes), dtype=np.int64)
    link_bytes = np.zeros(2 * len(topology.links), dtype=np.int64)
    active = np.zeros(topology.nodes, dtype=bool)
    for schedule in plan.schedules:
        busy_steps: set[int] = set()
        for step, _, src, dst, lo, hi, is_partial in batches(schedule()):
            sending = step[src != dst]
            busy_steps.update(sending[np.diff(sending, prepend=-1) > 0].tolist())
            transfers += len(src)
            size = np.where(src == dst, 0, hi - lo)
            if plan.widens:
                size[is_partial] *= 2
            src, dst, size = _by_pair(src, dst, size, topology.nodes)
            size *= itemsize
            _require_routes(src, dst, topology)
            active[src] = active[dst] = True
            np.add.at(sent, src, size)
            np.add.at(received, dst, size)
            for index, link in topology.hops(src, dst):
                np.add.at(link_bytes, link, size[index])
        steps = max(steps, len(busy_steps))
    nodes = frozenset(np.flatnonzero(active).tolist())
    return Traffic(steps, transfers, int(sent[: topology.ranks].max()), link_bytes, nodes, received)


def link_seconds(link_bytes: Ints, topology: Topology) -> NDArray[np.float64]:
    """Return the seconds that each directed link needs to carry its bytes."""
    return link_bytes / np.repeat(topology.bandwidth, 2)


def uses(plan: Plan, topology: Topology, link: Link) -> bool:
    """Return whether any transfer of `plan` crosses `link`, in either direction.

    On a crossbar, `link` is a pair of ranks, and a transfer between these two ranks crosses it.
    """
    if topology.crossbar:
        sent = (batch for start in plan.schedules for batch in batches(start()))
        return any(
            (np.isin(b.src, link) & np.isin(b.dst, link) & (b.src != b.dst)).any() for b in sent
        )
    both_ways = traffic(plan, topology, 1).link_bytes.reshape(-1, 2)
    return bool(both_ways[topology.link_index(*link)].any())


def _require_routes(src: Ints, dst: Ints, topology: Topology) -> None:
    """Raise Unsupported, naming the first pair that has no live route."""
    if not (routed := topology.reachable(src, dst)).all():
        ends = (topology.node_name(int(nodes[np.argmin(routed)])) for nodes in (src, dst))
        raise Unsupported(
            "the schedule sends from {} to {}, which have no live route between them; "
            "hring and tree plan on any connected remainder".format(*ends)
        )


def batches(schedule: Schedule) -> Iterator[TransferArrays]:
    """Yield every transfer that is not empty, in step order, in batches of limited size."""
    held: list[tuple[int, Move]] = []
    count = 0
    for index, step in enumerate(schedule):
        for move in step:
            held.append((index, move))
            count += len(move.src)
            if count >= _BATCH:
                yield _joined(held)
                held, count = [], 0
    if count:
        yield _joined(held)


def _joined(held: list[tuple[int, Move]]) -> TransferArrays:
    """Join (step, move) pairs into one batch, and drop the empty transfers."""
    steps, moves = zip(*held)
    lengths = [len(move.src) for move in moves]
    columns: list[NDArray] = [
        np.repeat(steps, lengths),
        np.repeat([move.lane for move in moves], lengths),
        *(np.concatenate(column) for column in zip(*(move[1:5] for move in moves))),
        np.repeat([Mark.PARTIAL in move.marks for move in moves], lengths),
    ]
    batch = TransferArrays(*columns)
    real = batch.hi > batch.lo
    return batch if real.all() else TransferArrays._make(column[real] for column in columns)


def _by_pair(src: Ints, dst: Ints, size: Ints, nodes: int) -> tuple[Ints, Ints, Ints]:
    """Sum the sizes for each (src, dst) pair, so that each pair is routed only once.

    Routing is the slow part, and a ring repeats its pairs at every step.
    """
    pairs = src * nodes + dst
    order = np.argsort(pairs, kind="stable")
    starts = np.flatnonzero(np.diff(pairs[order], prepend=-1))
    return src[order[starts]], dst[order[starts]], np.add.reduceat(size[order], starts)
