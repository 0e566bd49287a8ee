"""Send the blocks of an all-to-all or a sendrecv round a slow link, through other ranks.

Routes are static, so a message cannot avoid a slow link by itself. A block whose route crosses such
a link is cut into parts. Each part either keeps the route, or goes first to another rank, which
passes it on. The ways are chosen for one part after another, each time so that the busiest links
get the least load.
"""

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.algorithms.shared.blocks import Blocks, Scratch
from allreduce_bench.collectives import Kind
from allreduce_bench.schedule.steps import Group, Ints, Pattern, Schedule
from allreduce_bench.topology.graph import Topology

MAX_RANKS = 64
_MOST_LINKS = 512
_PARTS = 8  # a block that would cross a slow link is cut into this many parts

Floats = NDArray[np.float64]


def can_bypass(topology: Topology) -> bool:
    """Return whether `topology` has a slow link that `bypassing` can plan for.

    On a crossbar, the slow link is a rank's only port, so no way leads round it.
    """
    is_small = len(topology.live_ranks) <= MAX_RANKS and len(topology.links) <= _MOST_LINKS
    return bool(topology.slow_rows) and is_small and not topology.crossbar


def bypassing(kind: Kind, topology: Topology, group: Group) -> Pattern:
    """Return the pattern that sends the blocks of `kind` among `group`, round the slow links."""
    blocks, seconds = Blocks.of(group, kind), _seconds_on_links(topology, group)
    is_slow = np.isin(np.arange(seconds.shape[-1]) // 2, topology.slow_rows)
    is_slowed = seconds[:, :, is_slow].sum(axis=2)[blocks.src, blocks.dst] > 0
    straight, parts = blocks.only(~is_slowed), _cut(blocks.only(is_slowed))
    load = np.zeros(seconds.shape[-1])
    for src, dst, length in zip(straight.src, straight.dst, straight.length):
        load += length * seconds[src, dst]
    stop = _stops(parts, seconds, load)

    def run(members: Group) -> Schedule:
        goes_on = stop != parts.dst
        room = Scratch(len(members)).take(stop, parts.length * goes_on)
        place = np.where(goes_on, room, parts.written)
        # The blocks that cross no slow link get their own lane, so that no rank waits for them
        # before it relays.
        others = [move._replace(lane=1) for move in straight.moves(members)]
        yield parts._replace(dst=stop, written=place).moves(members) + others
        yield parts._replace(src=stop, read=place).only(goes_on).moves(members)

    return run


def _seconds_on_links(topology: Topology, group: Group) -> Floats:
    """Return an array of the links' times per byte for the route between each two members.

    Entry [i, j, k] is the seconds that one byte from member i to member j takes on directed link k.
    It is 0 if the route does not use that link.
    """
    src, dst = np.repeat(group.node, len(group)), np.tile(group.node, len(group))
    seconds = np.zeros((len(src), 2 * len(topology.links)))
    for index, link in topology.hops(src, dst):
        seconds[index, link] = 1 / topology.bandwidth[link // 2]
    return seconds.reshape(len(group), len(group), -1)


def _cut(blocks: Blocks) -> Blocks:
    """Cut each of `blocks` into up to _PARTS parts. The parts of one block are listed together."""
    parts = [blocks.part(index, _PARTS) for index in range(_PARTS)]
    every = Blocks._make(map(np.concatenate, zip(*parts)))
    return every.only(np.lexsort((every.read, every.dst, every.src)))


def _stops(parts: Blocks, seconds: Floats, load: Floats) -> Ints:
    """Return the member to which each of `parts` is sent first: its receiver, or one that relays.

    `seconds` is the result of `_seconds_on_links`. `load` is the seconds for which other blocks
    already use each link. At the end, the chosen members are sorted within each block, so that
    parts which go to the same member are neighbours and travel as one message.
    """
    stop = parts.dst.copy()
    for number, (src, dst, length) in enumerate(zip(parts.src, parts.dst, parts.length)):
        loads = load + length * (seconds[src] + seconds[:, dst])
        # The cost is the sum of the loads' eighth powers, in which the busiest links dominate.
        # Products and a running sum round alike on every processor, so all ranks make the same
        # choice.
        costs = np.cumsum(np.square(np.square(np.square(loads))), axis=1)[:, -1]
        if costs.min() < costs[dst]:
            stop[number] = costs.argmin()
        load = loads[stop[number]]
    return stop[np.lexsort((stop, parts.dst, parts.src))]
