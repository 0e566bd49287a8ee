"""Build sets of spanning trees for the `tree` algorithm.

A forest is an array with a row per tree. A row gives each member's parent, and -1 for the root.
"""

import heapq
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.schedule.steps import Ints

_Neighbours = list[list[tuple[int, int]]]  # for each member, (other member, edge)


def binary_forest(servers: int, gpus: int) -> Ints:
    """Return two binary trees across the servers for each rail, with a chain in each server.

    A server with children in one tree of a pair is a leaf in the other, but for one at most.
    """
    heap = np.arange(servers)
    forward = (heap - 1) // 2
    backward = np.where(forward < 0, -1, servers - 1 - forward)[::-1]
    trees = []
    for rail in range(gpus):
        for above in (forward, backward) if servers > 1 else (forward,):
            parent = np.roll(np.arange(servers * gpus).reshape(servers, gpus), 1, axis=1)
            parent[:, rail] = np.where(above < 0, -1, above * gpus + rail)
            trees.append(parent.ravel())
    return np.array(trees)


def packed_trees(
    members: int, edges: Ints, bandwidth: NDArray[np.float64]
) -> Iterator[tuple[Ints, float]]:
    """Yield spanning trees without end, each avoiding the edges that earlier ones loaded most.

    Each tree comes with the seconds that the busiest edge needs if every tree so far carries one
    byte. Nothing is yielded if the edges do not connect the members.
    """
    neighbours: _Neighbours = [[] for _ in range(members)]
    for edge, (a, b) in enumerate(edges.tolist()):
        neighbours[a].append((b, edge))
        neighbours[b].append((a, edge))
    load, root = np.zeros(len(edges)), 0
    while True:
        parent, used, deepest = _minimum_tree(neighbours, ((load + 1) / bandwidth).tolist(), root)
        if len(used) < members - 1:
            return
        load[used] += 1
        yield _centred(np.array(parent)), float((load / bandwidth).max(initial=0))
        root = deepest


def depths(forest: Ints) -> Ints:
    """Return each member's distance from the root of its tree, found by pointer jumping."""
    depth = (forest >= 0).astype(np.int64)
    above = np.where(forest < 0, np.arange(forest.shape[-1]), forest)
    while (further := np.take_along_axis(depth, above, -1)).any():
        depth, above = depth + further, np.take_along_axis(above, above, -1)
    return depth


def heights(forest: Ints, depth: Ints) -> Ints:
    """Return each member's distance from the furthest leaf below it."""
    height = np.zeros_like(forest)
    for level in range(depth.max(), 0, -1):
        trees, children = np.nonzero(depth == level)
        np.maximum.at(height, (trees, forest[trees, children]), height[trees, children] + 1)
    return height


def _minimum_tree(
    neighbours: _Neighbours, weight: list[float], root: int
) -> tuple[list[int], list[int], int]:
    """Find a minimum spanning tree by Prim's algorithm. Ties go to the shallower member.

    Returns each member's parent, the edges used, and the member that joined last.
    """
    parent, used, last = [-1] * len(neighbours), [], root
    reached = [False] * len(neighbours)
    frontier = [(0.0, 0, root, -1, -1)]
    while frontier:
        _, depth, member, above, edge = heapq.heappop(frontier)
        if reached[member]:
            continue
        reached[member], parent[member], last = True, above, member
        used.append(edge)
        for other, edge in neighbours[member]:
            if not reached[other]:
                heapq.heappush(frontier, (weight[edge], depth + 1, other, member, edge))
    return parent, used[1:], last


def _centred(parent: Ints) -> Ints:
    """Return the same tree, with its root moved to the middle of its longest path."""
    # A deepest member is one end of a longest path. The first pass makes that member the root,
    # and the second moves the root halfway to the other end.
    for halfway in (False, True):
        depth = depths(parent)
        path = [int(depth.argmax())]
        while parent[path[-1]] >= 0:
            path.append(parent[path[-1]])
        if halfway:
            path = path[len(path) // 2 :]
        parent[path] = [-1, *path[:-1]]
    return parent
