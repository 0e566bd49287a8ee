"""Broadcast and reduce along trees that start at the root.

A forest is an array with a row per tree. A row gives each member's parent, and -1 for the root. A
broadcast copies down each tree. A reduce is the same steps in reverse, with additions.
"""

import math
from typing import NamedTuple

import numpy as np

from allreduce_bench.algorithms.shared.context import Context, best_chunks
from allreduce_bench.algorithms.shared.forests import depths
from allreduce_bench.collectives.kind import Rooted
from allreduce_bench.schedule.steps import Group, Ints, Pattern, Schedule, add, copy

_MOST_TRANSFERS = 1 << 23  # that a default number of chunks may lead to


class Estimate(NamedTuple):
    """This is the estimated time of a pipeline along some trees, with the chunks that it takes."""

    seconds: float
    chunks: int


def root_of(group: Group, context: Context) -> int:
    """Return the index in `group` of the member that is the collective's root."""
    assert isinstance(context.collective, Rooted)
    return int(np.argmax(group.node == context.topology.live_ranks[context.collective.root]))


def chain_tree(members: int) -> Ints:
    """Return the tree in which each member is the child of the one before it."""
    return np.arange(members) - 1


def star_tree(members: int) -> Ints:
    """Return the tree in which all members are children of member 0."""
    return np.where(np.arange(members) > 0, 0, -1)


def binomial_tree(members: int) -> Ints:
    """Return the tree in which a member's parent has the same number, less its highest bit."""
    member = np.arange(1, members)
    return np.append(-1, member - (1 << np.frexp(member)[1] - 1))


def in_order_trees(shape: tuple[int, ...], root: int) -> Ints:
    """Return two binary trees below `root`, in which no other member has children in both.

    The members form nested groups of this `shape`. They are numbered from left to right in the
    first tree, and one further back in the second, so most edges stay within a group. This suits a
    reduce on a fat tree, which picks a spine by the receiver's number: the parents are even in one
    tree and odd in the other, so the two trees never share a spine.
    """
    members = math.prod(shape)
    member = np.arange(1, members)
    lowest_bit = member & -member
    left, right = member - lowest_bit, member + lowest_bit
    is_left_child = (member & 2 * lowest_bit == 0) & (right < members)
    first = np.where(is_left_child, right, left)
    second = np.roll(np.where(first > 0, first - 1, 0), -1)
    # Turning each level by itself brings member 0 to the root's place, and keeps the groups whole.
    places = np.indices(shape).reshape(len(shape), -1).T + np.unravel_index(root, shape)
    renumbered = np.ravel_multi_index(tuple(places.T), shape, mode="wrap")
    forest = np.full((2, members), -1)
    forest[:, renumbered[1:]] = renumbered[np.stack((first, second))]
    return forest


def turned(forest: Ints, root: int) -> Ints:
    """Return trees whose root is member 0, with all members renumbered so that it is `root`."""
    return np.roll(np.where(forest < 0, -1, (forest + root) % forest.shape[-1]), root, axis=-1)


def rerooted(forest: Ints, root: int) -> Ints:
    """Return trees with the same edges as `forest`, in which `root` is the root of every tree."""
    forest = forest.copy()
    for parent in forest:
        below, member = -1, root
        while member >= 0:
            above, parent[member] = parent[member], below
            below, member = member, above
    return forest


def pipeline(forest: Ints, chunks: int, reduces: bool) -> Pattern:
    """Return the pattern that broadcasts down each tree of `forest`, or that `reduces` up it.

    Each tree has an equal slice of the vector. The slice is cut into `chunks` chunks, which follow
    each other one step apart.
    """
    index, child = np.nonzero(forest >= 0)
    parent, start = forest[index, child], depths(forest)[index, child] - 1
    move, src, dst = copy, parent, child
    if reduces:
        move, src, dst, start = add, child, parent, start.max(initial=0) - start
    order = np.argsort(start, kind="stable")
    index, src, dst, start = index[order], src[order], dst[order], start[order]

    def run(group: Group) -> Schedule:
        for step in range(start.max(initial=-chunks) + chunks):
            busy = slice(*np.searchsorted(start, (step - chunks, step), "right"))
            chunk = index[busy] * chunks + step - start[busy]
            yield [move(group[src[busy]].part(chunk, len(forest) * chunks), to=group[dst[busy]])]

    return run


def estimate(
    group: Group, context: Context, forest: Ints, per_byte: float, chunks: int | None = None
) -> Estimate:
    """Return the estimated time of `pipeline` on `forest`, with the best chunks or the given ones.

    `per_byte` is the seconds that the busiest link needs for one byte of the vector.
    """
    height, streaming = int(depths(forest).max()), context.size(group) * per_byte
    per_step = np.bincount(forest[forest >= 0]).max(initial=0) * context.overhead
    most = min(group.count // len(forest), _MOST_TRANSFERS // forest.size)
    chunks = chunks or best_chunks(max(height - 1, 0) * streaming, per_step, most if height else 1)
    steps = height + chunks - 1
    return Estimate(
        height * context.costs.latency + steps * (per_step + streaming / chunks), chunks
    )
