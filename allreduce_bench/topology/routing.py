"""The routers of the built-in topologies, which compute routes by arithmetic on arrays.

A router takes two arrays: the nodes `at` where messages are, and their destinations `dst`, with at
≠ dst. It returns the directed link that each message takes next. A route does not depend on the
message's source, so the routes can be installed as static IP routes.

Each router also creates the list of links, because its arithmetic relies on their order. Directed
link 2i runs from links[i, 0] to links[i, 1], and directed link 2i + 1 runs back.
"""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


class Router(Protocol):
    """A router holds a topology's links, and returns the next directed link towards `dst`."""

    links: Ints

    def __call__(self, at: Ints, dst: Ints) -> Ints: ...


class Ports:
    """This index finds the directed links that leave a node.

    It covers only the directed links listed in `out`. A node's links keep the order that they have
    in `out`.
    """

    def __init__(self, links: Ints, nodes: int, out: Ints) -> None:
        self._ends = links.ravel()
        self._out = out[np.argsort(self._ends[out], kind="stable")]
        # Node n's links are self._out[self.first[n] : self.first[n + 1]].
        self.first = np.searchsorted(self._ends[self._out], np.arange(nodes + 1))

    def fan_out(self, at: Ints) -> tuple[Ints, Ints, Ints]:
        """Return three arrays with an entry for every link that leaves a node of `at`.

        The arrays hold the index of that node in `at`, the directed link, and the link's far end.
        """
        degree = self.first[at + 1] - self.first[at]
        index = np.repeat(np.arange(len(at)), degree)
        offset = self.first[at + 1] - np.cumsum(degree)
        link = self._out[np.arange(len(index)) + offset[index]]
        return index, link, self._ends[link ^ 1]


class Placed:
    """This router wraps `linear` for shuffled ranks: rank i takes the place of rank `slots[i]`."""

    def __init__(self, linear: Router, slots: Sequence[int], nodes: int) -> None:
        self.linear = linear
        self._slot = np.concatenate([slots, np.arange(len(slots), nodes)])
        ends = np.argsort(self._slot)[linear.links]
        self.links = np.sort(ends)
        # Sorting a link's two ends may swap them, and then its two directions swap too.
        self._link = np.arange(ends.size) ^ np.repeat(ends[:, 0] > ends[:, 1], 2)

    def __call__(self, at: Ints, dst: Ints) -> Ints:
        return self._link[self.linear(self._slot[at], self._slot[dst])]


class Cube:
    """This router crosses a hypercube in dimension order: it flips the lowest bit that differs."""

    def __init__(self, dim: int) -> None:
        node, bit = np.arange(1 << dim), 1 << np.arange(dim)[:, None]
        lower = node & bit == 0
        self.links = np.stack([(node & ~bit)[lower], (node | bit)[lower]], axis=1)
        port = np.empty(lower.shape, np.int64)
        port[lower] = 2 * np.arange(len(self.links))
        port[~lower] = port[lower] + 1
        self._port = port.ravel()
        # For each value of at ^ dst, this is where its lowest set bit's row starts in `_port`.
        self._row = np.log2(np.maximum(node & -node, 1)).astype(np.int64) << dim

    def __call__(self, at: Ints, dst: Ints) -> Ints:
        index = self._row[at ^ dst]
        index += at
        return self._port[index]


class Grid:
    """This router crosses a torus in dimension order, last axis first, the shorter way round.

    Where both ways are equally long, nodes with an even coordinate send forward and the others
    back.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        node = np.arange(math.prod(shape))
        links = [np.empty((0, 2), np.int64)]
        ports = [node[:0]]  # two rows per axis: each node's link forward, and its link back
        self._axes = []
        for axis, (size, place) in enumerate(zip(shape, np.unravel_index(node, shape))):
            if size == 1:
                continue
            ahead, behind = (np.roll(node.reshape(shape), by, axis).ravel() for by in (-1, 1))
            owner = node if size > 2 else node[place == 0]
            first = sum(map(len, links))
            links.append(np.sort(np.stack([owner, ahead[owner]], axis=1)))
            forward = np.empty_like(node)
            direction = np.where(owner > ahead[owner], 1, 0)  # a link lists its lower node first
            forward[owner] = 2 * (first + np.arange(len(owner))) + direction
            if size == 2:
                forward[ahead[owner]] = forward[owner] ^ 1
            # `way` says where the row of `_port` for the right direction starts. Its index is twice
            # the distance ahead, plus the parity of the node's coordinate.
            way = sum(map(len, ports)) + np.where(np.arange(2 * size) > size, len(node), 0)
            way[:2] = -1
            ports += [forward, forward[behind] ^ 1]
            self._axes.append((2 * place, 2 * place - place % 2, way))
        self.links, self._port = np.concatenate(links), np.concatenate(ports)

    def __call__(self, at: Ints, dst: Ints) -> Ints:
        row = np.zeros_like(at)
        for goal, here, way in self._axes:
            np.maximum(row, way[goal[dst] - here[at]], out=row)
        return self._port[row + at]


class Tree:
    """This router sends up a tree of switches until the destination lies below, and then down.

    The ranks are the leaves. Link i joins node i to its parent, and the root is the last node.
    """

    def __init__(self, leaves: int, radix: int) -> None:
        widths = [leaves]
        while len(widths) == 1 or widths[-1] > 1:
            widths.append(-(-widths[-1] // radix))
        starts = np.cumsum([0, *widths])
        nodes = starts[-1]
        levels = zip(starts[1:], widths[:-1])
        parent = np.concatenate([start + np.arange(width) // radix for start, width in levels])
        self.links = np.stack([np.arange(nodes - 1), parent], axis=1)
        # down[l, n] is the link from level l down towards node n, or 0 if n is not below level l.
        down = np.zeros((len(widths), nodes), np.int64)
        ancestor = np.arange(nodes)
        for level, end in enumerate(starts[1:-1], 1):
            down[level, :end] = 2 * ancestor[:end] + 1
            ancestor[:end] = parent[ancestor[:end]]
        self._down = down.ravel()
        self._row = np.repeat(np.arange(len(widths)) * nodes, widths)

    def __call__(self, at: Ints, dst: Ints) -> Ints:
        down = self._down[self._row[at] + dst]
        return np.where(self.links.ravel()[down] == at, down, 2 * at)


class Star:
    """This router connects all ranks through one switch, which is the last node."""

    def __init__(self, leaves: int) -> None:
        self.links = np.stack([np.arange(leaves), np.full(leaves, leaves)], axis=1)

    def __call__(self, at: Ints, dst: Ints) -> Ints:
        return np.where(at == len(self.links), 2 * dst + 1, 2 * at)


class Rails:
    """This router connects servers of GPUs by rails: GPU i of every server is on rail i.

    The nodes are the GPUs, then one switch per server, then one switch per rail. A message moves to
    the destination's rail inside its own server, and then stays on that rail. With p GPUs, link i
    joins GPU i to its server's switch, and link p + i joins GPU i to its rail's switch.
    """

    def __init__(self, servers: int, gpus: int) -> None:
        self._gpus, self._ranks = gpus, servers * gpus
        rank = np.arange(self._ranks)
        server, rail = np.divmod(rank, gpus)
        switches = self._ranks + np.concatenate([server, servers + rail])
        self.links = np.stack([np.tile(rank, 2), switches], axis=1)
        # A server's switch is on no rail, and a rail's switch is in no server.
        self._server = np.concatenate([server, np.arange(servers), np.full(gpus, -1)])
        self._rail = np.concatenate([rail, np.full(servers, -1), np.arange(gpus)])

    def __call__(self, at: Ints, dst: Ints) -> Ints:
        server, rail = self._server[at], self._rail[at]
        to_server, to_rail = self._server[dst], self._rail[dst]
        outward = (rail == to_rail) | ((to_rail < 0) & (server != to_server))
        gpu = np.where(server < 0, np.maximum(to_server, 0), server) * self._gpus
        gpu += np.where(rail < 0, np.maximum(to_rail, 0), rail)
        from_gpu = at < self._ranks
        return 2 * (gpu + self._ranks * np.where(from_gpu, outward, server < 0)) + ~from_gpu


class Server:
    """This router connects the GPUs of one server, and their host CPU.

    The nodes are the GPUs, then the host, then a switch if there are more than two GPUs. No route
    between GPUs passes through the host. Link i joins GPU i to the host, and the links that connect
    the GPUs follow.
    """

    def __init__(self, gpus: int) -> None:
        self._host, rank = gpus, np.arange(gpus)
        if gpus > 2:
            between = np.stack([rank, np.full(gpus, gpus + 1)], axis=1)
            self._out = 2 * (gpus + rank)
        else:
            between = np.stack([rank[:-1], rank[1:]], axis=1)
            self._out = 2 * gpus + rank
        self.links = np.concatenate([Star(gpus).links, between])

    def __call__(self, at: Ints, dst: Ints) -> Ints:
        host = self._host
        gpu = np.where(at < host, at, np.where(dst < host, dst, 0))
        link = np.where((at == host) | (dst == host) & (at < host), 2 * gpu, self._out[gpu])
        return np.where(at < host, link, link + 1)
