"""Pipelined reduce and broadcast along several trees, each on a slice of its own.

Behind switches the trees are a double binary tree (Sanders, Speck and Träff). Where ranks have
links of their own, they are spanning trees packed so that all links carry about the same load.
Restrictions: at most 4,096 ranks in an all-to-all.
Cost: 2H + C − 1 steps for C chunks and trees of height H; the ranks send 2M(p−1) in all.

A broadcast or a reduce uses trees that start at its root: H + C − 1 steps, and M(p−1) in all. A
reduce-scatter or an all-gather keeps only those transfers of the allreduce that it needs. In an
all-to-all or a sendrecv, each block takes a shortest way to its receiver: one step, unless a pair
of a crossbar is cut and other ranks must relay.
"""

from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Annotated

import numpy as np

from allreduce_bench.algorithms.shared import rooted
from allreduce_bench.algorithms.shared.context import (
    Chunks,
    Context,
    algorithm,
    best_chunks,
    planned,
    within,
)
from allreduce_bench.algorithms.shared.direct import DIRECT, direct
from allreduce_bench.algorithms.shared.forests import binary_forest, depths, heights, packed_trees
from allreduce_bench.algorithms.shared.survivors import around_cuts, ranks_forward
from allreduce_bench.errors import Unsupported
from allreduce_bench.schedule.halves import HALVES, ROOTED, by_pruning
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Group, Ints, Pattern, Schedule, add, copy
from allreduce_bench.topology.overlay import Overlay, linked_overlay, routed_overlay

MAX_TREES = 64
_MOST_DEFAULT_TREES = 32
_MOST_EDGES = 1 << 20  # over all trees that a default packs
_MOST_TRANSFERS = 1 << 23  # that a default number of chunks may lead to


@algorithm(collectives=["allreduce", *HALVES, *DIRECT, *ROOTED])
def tree(
    group: Group,
    context: Context,
    trees: Annotated[int, within(1, MAX_TREES)] | None = None,
    chunks: Chunks | None = None,
) -> Plan:
    """Pipelined trees: a double binary tree, or packed spanning trees."""
    topology, kind = context.topology, context.collective
    if kind.name in DIRECT:
        if trees or chunks:
            raise Unsupported(f"the {kind.title} of tree has no trees or chunks; leave them out")
        shortest = planned("tree", direct(kind, topology, relays=True), group)
        remark = "direct" if ranks_forward(topology) else "direct, with relays round cut pairs"
        return replace(shortest, collective=kind).remarked(remark)

    def plan(members: Group, forests: list[tuple[Ints, float]]) -> Plan:
        if trees and trees > len(forests):
            raise Unsupported(f"tree has no {trees} trees here; use 1 to {len(forests)}")
        forests = [forests[trees - 1]] if trees else forests
        if kind.name in ROOTED:
            return _from_root(members, context, forests, chunks)
        choices = [(*_estimate(members, context, *forest, chunks), forest[0]) for forest in forests]
        _, count, forest = min(choices, key=lambda choice: choice[0])
        whole = planned(f"tree:trees={len(forest)},chunks={count}", along(forest, count), members)
        if kind.name in HALVES:
            return by_pruning(whole, kind, topology.live_ranks, members.count)
        return whole

    linked = linked_overlay(topology.assumed)
    if len(linked.pairs) and linked.is_connected:
        most = trees or _most_trees(context.size(group), len(linked.pairs), context)
        return plan(group, _packed(linked, topology.bandwidth, most))

    def binary(members: Group) -> Plan:
        return plan(members, _binary(members, context))

    with suppress(Unsupported):
        return around_cuts(binary, group, topology)
    if not topology.damaged:
        return binary(group)
    group = group[np.argsort(group.node)]  # as the overlay numbers them
    # So many pairs of a crossbar are cut that no binary tree was found between the rest.
    return plan(group, _packed(routed_overlay(topology, False), topology.bandwidth, trees or 1))


def _from_root(
    group: Group, context: Context, forests: list[tuple[Ints, float]], chunks: int | None
) -> Plan:
    """Return the plan for a broadcast or a reduce, on the set of trees that is estimated fastest.

    Each item of `forests` is a set of trees, with the seconds per byte that an allreduce takes on
    it. The trees are first re-rooted at the collective's root.
    """
    kind, root = context.collective, rooted.root_of(group, context)
    choices = []
    for trees, per_byte in forests:
        forest = rooted.rerooted(trees, root)
        # The cost per byte is that of an allreduce, which sends twice as much.
        choices.append((rooted.estimate(group, context, forest, per_byte / 2, chunks), forest))
    (_, count), forest = min(choices, key=lambda choice: choice[0].seconds)
    pattern = rooted.pipeline(forest, count, kind.reduces)
    plan = planned(f"tree:trees={len(forest)},chunks={count}", pattern, group)
    return replace(plan, collective=kind)


def along(forest: Ints, chunks: int) -> Pattern:
    """Return the pattern that reduces up each tree of `forest`, and broadcasts down it.

    Each tree's slice is cut into `chunks` chunks, which follow each other one step apart.
    """
    depth = depths(forest)
    height = heights(forest, depth)
    index, child = np.nonzero(forest >= 0)
    parent = forest[index, child]
    up = height[index, child]
    down = depth.max(axis=1)[index] + depth[index, child] - 1

    def run(group: Group) -> Schedule:
        for step in range(down.max(initial=-chunks) + chunks):
            moves = []
            for move, start, src, dst in ((add, up, child, parent), (copy, down, parent, child)):
                if len(busy := np.flatnonzero((start <= step) & (step < start + chunks))):
                    chunk = index[busy] * chunks + step - start[busy]
                    source = group[src[busy]].part(chunk, len(forest) * chunks)
                    moves.append(move(source, to=group[dst[busy]]))
            yield moves

    return run


def _most_trees(size: int, edges: int, context: Context) -> int:
    """Return how many trees are worth trying for `size` bytes, since each tree adds messages."""
    limit = min(_MOST_DEFAULT_TREES, _MOST_EDGES // max(1, edges))
    return best_chunks(size / context.bandwidth, context.overhead, limit)


def _packed(overlay: Overlay, bandwidth: np.ndarray, most: int) -> list[tuple[Ints, float]]:
    """Return the first 1, 2, … `most` spanning trees as sets, each set with its seconds per byte.

    The seconds are the time that the set's busiest link needs for one byte of the vector.
    """
    found = list(islice(packed_trees(overlay, bandwidth), most))
    forest = np.array([parent for parent, _ in found])
    return [(forest[:count], load / count) for count, (_, load) in enumerate(found, 1)]


def _binary(group: Group, context: Context) -> list[tuple[Ints, float]]:
    """Return sets of 1, 2, … binary trees, each set with its estimated seconds per byte.

    In one tree, an inner rank sends three times the tree's slice, and a leaf sends it once. In a
    broadcast or a reduce, the trees usually join only the other ranks, and the collective's root is
    the parent of each tree's top. The root then sends or receives each slice only once.
    """
    topology, bandwidth, ranks = context.topology, context.bandwidth, len(group)
    railed = topology.rails and ranks == topology.ranks
    forest = binary_forest(*topology.shape) if railed else binary_forest(ranks, 1)
    if context.collective.name in ROOTED and not railed and ranks > 2:
        root = rooted.root_of(group, context)
        if context.collective.reduces and topology.levels and ranks == topology.ranks:
            forest = rooted.in_order_trees(topology.shape, root)
        else:
            forest = rooted.turned(np.insert(binary_forest(ranks - 1, 1) + 1, 0, -1, axis=1), root)
    counts = range(1, len(forest) + 1)
    return [(forest[:count], (2 + min(count, 2)) / count / bandwidth) for count in counts]


def _estimate(
    group: Group, context: Context, forest: Ints, per_byte: float, chunks: int | None
) -> tuple[float, int]:
    """Return the estimated seconds of an allreduce on the trees `forest`, and the chunks to use."""
    costs, height = context.costs, int(depths(forest).max())
    streaming = context.size(group) * per_byte
    per_step = costs.latency + 2 * len(forest) * context.overhead
    most = min(group.count // len(forest), _MOST_TRANSFERS // (2 * forest.size))
    chunks = chunks or best_chunks(height * streaming, per_step, most)
    # While the pipeline fills and drains, links are about half as busy as in between.
    return (2 * height + chunks - 1) * per_step + streaming * (1 + height / chunks), chunks
