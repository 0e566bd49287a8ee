"""Computes a lower bound on the time of any allreduce, from the links' bandwidths alone.

Split the nodes into parts, k of which hold ranks. If k > 1, two things hold for every element:

- each of those k parts must send the element at least once;
- the element must be sent between parts at least 2(k−1) times, by parts that hold a rank or a
  helper.

A reduce-scatter or an all-gather sends each element k−1 times. In those collectives, a part with r
of the p ranks must also move r blocks in one direction and p−r blocks in the other.

Every split gives a bound, and the largest bound is used. The splits tried are: every node by
itself; the connected components that remain when the slowest links are removed; and the topology's
tiers, such as a switch with its ranks, or a dragonfly's group.
"""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.topology.routing import Ints

MAX_SPLITS = 16  # the most bandwidth thresholds at which links are removed


def islands(nodes: int, links: Ints) -> Ints:
    """Label the connected components: return, for each node, the lowest node connected to it."""
    label = np.arange(nodes)
    while np.diff(ends := label[links]).any():
        np.minimum.at(label, ends.max(axis=1), ends.min(axis=1))
        while not np.array_equal(label[label], label):
            label = label[label]
    return label


def seconds_per_byte(
    nodes: int,
    ranks: Ints,
    helpers: Ints,
    links: Ints,
    bandwidth: NDArray[np.float64],
    tiers: Iterable[Ints] = (),
) -> tuple[float, float]:
    """Return two lower bounds: for a reduce-scatter or all-gather, and for an allreduce.

    Both are in seconds per byte of the vector, and are infinite if the ranks are not connected.
    Each item of `tiers` gives one more split to try, as the links that lie inside its parts.
    """
    # A helper or switch with a single link cannot help, so its link is left out.
    dead_end = np.bincount(links.ravel(), minlength=nodes) == 1
    dead_end[ranks] = False
    useful = ~dead_end[links].any(axis=1)
    links, bandwidth = links[useful], bandwidth[useful]
    rates = np.unique(bandwidth)
    slowest = rates[np.linspace(0, len(rates) - 1, min(len(rates), MAX_SPLITS)).astype(int)]
    half = bound = 0.0
    for inside in (*(links[bandwidth > limit] for limit in (0.0, *slowest)), *tiers):
        part = islands(nodes, inside)
        with_ranks, held = np.unique(part[ranks], return_counts=True)
        if len(with_ranks) < 2:
            continue
        ends = part[links]
        crossing = bandwidth * (ends[:, 0] != ends[:, 1])
        outflow = np.bincount(ends.ravel(), np.repeat(crossing, 2), minlength=nodes)
        if not outflow[with_ranks].all():
            return math.inf, math.inf
        total = outflow[np.union1d(with_ranks, part[helpers])].sum()
        bound = max(bound, 1 / outflow[with_ranks].min(), 2 * (len(with_ranks) - 1) / total)
        blocks = np.maximum(held, len(ranks) - held) / len(ranks)
        half = max(half, (blocks / outflow[with_ranks]).max(), (len(with_ranks) - 1) / total)
    return float(half), float(bound)
