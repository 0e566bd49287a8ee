"""Send the blocks of an all-to-all or a sendrecv round a slow link, through other ranks.

Routes are static, so a message cannot avoid a slow link by itself. A block whose route crosses such
a link is cut into parts. Each part either keeps the route, or goes first to another rank, which
passes it on. The parts choose in turn, and each takes the way that loads the busiest links least.
"""

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.algorithms.shared.blocks import Blocks, Scratch
from allreduce_bench.collectives import Kind
from allreduce_bench.schedule.steps import Group, Ints, Pattern, Schedule
from allreduce_bench.topology.graph import Topology

MAX_RANKS = 64
_MOST_LINKS = 512
_PARTS = 8  # of each block that crosses a slow link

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
        # The other blocks have their own lane, so that no rank waits for them before it relays.
        others = [move._replace(lane=1) for move in straight.moves(members)]
        yield parts._replace(dst=stop, written=place).moves(members) + others
        yield parts._replace(src=stop, read=place).only(goes_on).moves(members)

    return run


def _seconds_on_links(topology: Topology, group: Group) -> Floats:
    """Return the seconds that a byte from member i to member j takes on directed link k."""
    src, dst = np.repeat(group.node, len(group)), np.tile(group.node, len(group))
    seconds = np.zeros((len(src), 2 * len(topology.links)))
    for index, link in topology.hops(src, dst):
        seconds[index, link] = 1 / topology.bandwidth[link // 2]
    return seconds.reshape(len(group), len(group), -1)


def _cut(blocks: Blocks) -> Blocks:
    """Return the parts of `blocks`. The parts of one block follow each other."""
    parts = [blocks.part(index, _PARTS) for index in range(_PARTS)]
    every = Blocks._make(map(np.concatenate, zip(*parts)))
    return every.only(np.lexsort((every.read, every.dst, every.src)))


def _stops(parts: Blocks, seconds: Floats, load: Floats) -> Ints:
    """Return the member to which each of `parts` goes first. `load` has the links' other work.

    The parts of one block are then given their stops in ascending order, so that parts with the
    same stop travel as one message.
    """
    stop = parts.dst.copy()
    for number, (src, dst, length) in enumerate(zip(parts.src, parts.dst, parts.length)):
        loads = load + length * (seconds[src] + seconds[:, dst])
        # The sum of eighth powers follows the busiest links. Products and a running sum round
        # alike on every processor, so all ranks make the same choice.
        costs = np.cumsum(np.square(np.square(np.square(loads))), axis=1)[:, -1]
        if costs.min() < costs[dst]:
            stop[number] = costs.argmin()
        load = loads[stop[number]]
    return stop[np.lexsort((stop, parts.dst, parts.src))]
