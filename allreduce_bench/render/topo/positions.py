"""Choose the point at which each node of a topology is drawn."""

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.topology.graph import Topology
from allreduce_bench.topology.switched import Dragonfly, FatTree

Points = NDArray[np.complex128]  # x + iy


def place(topology: Topology) -> Points:
    """Return a point for each node, inside the unit square that is centred on the origin."""
    if topology.slots:
        return place(topology.assumed)[[*topology.slots, *range(topology.ranks, topology.nodes)]]
    if isinstance(topology.router, FatTree):
        points = _leaves_and_spines(topology.router)
    elif isinstance(topology.router, Dragonfly):
        points = _groups(topology.router)
    elif topology.cube or (topology.grid and len(topology.shape) > 1):
        points = _lattice(topology)
    elif topology.layout and topology.nodes > topology.ranks and not topology.crossbar:
        points = _layers(topology)
    else:
        points = _circle(topology)
    x, y = (
        (v - (v.min() + v.max()) / 2) / max(np.ptp(v), 1e-6) for v in (points.real, points.imag)
    )
    return x + 1j * y


def _lattice(topology: Topology) -> Points:
    """Place the ranks of a grid or a hypercube, with a direction for each axis.

    The steps along the axes differ in length, so that no two nodes fall on one point.
    """
    shape = [size for size in topology.shape if size > 1][::-1]
    if len(shape) > 3:
        axis = np.arange(len(shape))
        steps = np.exp(1j * np.pi * axis / len(shape)) * (1 + 0.17 * axis * (len(shape) > 4))
    else:
        steps = np.array([1, -1j, (0.8 + 0.56j) / shape[-1] if shape else 0])
    points, rank = np.zeros(topology.ranks, complex), np.arange(topology.ranks)
    for size, step in zip(shape, steps):
        points += rank % size * step
        rank //= size
    return points


def _layers(topology: Topology) -> Points:
    """Place the ranks in a row, and each switch or helper above or below its children."""
    points = np.arange(topology.nodes).astype(complex)
    for node in range(topology.ranks, topology.nodes):
        served = points[topology.links[topology.links[:, 1] == node, 0]]
        only_ranks = node not in topology.links[topology.links[:, 0] >= topology.ranks]
        below = only_ranks and node not in topology.helpers
        points[node] = served.real.mean() + 1j * (-0.6 if below else served.imag.max() + 1)
    if topology.rails:
        rails = topology.shape[1]
        points[-rails:] = (np.arange(rails) + 0.5) * topology.shape[0] - 0.5 + 1j
    return points


def _leaves_and_spines(tree: FatTree) -> Points:
    """Place a fat tree in three rows: spines, leaves, and an arc of ranks below each leaf."""
    leaf, across = _fanned(tree.links[: tree.ranks, 1] - tree.ranks)
    ranks = (leaf + 0.5 + 0.9 * across) / tree.leaves - 0.3j * np.cos(1.8 * across)
    leaves, spines = ((np.arange(n) + 0.5) / max(n, 1) for n in (tree.leaves, tree.spines))
    return np.concatenate([ranks, leaves, spines + 0.6j])


def _groups(dragonfly: Dragonfly) -> Points:
    """Place a dragonfly's switches round a circle, group by group, with the ranks outside."""
    size, groups = dragonfly.size, dragonfly.groups

    def at(router: NDArray[np.int64], aside: NDArray[np.float64] | float, out: float) -> Points:
        group, across = router // size, (router % size + 0.5 + aside) / size - 0.5
        bow = min(0.5, 1.6 / groups) * np.cos(np.pi * across) * (groups > 2)
        turn = (group + across * (0.8 if groups > 1 else 1)) / groups
        return (out + bow) * 1j * np.exp(-2j * np.pi * turn)

    router, across = _fanned(dragonfly.links[: dragonfly.ranks, 1] - dragonfly.ranks)
    return np.concatenate(
        [at(router, 0.9 * across, 1.3 + 1 / groups), at(np.arange(groups * size), 0, 1)]
    )


def _fanned(switch: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Return `switch`, which has each rank's switch, and each rank's offset under its switch.

    The offsets spread a switch's ranks evenly between −½ and ½.
    """
    each = np.bincount(switch)[0]
    return switch, (np.arange(len(switch)) % each + 0.5) / each - 0.5


def _circle(topology: Topology) -> Points:
    """Place the ranks round a circle, and each other node inside it, amid its neighbours."""
    ranks, inner = topology.ranks, topology.nodes - topology.ranks
    points = np.zeros(topology.nodes, complex)
    points[:ranks] = 1j * np.exp(-2j * np.pi * (np.arange(ranks) + 0.5) / ranks)
    adjacent = np.zeros((topology.nodes, topology.nodes))
    adjacent[tuple(topology.links.T)] = adjacent[tuple(topology.links.T[::-1])] = 1
    laplacian = (np.diag(adjacent.sum(axis=1) * 1.1) - adjacent)[ranks:]
    points[ranks:] = np.linalg.solve(laplacian[:, ranks:], -laplacian[:, :ranks] @ points[:ranks])
    # Nodes with the same neighbours would hide each other.
    overlapping = (abs(points[ranks:, None] - points[ranks:]) < 0.15).sum(axis=1) > 1
    points[ranks:] += 0.25 * overlapping * np.exp(2j * np.pi * np.arange(inner) / max(inner, 1))
    return points
