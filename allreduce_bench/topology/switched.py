"""The routers of the fat tree and the dragonfly. routing.py explains what a router is.

In both, link i joins rank i to its switch. The destination's number chooses among equally short
paths, so flows to consecutive ranks take different paths.
"""

import numpy as np

from allreduce_bench.topology.routing import Ints


class FatTree:
    """This router crosses a two-level fat tree. The nodes are ranks, then leaves, then spines.

    A leaf switch sends up to spine number `dst mod spines`, which is called D-mod-k routing.
    """

    def __init__(self, ranks: int, leaf: int, spines: int) -> None:
        self.ranks, self.leaves = ranks, -(-ranks // leaf)
        self.spines = spines if self.leaves > 1 else 0
        rank, spine = np.arange(ranks), np.arange(self.spines)
        below, above = np.divmod(np.arange(self.leaves * self.spines), spines)
        uplinks = ranks + np.stack([below, self.leaves + above], axis=1)
        self.links = np.concatenate([np.stack([rank, ranks + rank // leaf], axis=1), uplinks])
        # The leaf and the spine by which each node is reached.
        self._leaf = np.concatenate([rank // leaf, np.arange(self.leaves), spine % self.leaves])
        self._spine = np.concatenate([np.arange(ranks + self.leaves) % spines, spine])

    def __call__(self, at: Ints, dst: Ints) -> Ints:
        ranks, here, there = self.ranks, self._leaf[at], self._leaf[dst]
        up = 2 * (ranks + here * self.spines + self._spine[dst])
        down = 2 * (ranks + there * self.spines + self._spine[at]) + 1
        from_leaf = np.where((here == there) & (dst < ranks), 2 * dst + 1, up)
        return np.where(at < ranks, 2 * at, np.where(at < ranks + self.leaves, from_leaf, down))


class Dragonfly:
    """This router crosses a dragonfly: groups of `a` switches, which a dragonfly calls routers.

    Each switch has `p` ranks, local links to the other switches of its group, and up to `h` global
    links to other groups. The nodes are the ranks, and then the switches group by group. In
    `links`, local links come before global ones.

    Every two groups are joined by `parallel` links. A group numbers its global ports by how far
    ahead the other group lies, and assigns them to its switches round-robin. Routes are minimal: at
    most one local link, one global link, and one more local link. A switch uses its own global link
    if it has one to the destination's group.
    """

    def __init__(self, ranks: int, p: int, a: int, h: int) -> None:
        self.ranks = ranks
        self.groups, self.size, self.parallel = self.dimensions(ranks, p, a, h)
        rank, routers = np.arange(ranks), np.arange(self.groups * self.size)
        self._group, self._router = np.divmod(np.concatenate([rank // p, routers]), self.size)

        one, other = np.triu_indices(self.size, 1)
        first = ranks + self.size * np.arange(self.groups)  # each group's first router
        local = (first[:, None, None] + np.stack([one, other], axis=1)).reshape(-1, 2)
        self._first_local = 2 * (ranks + len(one) * np.arange(self.groups))
        self._local = np.zeros((self.size, self.size), np.int64)
        self._local[one, other] = 2 * np.arange(len(one))
        self._local[other, one] = self._local[one, other] + 1

        ends, ports = self._global_ends()
        self._global = np.zeros((self.groups, max(1, self.parallel * (self.groups - 1))), np.int64)
        self._global[ends, ports] = 2 * (ranks + len(local)) + np.arange(ends.size).reshape(-1, 2)
        own = np.stack([rank, ranks + rank // p], axis=1)
        self.links = np.concatenate([own, local, first[ends] + ports % self.size])

    @staticmethod
    def dimensions(ranks: int, p: int, a: int, h: int) -> tuple[int, int, int]:
        """Return the number of groups, the switches per group, and the links between two groups."""
        if (groups := -(-ranks // (p * a))) == 1:
            return 1, -(-ranks // p), 1
        return groups, a, min(a * h // (groups - 1), a * a)

    @property
    def longest(self) -> int:
        """Return an upper limit on the number of links in a route between two ranks."""
        links = 2  # from a rank to its switch, at both ends
        if self.size > 1:
            links += 1  # a local link
        if self.groups > 1:
            links += 1  # a global link
            if self.parallel < self.size:
                links += 1  # a local link to reach a switch that has the global one
        return links

    def _global_ends(self) -> tuple[Ints, Ints]:
        """Return two arrays: the groups, and the ports, at the two ends of each global link."""
        size, parallel = self.size, self.parallel
        pairs = np.stack(np.triu_indices(self.groups, 1), axis=1)
        # Each full round over the switches shifts the far ends by one more place, so that no two
        # switches are joined twice.
        near, rest = np.arange(parallel), parallel % size
        turn, place = np.divmod(near - rest, size)
        far = np.where(near < rest, near, rest + turn * size + (place + turn + 1) % size)
        ahead = (pairs[:, ::-1] - pairs) % self.groups - 1
        ports = ahead[:, None] * parallel + np.stack([near, far], axis=1)
        return np.repeat(pairs, parallel, axis=0), ports.reshape(-1, 2)

    def __call__(self, at: Ints, dst: Ints) -> Ints:
        size, parallel = self.size, self.parallel
        group, router = self._group[at], self._router[at]
        ahead = (self._group[dst] - group) % self.groups
        first, away = np.maximum(ahead - 1, 0) * parallel, ahead > 0
        # Among the links to that group, `own` is this switch's first, and it has `owned` of them.
        own = (router - first) % size
        owned = (parallel - own + size - 1) // size
        port = first + np.where(owned, own + dst % np.maximum(owned, 1) * size, dst % parallel)
        to = np.where(away, port % size, self._router[dst])
        out = np.where(away, self._global[group, port], 2 * dst + 1)
        link = np.where(to == router, out, self._first_local[group] + self._local[router, to])
        return np.where(at < self.ranks, 2 * at, link)
