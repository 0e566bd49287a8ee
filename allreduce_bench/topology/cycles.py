"""Constructs Hamiltonian cycles (rings through every node) of tori and hypercubes.

These need no search. A cycle is the array of its nodes, in ring order.
"""

from itertools import pairwise

import numpy as np

from allreduce_bench.topology.routing import Ints

_SQUARE = np.array([0, 1, 3, 2])  # the cycle of the two-dimensional hypercube


def torus_cycle(shape: tuple[int, ...]) -> Ints:
    """Return one cycle through a torus of this shape.

    The cycle grows one axis at a time. The nodes of the cycle so far are the rows of a grid, and
    the new axis gives the columns. The new cycle snakes through all columns but the first, row by
    row, and returns along the first column.
    """
    cycle = np.zeros(1, np.int64)
    for size in shape:
        grid = cycle[:, None] * size + np.arange(size)
        grid[1::2, 1:] = grid[1::2, :0:-1].copy()
        cycle = np.concatenate([grid[:1, 0], grid[:, 1:].ravel(), grid[:0:-1, 0]])
    return cycle


def hypercube_cycles(dim: int) -> list[Ints]:
    """Return ⌊dim/2⌋ cycles through a hypercube, of which no two share a link."""
    if dim < 2:
        return []
    cycles = [_SQUARE.copy()]
    for _ in range(dim // 2 - 1):
        cycles = _add_two_dimensions(cycles)
    return _add_one_dimension(cycles) if dim % 2 else cycles


def _add_two_dimensions(cycles: list[Ints]) -> list[Ints]:
    """Given a hypercube's cycles, return the cycles of a hypercube with two more dimensions.

    The larger cube is four layers, each a copy of the smaller cube, joined in a square. The first
    cycle and that square span a torus, which splits into two cycles shaped like staircases. Every
    other cycle has four copies, one per layer. The copies are merged into one cycle by trading
    links with the first staircase.
    """
    first, *others = cycles
    size = len(first)
    layers = size * _SQUARE
    stair, step = np.divmod(np.arange(4 * size), 4)
    across = first[stair] + layers[(step - stair) % 4]
    along = first[(3 * stair + step) % size] + layers[stair % 4]
    merged = [_merge_copies(cycle, layers, across) for cycle in others]
    return [across, along, *merged]


def _merge_copies(cycle: Ints, layers: Ints, donor: Ints) -> Ints:
    """Join the four copies of `cycle`, one in each layer, into one cycle, and return it.

    Two neighbouring copies are joined by two rungs, which are links between layers. The rungs are
    taken from the cycle `donor`, which is changed in place to use the two links that the copies no
    longer need.
    """
    merged, place = cycle.copy(), np.empty_like(donor)
    u, v = cycle, np.roll(cycle, -1)
    used = -1
    for below, above in pairwise(layers):
        place[donor] = np.arange(len(donor))
        rung_u, rung_v = place[u + above] - place[u + below], place[v + above] - place[v + below]
        fits = (abs(rung_u) == 1) & (rung_u == rung_v) & (np.arange(len(cycle)) != used)
        used = int(np.flatnonzero(fits)[0])
        start, end = sorted(min(place[n + below], place[n + above]) for n in (u[used], v[used]))
        donor[start + 1 : end + 1] = donor[end:start:-1].copy()
        # Cut both rings at the link u-v, so that each runs from v to u. Join u to u and v to v.
        merged = np.roll(merged, -int(np.argmax(merged == v[used] + below)))
        if merged[-1] != u[used] + below:
            merged = np.roll(merged[::-1], 1)
        merged = np.concatenate([merged, np.roll(cycle, -used - 1)[::-1] + above])
    return merged


def _add_one_dimension(cycles: list[Ints]) -> list[Ints]:
    """Given a hypercube's cycles, return the cycles of a hypercube with one more dimension.

    Each cycle is joined to its copy in the new half by two links that no other cycle uses.
    """
    taken = np.zeros(len(cycles[0]), bool)
    doubled = []
    for cycle in cycles:
        cut = int(np.argmin(taken[cycle] | taken[np.roll(cycle, -1)]))
        path = np.roll(cycle, -cut - 1)
        taken[path[[0, -1]]] = True
        doubled.append(np.concatenate([path, path[::-1] + len(cycle)]))
    return doubled
