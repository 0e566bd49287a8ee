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

_MOST_TRANSFERS = 1 << 23  # the default number of chunks keeps a schedule within this limit


class Estimate(NamedTuple):
    """This is the estimated time of a pipelined broadcast or reduce, and its number of chunks."""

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
    """Return a binomial tree. Clearing the highest bit of a member's number gives its parent."""
    member = np.arange(1, members)
    return np.append(-1, member - (1 << np.frexp(member)[1] - 1))


def in_order_trees(shape: tuple[int, ...], root: int) -> Ints:
    """Return a double binary tree, whose two trees both hang below the member `root`.

    No other member has children in both trees. The members form nested groups of this `shape`, such
    as the ranks under each switch. Each tree numbers its members in order from left to right, so
    most edges stay within a group. The second tree is the first one, shifted by one member.

    This suits a reduce on a fat tree, which picks a spine switch by the receiver's number. The
    parents are even in one tree and odd in the other, so the two trees never share a spine.
    """
    members = math.prod(shape)
    member = np.arange(1, members)
    lowest_bit = member & -member
    left, right = member - lowest_bit, member + lowest_bit
    is_left_child = (member & 2 * lowest_bit == 0) & (right < members)
    first = np.where(is_left_child, right, left)
    second = np.roll(np.where(first > 0, first - 1, 0), -1)
    # Rotate the numbers within each level of `shape` separately. That brings member 0 to the place
    # of `root`, and keeps each group together.
    places = np.indices(shape).reshape(len(shape), -1).T + np.unravel_index(root, shape)
    renumbered = np.ravel_multi_index(tuple(places.T), shape, mode="wrap")
    forest = np.full((2, members), -1)
    forest[:, renumbered[1:]] = renumbered[np.stack((first, second))]
    return forest


def turned(forest: Ints, root: int) -> Ints:
    """Return `forest`, whose root must be member 0, renumbered so that `root` is the root.

    Member i becomes member i + `root`, modulo the number of members.
    """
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
    """Return the estimated time of a pipelined broadcast or reduce along the trees `forest`.

    `per_byte` is the seconds that the busiest link needs for one byte of the vector. If `chunks` is
    None, the best number of chunks is chosen.
    """
    height, streaming = int(depths(forest).max()), context.size(group) * per_byte
    per_step = np.bincount(forest[forest >= 0]).max(initial=0) * context.overhead
    most = min(group.count // len(forest), _MOST_TRANSFERS // forest.size)
    chunks = chunks or best_chunks(max(height - 1, 0) * streaming, per_step, most if height else 1)
    steps = height + chunks - 1
    return Estimate(
        height * context.costs.latency + steps * (per_step + streaming / chunks), chunks
    )
