"""Schedules that send each block of each output straight from the rank that has it.

They serve any collective that does not reduce. Every element keeps its offset within its block. So
a plan for long blocks can also run shorter ones, as size classes require.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.algorithms.shared.blocks import Blocks, Scratch
from allreduce_bench.algorithms.shared.survivors import ranks_forward
from allreduce_bench.collectives import Kind
from allreduce_bench.errors import Unsupported
from allreduce_bench.schedule.steps import Group, Ints, Move, Pattern, Schedule, Step, copy
from allreduce_bench.topology.graph import Topology

DIRECT = ("alltoall", "sendrecv")  # in these, each block has one sender and one receiver
MAX_ALL_TO_ALL = 4096  # ranks; a step among p ranks holds p² transfers


def require_all_to_all(ranks: int, other_way: str = ", or rmult with its default factors") -> None:
    """Raise Unsupported if an all-to-all step among this many ranks would be too large."""
    if ranks > MAX_ALL_TO_ALL:
        raise Unsupported(
            f"all to all among {ranks} ranks is above the limit of {MAX_ALL_TO_ALL}; "
            f"use fewer{other_way}"
        )


def direct_copies(group: Group, kind: Kind) -> Move:
    """Return one move that sends every block of `kind` straight to the ranks that need it.

    `kind` must not reduce. Each rank sends to the next rank first, then to the one after it, and so
    on. So the ranks do not all start with the same receiver.
    """
    in_order, owed = group[np.argsort(group.node)], kind.deliveries(len(group), group.count)
    by_distance = np.argsort((owed.rank - owed.source) % len(group), kind="stable")
    dst, lo, hi, src, element = (column[by_distance] for column in owed)
    return copy(in_order[src].input(element, element + hi - lo), to=in_order[dst].output(lo, hi))


def direct(kind: Kind, topology: Topology, relays: bool = False, in_turn: bool = False) -> Pattern:
    """Return the pattern that sends every block of `kind` to its receiver, as one message.

    By default, all blocks travel in one step. With `in_turn`, there is a step for each distance
    between sender and receiver, so in each step a rank sends to one rank and receives from one.
    With `relays`, if the connection between two ranks of a crossbar is cut, their blocks pass
    through other ranks, in further steps.
    """
    require_all_to_all(kind.blocks(len(topology.live_ranks)), other_way=" ranks")

    def run(group: Group) -> Schedule:
        if not in_turn and (not relays or ranks_forward(topology)):
            yield [direct_copies(group, kind)]
            return
        blocks = Blocks.of(group, kind)
        is_cut = np.zeros(len(blocks.src), bool)
        if relays and not ranks_forward(topology):
            is_cut = ~topology.reachable(group.node[blocks.src], group.node[blocks.dst])
        distance = (blocks.dst - blocks.src) % len(group)
        order = np.flatnonzero(~is_cut)[np.argsort(distance[~is_cut], kind="stable")]
        # A rank copies its own block in the step in which it sends to the next rank.
        turns = np.flatnonzero(np.diff(distance[order].clip(1))) + 1
        for chosen in np.split(order, turns) if in_turn else [order]:
            yield blocks.only(chosen).moves(group)
        if is_cut.any():
            yield from _relayed(group, blocks.only(is_cut), topology)

    return run


def _relayed(group: Group, blocks: Blocks, topology: Topology) -> Iterator[Step]:
    """Yield the steps that bring each of `blocks` to its receiver through the fewest other ranks.

    Where several ranks could relay a block, the one that has relayed the least takes it.
    """
    is_joined = topology.reachable(group.node[:, None], group.node)
    hops_to = {dst: _hops_to(dst, is_joined) for dst in set(blocks.dst.tolist())}
    scratch, load = Scratch(len(group)), np.zeros(len(group), np.int64)
    while len(blocks.src):
        stop = np.empty_like(blocks.src)
        for number, (at, dst, length) in enumerate(zip(blocks.src, blocks.dst, blocks.length)):
            nearer = np.flatnonzero(is_joined[at] & (hops_to[dst] < hops_to[dst][at]))
            stop[number] = nearer[load[nearer].argmin()]
            load[stop[number]] += length
        goes_on = stop != blocks.dst
        place = np.where(goes_on, scratch.take(stop, blocks.length * goes_on), blocks.written)
        yield blocks._replace(dst=stop, written=place).moves(group)
        blocks = blocks._replace(src=stop, read=place).only(goes_on)


def _hops_to(dst: int, is_joined: NDArray[np.bool_]) -> Ints:
    """Return the fewest messages that can take data from each member to the member `dst`.

    is_joined[i, j] says whether member i can send straight to member j.
    """
    hops = np.full(len(is_joined), len(is_joined))
    reached, distance = np.array([dst]), 0
    while len(reached):
        hops[reached] = distance
        left = np.flatnonzero(hops == len(hops))
        reached, distance = left[is_joined[left][:, reached].any(axis=1)], distance + 1
    return hops
