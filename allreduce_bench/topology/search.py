"""Finds rings and hypercubes among a topology's ranks, whatever their numbering or damage.

Two ranks are neighbours if a live link joins them. In a topology where ranks are linked only to
switches, two ranks are neighbours if a route joins them.

A search gives the same result every time. Its effort is limited, so None means that nothing was
found, not that nothing exists. Searches do not know the placement: they use `Topology.assumed`.
"""

import random
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from allreduce_bench.topology.cycles import hypercube_cycles, torus_cycle
from allreduce_bench.topology.detours import Mask
from allreduce_bench.topology.graph import Link, Topology
from allreduce_bench.topology.routing import Ints

MAX_SEARCHED = 4096  # above this many ranks, only the known constructions are tried
_SPEED_CLASSES = 6  # the most bandwidth thresholds that a search tries
_RESTARTS = 4  # attempts of the heuristic for each seed and threshold
_PACKING_EFFORT = 512  # the limit on attempts × ranks when looking for several rings


def find_cycle(
    topology: Topology, members: ArrayLike | None = None, avoid: Iterable[Link] = ()
) -> Ints | None:
    """Return a ring through `members` in which each rank is a neighbour of the next, or None.

    `members` defaults to the live ranks. The ring prefers the fastest links, and uses no link in
    `avoid`. One rank alone counts as a ring, and so do two neighbours.
    """
    topology = topology.assumed
    nodes = topology.live_ranks if members is None else np.asarray(members, np.int64)
    return _cycle(topology, nodes, np.array(list(avoid), np.int64).reshape(-1, 2), seed=0)


def find_cycles(topology: Topology) -> list[Ints]:
    """Return rings through all live ranks, no two of which share a link: as many as are found."""
    topology = topology.assumed
    nodes = topology.live_ranks
    if len(nodes) < 3 or not topology.direct:
        only = find_cycle(topology)
        return [] if only is None else [only]
    direct = topology.links[topology.links_among_ranks]
    # A ring uses two links of every rank, so the rank with the fewest links limits the count.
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
    """Arrange the live ranks as a hypercube of neighbours, preferring the fastest links.

    Return the rank at each address of the hypercube, or None if no arrangement is found.
    """
    topology = topology.assumed
    nodes = topology.live_ranks
    count = len(nodes)
    if not count or count & (count - 1):
        return None
    address = np.arange(count)
    bits = 1 << np.arange(count.bit_length() - 1)[:, None]
    for floor in _bandwidth_floors(topology):
        if _neighbours(topology, nodes, nodes[address ^ bits], floor).all():
            return nodes
        if count <= MAX_SEARCHED and (cube := _embed(_matrix(topology, nodes, floor))):
            return nodes[cube]
    return None


def _links_of(cycle: Ints) -> Ints:
    """Return a ring's links, as one row (node, next node) each."""
    return np.stack([cycle, np.roll(cycle, -1)], axis=1)


def _bandwidth_floors(topology: Topology) -> NDArray[np.float64]:
    """Return bandwidth thresholds, highest first. A search ignores links below its threshold.

    The search tries each threshold in turn, so it uses slow links only if it must.
    """
    rates = np.unique(topology.bandwidth[topology.links[:, 1] < topology.ranks])
    picks = np.linspace(0, len(rates) - 1, min(len(rates), _SPEED_CLASSES)).astype(int)
    return rates[picks[::-1]] if len(rates) else np.zeros(1)


def _neighbours(topology: Topology, a: Ints, b: Ints, floor: float) -> Mask:
    """Return whether each pair are neighbours. A link slower than `floor` does not count."""
    if not topology.direct:
        return topology.reachable(a, b) & (a != b)
    return topology.joined(a, b) & (topology.bandwidth[topology.link_index(a, b)] >= floor)


def _matrix(topology: Topology, nodes: Ints, floor: float, avoid: Ints | None = None) -> Mask:
    """Return the adjacency matrix of `nodes`, indexed by position in `nodes`.

    Links that are slower than `floor`, or are listed in `avoid`, do not count.
    """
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


def _known_rings(topology: Topology, nodes: Ints) -> Iterator[Ints]:
    """Yield the rings to try before any search: a known construction, then `nodes` in order."""
    whole = len(nodes) == topology.ranks
    if whole and topology.cube:
        rank = np.arange(topology.ranks)
        yield rank ^ (rank >> 1)  # the Gray code
    elif whole and topology.grid:
        yield torus_cycle(topology.shape)
    yield nodes


def _cycle(topology: Topology, nodes: Ints, avoid: Ints, seed: int) -> Ints | None:
    """Return a ring through `nodes` that uses no link in `avoid`, or None if none is found.

    Different seeds give different searches. Seed 0 tries the known constructions first.
    """
    if len(nodes) < 2:
        return nodes if len(nodes) else None
    keys = [topology.nodes, 1]
    candidates = list(_known_rings(topology, nodes)) if seed == 0 else []
    for floor in _bandwidth_floors(topology):
        for cycle in candidates:
            links = np.sort(_links_of(cycle))
            avoided = np.isin(links @ keys, np.sort(avoid) @ keys).any()
            if not avoided and _neighbours(topology, links[:, 0], links[:, 1], floor).all():
                return cycle
        if len(nodes) > MAX_SEARCHED:
            continue
        matrix = _matrix(topology, nodes, floor, avoid)
        if _cannot_have_ring(matrix):
            continue
        for attempt in range(seed * _RESTARTS, (seed + 1) * _RESTARTS):
            if (order := _rotate_and_extend(matrix, attempt)) is not None:
                return nodes[np.roll(order, -order.argmin())]
    return None


def _cannot_have_ring(matrix: Mask) -> bool:
    """Return whether a quick test shows that the graph has no ring through all its nodes.

    There is no ring if a node has fewer than two neighbours, if the graph is not connected, or if
    it is bipartite with sides of different sizes.
    """
    degree = matrix.sum(axis=1)
    if degree.min() < 2:
        return True
    # Search breadth first from node 0, and colour the layers 1 and -1 in turn.
    colour = np.zeros(len(matrix), int)
    front = np.array([0])
    side = 1
    bipartite = True
    while len(front):
        colour[front] = side
        near = matrix[front].any(axis=0)
        bipartite &= not near[front].any()
        front, side = np.flatnonzero(near & (colour == 0)), -side
    return not colour.all() or (bipartite and colour.sum() != 0)


def _rotate_and_extend(matrix: Mask, seed: int) -> Ints | None:
    """Search for a ring through all nodes by Pósa's heuristic, and return its order or None.

    The search extends a path while the last node has an unused neighbour. When it is stuck, it
    links the last node to a neighbour within the path, and reverses the part after that neighbour.
    This gives the path a new last node.

    With seed 0, the path takes the lowest unused neighbour, which keeps the ranks in their natural
    order where possible.
    """
    count = len(matrix)
    rng = random.Random(seed)
    path = np.zeros(count, np.int64)
    place = np.full(count, -1)  # each node's index in the path, or -1
    length = 1
    place[0] = 0
    for _ in range(count * (4 + count.bit_length()) + 50):
        near = matrix[path[length - 1]].nonzero()[0]
        if len(free := near[place[near] < 0]):
            path[length] = node = free[rng.randrange(len(free)) if seed else 0]
            place[node] = length
            length += 1
        elif length == count and matrix[path[-1], path[0]]:
            return path
        else:
            # Linking to the node just before the last would change nothing, so that choice reverses
            # the whole path instead.
            start = (place[near[rng.randrange(len(near))]] + 1) % (length - 1)
            path[start:length] = path[start:length][::-1].copy()
            place[path[start:length]] = np.arange(start, length)
    return None


def _embed(matrix: Mask) -> list[int] | None:
    """Return the node at each address of a hypercube within the graph, or None if none is found.

    The addresses are filled in order, with backtracking. The node at an address must be a neighbour
    of the nodes at all lower addresses that differ from it in one bit.
    """
    count = len(matrix)
    dim = count.bit_length() - 1
    if matrix.sum(axis=1).min() < dim:
        return None
    placed: list[int] = []
    options = [[0]]  # for each address so far, the nodes that have not been tried there yet
    free = np.ones(count, bool)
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
