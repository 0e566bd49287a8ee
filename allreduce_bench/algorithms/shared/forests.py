"""Build sets of spanning trees for the `tree` algorithm.

A forest is an array with a row per tree. A row gives each member's parent, and -1 for the root.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.schedule.steps import Ints
from allreduce_bench.topology.overlay import Overlay
from allreduce_bench.topology.packing import BALANCED, Direction, Packer


def binary_forest(servers: int, gpus: int) -> Ints:
    """Return two binary trees across the servers for each rail, with a chain in each server.

    Apart from at most one server, a server that has children in one tree of a pair is a leaf in the
    other tree. A single server gets one chain for each GPU.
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


def packed_trees(overlay: Overlay, bandwidth: NDArray[np.float64]) -> Iterator[tuple[Ints, float]]:
    """Yield spanning trees without end, each avoiding the links that earlier trees loaded most.

    A tree is an array of each rank's parent. It comes with the seconds that the busiest link needs
    if every tree so far carries one byte. `overlay` must connect all ranks, and have no helpers.
    """
    packer, tails = Packer(overlay, bandwidth, Direction()), overlay.pairs.ravel()
    load = packer.load_of([])
    for tree in packer.further([], BALANCED):
        load += tree.load
        parent, arcs = np.full(overlay.ranks, -1), np.array(packer.centred(tree).arcs, np.int64)
        parent[tails[arcs ^ 1]] = tails[arcs]
        yield parent, packer.busiest(load) / bandwidth.max()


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
