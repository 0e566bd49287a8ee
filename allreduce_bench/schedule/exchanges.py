"""Build patterns from a table of peers.

For each step, the table has one or more arrays. Entry i of an array is the member that member i
sends to. A member that is its own peer sends nothing.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, zip_longest

import numpy as np

from allreduce_bench.errors import Unsupported
from allreduce_bench.schedule.halves import Halves, halves
from allreduce_bench.schedule.steps import Group, Ints, Move, Pattern, Schedule, add, copy

Peers = Sequence[Sequence[Ints]]
Line = Callable[[int], Peers]  # gives the peers on one ring of the given size
MAX_UNEVEN = 4096  # the most members for peers that do not split the shards evenly


def in_turns(shape: Sequence[int], line: Line, first: int = 0) -> Peers:
    """Return the table of peers for members on a grid of the given `shape`.

    `line(n)` gives the table for one ring of n members, and is applied along each axis. The axes
    take turns: one step along axis `first`, then one step along the next axis, and so on.
    """
    members = np.arange(math.prod(shape)).reshape(shape)
    axes = [
        [[members.take(to, axis).ravel() for to in step] for step in line(shape[axis])]
        for axis in np.roll(range(len(shape)), -first).tolist()
    ]
    return [step for step in chain(*zip_longest(*axes)) if step]


def exchanging(shape: Sequence[int], line: Line, base: int, first: int = 0) -> Pattern:
    """Return an allreduce in which members send their whole spans to their peers on a grid.

    `shape`, `line` and `first` give the peers, as in `in_turns`. Each input counts exactly once
    only if the length of every axis is a power of `base`. So each axis is shrunk to such a power.
    The members that are left out send their input to a partner first, and get the result last.
    """
    sizes = [max(base**n for n in range(size.bit_length()) if base**n <= size) for size in shape]
    places = np.unravel_index(np.arange(math.prod(shape)), shape)
    block = np.ravel_multi_index([at * m // n for at, m, n in zip(places, sizes, shape)], sizes)
    leaders = np.unique(block, return_index=True)[1]
    others = np.delete(np.arange(len(block)), leaders)
    peers = in_turns(sizes, line, first)

    def pattern(group: Group) -> Schedule:
        working, extra, served_by = group[leaders], group[others], group[leaders[block[others]]]
        if len(others):
            yield [add(extra, to=served_by)]
        for step in peers:
            yield [add(working, to=working[to]) for to in step]
        if len(others):
            yield [copy(served_by, to=extra)]

    return pattern


def scattering(peers: Peers, members: int) -> Halves:
    """Return an allreduce made of a reduce-scatter along `peers`, and the same steps in reverse.

    Each member ends the reduce-scatter as the owner of one shard. In each step, a member sends a
    peer those shards whose owners the peer will reach in later steps, and the member itself will
    not. A member sends each shard only once. The shards are numbered so that each message is one
    contiguous span, provided that every step splits the shards evenly.
    """
    # Go back from the last step. `firsts` holds the lowest member that each member reaches from
    # that step on, and `widths` holds how many members it reaches if the split is even.
    firsts, widths = [np.arange(members)], [1]
    even = True
    for step in reversed(peers):
        first = np.min([firsts[-1], *(firsts[-1][to] for to in step)], axis=0)
        widths.append(widths[-1] * (len(step) + 1))
        even &= all((first[to] == first).all() for to in (*step, firsts[-1]))
        even &= bool((np.bincount(first)[first] == widths[-1]).all())
        firsts.append(first)
    shard = np.argsort(np.lexsort(firsts))
    if not (even and widths[-1] == members) and members > MAX_UNEVEN:
        raise Unsupported(
            f"above {MAX_UNEVEN:,} ranks, its steps must split them evenly; use a power of "
            f"{len(peers[-1]) + 1}, or a form that sends whole vectors, as form=latency does"
        )

    def shards(group: Group, index: Ints, width: Ints | int = 1) -> Group:
        siblings = (-1, *[1] * (group.node.ndim - 1))
        return group.part(index.reshape(siblings), members, np.reshape(width, siblings))

    def evenly(group: Group) -> Iterator[list[Move]]:
        """Yield the reduce-scatter's steps, for peers that split the shards evenly.

        Each peer gets one span: the aligned range of shards that includes the peer's own shard.
        """
        for step, width in zip(peers, widths[-2::-1]):
            yield [add(shards(group, shard[to] // width * width, width), group[to]) for to in step]

    def unevenly(group: Group) -> Iterator[list[Move]]:
        """Yield the reduce-scatter's steps, for peers that do not split the shards evenly.

        This lists the shards whose owners each member reaches in later steps. Each range of
        consecutive shards for a peer becomes one transfer.
        """
        reach = [np.arange(members) == shard[:, None]]
        for step in peers[:0:-1]:
            reach.append(reach[-1].copy())
            for to in step:
                moving = to != np.arange(members)
                reach[-1][moving] |= reach[-2][to[moving]]
        for step in peers:
            later, moves = reach.pop(), []
            placed = later.copy()
            for to in step:
                src = np.flatnonzero(to != np.arange(members))
                sent = later[to[src]] & ~placed[src]
                placed[src] |= sent
                row, edge = np.nonzero(np.diff(sent, prepend=False, append=False))
                src, lo, hi = src[row[::2]], edge[::2], edge[1::2]
                moves.append(add(shards(group[src], lo, hi - lo), to=group[to[src]]))
            yield moves

    scatter = evenly if even and widths[-1] == members else unevenly
    return halves(scatter, owned=lambda group: shards(group, shard))
