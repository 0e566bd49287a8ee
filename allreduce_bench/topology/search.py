"""Find rings and cubes among a topology's ranks, however they are numbered or damaged.

Two ranks are neighbours if a live link joins them. Where no link joins two ranks, because all
hang on switches, they are neighbours if they have a route. Searches are repeatable and their
effort is bounded, so None means "none found". They are not told the placement.
"""

import random
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from allreduce_bench.topology.cycles import hypercube_cycles, torus_cycle
from allreduce_bench.topology.detours import Mask
from allreduce_bench.topology.graph import Link, Topology
from allreduce_bench.topology.routing import Ints

MAX_SEARCHED = 4096  # ranks; beyond this only the closed forms are tried
_SPEED_CLASSES = 6
_RESTARTS = 4
_PACKING_EFFORT = 512  # attempts × ranks, when looking for several cycles


def find_cycle(
    topology: Topology, members: ArrayLike | None = None, avoid: Iterable[Link] = ()
) -> Ints | None:
    """A ring of neighbours through `members` (default: the live ranks), on the fastest links.

    It uses no link in `avoid`. Two neighbours make a ring, and so does one rank.
    """
    topology = topology.assumed
    nodes = topology.live_ranks if members is None else np.asarray(members, np.int64)
    return _cycle(topology, nodes, np.array(list(avoid), np.int64).reshape(-1, 2), seed=0)


def find_cycles(topology: Topology) -> list[Ints]:
    """As many rings through the live ranks as can be found that share no link."""
    topology = topology.assumed
    nodes = topology.live_ranks
    if len(nodes) < 3 or not topology.direct:
        return [] if (only := find_cycle(topology)) is None else [only]
    direct = topology.links[topology.links_among_ranks]
    most = np.bincount(direct.ravel(), minlength=topology.ranks)[nodes].min() // 2
    best: list[Ints] = []
    if topology.cube and len(nodes) == topology.ranks:
        intact = hypercube_cycles(len(topology.shape))
        best = [cycle for cycle in intact if topology.joined(cycle, np.roll(cycle, -1)).all()]
    for seed in range(max(1, _PACKING_EFFORT // len(nodes))):
        found = list(best) if seed == 0 else []
        while len(found) < most:
            taken = np.concatenate([direct[:0], *(_links_of(cycle) for cycle in found)])
            if (cycle := _cycle(topology, nodes, taken, seed)) is None:
                break
            found.append(cycle)
        best = max(best, found, key=len)
        if len(best) in (0, most):
            break
    return best


def find_cube(topology: Topology) -> Ints | None:
    """The live rank at each address of a hypercube of neighbours, on the fastest links."""
    topology = topology.assumed
    nodes = topology.live_ranks
    count = len(nodes)
    if not count or count & (count - 1):
        return None
    address, bits = np.arange(count), 1 << np.arange(count.bit_length() - 1)[:, None]
    for floor in _floors(topology):
        if _neighbours(topology, nodes, nodes[address ^ bits], floor).all():
            return nodes
        if count <= MAX_SEARCHED and (cube := _embed(_matrix(topology, nodes, floor))):
            return nodes[cube]
    return None


def _links_of(cycle: Ints) -> Ints:
    return np.stack([cycle, np.roll(cycle, -1)], axis=1)


def _floors(topology: Topology) -> NDArray[np.float64]:
    """The least bandwidths to insist on, from the fastest link's down to the slowest's."""
    rates = np.unique(topology.bandwidth[topology.links[:, 1] < topology.ranks])
    picks = np.linspace(0, len(rates) - 1, min(len(rates), _SPEED_CLASSES)).astype(int)
    return rates[picks[::-1]] if len(rates) else np.zeros(1)


def _neighbours(topology: Topology, a: Ints, b: Ints, floor: float) -> Mask:
    if not topology.direct:
        return topology.reachable(a, b) & (a != b)
    return topology.joined(a, b) & (topology.bandwidth[topology.link_index(a, b)] >= floor)


def _matrix(topology: Topology, nodes: Ints, floor: float, avoid: Ints | None = None) -> Mask:
    """Which of `nodes` are neighbours, by their places in `nodes`."""
    # Nodes that are not members share one spare row and column.
    place = np.full(topology.nodes, len(nodes))
    place[nodes] = np.arange(len(nodes))
    matrix = np.zeros((len(nodes) + 1,) * 2, bool)
    if not topology.direct:
        matrix[:-1, :-1] = [_neighbours(topology, node, nodes, floor) for node in nodes]
    else:
        a, b = place[topology.links[topology.live_links & (topology.bandwidth >= floor)]].T
        matrix[a, b] = matrix[b, a] = True
    if avoid is not None:
        a, b = place[avoid].T
        matrix[a, b] = matrix[b, a] = False
    return matrix[:-1, :-1]


def _closed_forms(topology: Topology, nodes: Ints) -> Iterator[Ints]:
    whole = len(nodes) == topology.ranks
    if whole and topology.cube:
        rank = np.arange(topology.ranks)
        yield rank ^ (rank >> 1)
    elif whole and topology.grid:
        yield torus_cycle(topology.shape)
    yield nodes


def _cycle(topology: Topology, nodes: Ints, avoid: Ints, seed: int) -> Ints | None:
    if len(nodes) < 2:
        return nodes if len(nodes) else None
    keys = [topology.nodes, 1]
    for floor in _floors(topology):
        for cycle in _closed_forms(topology, nodes) if seed == 0 else ():
            links = np.sort(_links_of(cycle))
            avoided = np.isin(links @ keys, np.sort(avoid) @ keys).any()
            if not avoided and _neighbours(topology, links[:, 0], links[:, 1], floor).all():
                return cycle
        if len(nodes) > MAX_SEARCHED or _hopeless(matrix := _matrix(topology, nodes, floor, avoid)):
            continue
        for attempt in range(seed * _RESTARTS, (seed + 1) * _RESTARTS):
            if (order := _rotate_and_extend(matrix, attempt)) is not None:
                return nodes[np.roll(order, -order.argmin())]
    return None


def _hopeless(matrix: Mask) -> bool:
    """Whether the graph is split, has a dead end, or has two colours in unequal numbers."""
    degree = matrix.sum(axis=1)
    if degree.min() < 2:
        return True
    colour, front, side, two_colours = np.zeros(len(matrix), int), np.array([0]), 1, True
    while len(front):
        colour[front] = side
        near = matrix[front].any(axis=0)
        two_colours &= not near[front].any()
        front, side = np.flatnonzero(near & (colour == 0)), -side
    return not colour.all() or (two_colours and colour.sum() != 0)


def _rotate_and_extend(matrix: Mask, seed: int) -> Ints | None:
    """Pósa's heuristic: grow a path; when stuck, link its end back in and reverse the loose part.

    With seed 0 the path takes the lowest free neighbour, which keeps to the natural order.
    """
    count, choose = len(matrix), random.Random(seed)
    path, place, length = np.zeros(count, np.int64), np.full(count, -1), 1
    place[0] = 0
    for _ in range(count * (4 + count.bit_length()) + 50):
        near = matrix[path[length - 1]].nonzero()[0]
        if len(free := near[place[near] < 0]):
            path[length] = node = free[choose.randrange(len(free)) if seed else 0]
            place[node] = length
            length += 1
        elif length == count and matrix[path[-1], path[0]]:
            return path
        else:
            # A link back to the last node but one changes nothing: turn the whole path instead.
            start = (place[near[choose.randrange(len(near))]] + 1) % (length - 1)
            path[start:length] = path[start:length][::-1].copy()
            place[path[start:length]] = np.arange(start, length)
    return None


def _embed(matrix: Mask) -> list[int] | None:
    """Fill the addresses in order, backtracking: each must neighbour those one bit below it."""
    count, dim = len(matrix), len(matrix).bit_length() - 1
    if matrix.sum(axis=1).min() < dim:
        return None
    placed: list[int] = []
    options, free = [[0]], np.ones(count, bool)
    for _ in range(20_000 + 4 * count):
        if options[-1]:
            placed.append(options[-1].pop())
            free[placed[-1]] = False
            if (address := len(placed)) == count:
                return placed
            below = [placed[address ^ 1 << bit] for bit in range(dim) if address >> bit & 1]
            options.append(np.flatnonzero(free & matrix[below].all(axis=0))[::-1].tolist())
        elif placed:
            options.pop()
            free[placed.pop()] = True
        else:
            break
    return None
