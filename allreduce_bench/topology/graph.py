"""A topology: nodes, links, routes and costs, healthy or damaged."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from allreduce_bench.errors import InputError, Unsupported
from allreduce_bench.topology.bounds import seconds_per_byte
from allreduce_bench.topology.detours import Detours, Mask, walk
from allreduce_bench.topology.routing import Ints, Placed, Router

GB = 1e9
MAX_RANKS = 65_536
MAX_DAMAGED_NODES = 8_200  # 4,096 ranks with a switch each

Link = tuple[int, int]


@dataclass(frozen=True)
class Costs:
    """What a transfer costs beside its time on the links."""

    latency: float = 1e-6  # α_p: seconds per message, overlapping
    overhead: float = 0.4e-6  # α_r: seconds per message sent, one after another
    reduce_rate: float = 1000 * GB  # bytes per second
    hop_delay: float = 0.0  # seconds per switch passed
    eager: int = 1 << 62  # bytes in a message, above which it first waits for a round trip
    by_cores: bool = False  # the receiver's core moves the bytes, so nothing overlaps


@dataclass(frozen=True)
class Recipe:
    """What a topology was loaded from. It is small, and gives the same topology on any host."""

    text: str  # as `--topo` has it
    ranks: int | None
    hosts: tuple[int, ...]
    default_ranks: int
    content: str | None = None  # of the file that `text` names


def _pairs(a: ArrayLike, b: ArrayLike) -> tuple[Ints, Ints]:
    first, second = np.broadcast_arrays(np.asarray(a, np.int64), np.asarray(b, np.int64))
    return first, second


@dataclass(frozen=True, eq=False)
class Topology:
    """Nodes are the ranks, then the helpers, which reduce, then the switches that only forward.

    Directed link 2i runs from links[i, 0] to links[i, 1], and 2i + 1 runs back.

    Code asks for the facts that a builder declares, and for those that follow from the graph.
    """

    name: str
    kind: str  # the builder's name, or "file"; for plugins only
    shape: tuple[int, ...]  # np.arange(ranks).reshape(shape) lays the ranks out
    ranks: int
    helpers: tuple[int, ...]
    nodes: int
    router: Router = field(repr=False)  # the healthy routes
    bandwidth: NDArray[np.float64] = field(repr=False)  # bytes per second and direction
    costs: Costs = Costs()
    rated: bool = False  # whether the user gave the bandwidths
    layout: str = ""  # the built-in spec that has these links and routes, if one does
    labels: tuple[str, ...] = field(default=(), repr=False)  # of the nodes after the ranks
    file: Path | None = None
    notes: tuple[str, ...] = ()  # sources and assumptions
    dead_nodes: frozenset[int] = frozenset()
    dead_links: frozenset[Link] = frozenset()
    recipe: Recipe | None = field(default=None, repr=False)
    crossbar: bool = False  # ranks hang on one; two of them named as a link mean the path between
    grid: bool = False  # links join the ranks in a ring along every axis of `shape`
    cube: bool = False  # a grid of pairs, to be planned for by its address bits
    rails: bool = False  # `shape` is (servers, GPUs), and GPUs of one index share a switch
    meshed: bool = False  # within each outer level, every two groups have links of their own
    members: tuple[int, ...] = ()  # the ranks that take part, unless all do; the others forward
    tiers: tuple[int, ...] = ()  # the first so many links join ranks to switches, then into groups
    longest: int = 0  # where known, no healthy route between ranks has more links
    slots: tuple[int, ...] = field(default=(), repr=False)  # of each rank, unless it is its number
    seed: int | None = None  # that shuffled the slots, if one did

    @property
    def links(self) -> Ints:
        """One row (a, b) per link, with a < b. Damage does not change it."""
        return self.router.links

    def node_name(self, node: int) -> str:
        return f"rank {node}" if node < self.ranks else self.labels[node - self.ranks]

    @property
    def host(self) -> int | None:
        """The helper named "host", if there is one: the GPUs' CPU, which is no switch."""
        return next((node for node in self.helpers if self.node_name(node) == "host"), None)

    @property
    def reducing_switches(self) -> bool:
        return bool(self.helpers) and self.host is None

    @property
    def levels(self) -> tuple[int, ...]:
        """The sizes of the groups that the ranks nest in, innermost first; empty if they do not."""
        return self.shape[::-1] if len(self.shape) > 1 and not self.grid else ()

    @cached_property
    def direct(self) -> bool:
        """Whether any link joins two ranks. If none does, all hang on switches."""
        return bool((self.links[:, 1] < self.ranks).any())

    @property
    def irregular(self) -> bool:
        """Whether links join ranks in no declared pattern, so that a search must find one."""
        return self.direct and not self.grid and not self.levels

    @property
    def homes(self) -> list[int]:
        """For each slot, its switch or innermost level, which stands for a host; or empty."""
        if self.tiers:
            return self.links[: self.ranks, 1].tolist()
        return [slot // self.levels[0] for slot in range(self.ranks)] if self.levels else []

    # Placement

    def placed(self, slots: Sequence[int]) -> Topology:
        """With rank i in `slots[i]`, or without any in slot i. Links keep their rows."""
        linear = self.router.linear if isinstance(self.router, Placed) else self.router
        router = Placed(linear, slots, self.nodes) if slots else linear
        return replace(self, router=router, slots=tuple(slots), seed=None)

    @cached_property
    def assumed(self) -> Topology:
        """As a library that is not told the placement takes it to be: with rank i in slot i.

        It knows the dead ranks. Of a cut it knows nothing, unless that parts two ranks.
        """
        if not self.slots:
            return self
        return replace(
            self.placed(()), dead_links=self.dead_links if self.crossbar else frozenset()
        )

    # Links

    @cached_property
    def _sorted_links(self) -> tuple[Ints, Ints]:
        keys = np.append(self._key(*self.links.T), self.nodes**2)
        order = np.argsort(keys)
        return keys[order], order

    def _key(self, a: Ints, b: Ints) -> Ints:
        return np.minimum(a, b) * self.nodes + np.maximum(a, b)

    def link_index(self, a: ArrayLike, b: ArrayLike) -> Ints:
        """The row of `links` that joins each pair, dead or alive; -1 where there is none."""
        (keys, order), key = self._sorted_links, self._key(*_pairs(a, b))
        place = np.searchsorted(keys, key)
        return np.where(keys[place] == key, order[place], -1)

    def joined(self, a: ArrayLike, b: ArrayLike) -> Mask:
        """Whether a live link joins each pair."""
        a, b = _pairs(a, b)
        if self.crossbar:
            apart = (a != b) & (np.maximum(a, b) < self.ranks)
            return np.where(apart, self.reachable(a, b), self._wired(a, b))
        return self._wired(a, b)

    def _wired(self, a: Ints, b: Ints) -> Mask:
        return np.isin(index := self.link_index(a, b), self._dead_rows, invert=True) & (index >= 0)

    def has_link(self, a: int, b: int) -> bool:
        return min(a, b) >= 0 and max(a, b) < self.nodes and bool(self.joined(a, b))

    # Routes

    @cached_property
    def _routes(self) -> Router:
        if not self.damaged:
            return self.router
        return Detours(self.router, self._alive, self.live_links)

    def _next_link(self, at: Ints, dst: Ints) -> Ints:
        link, apart = np.full(at.shape, -1), at != dst
        if self.crossbar and self.dead_links:
            cut = [a * self.nodes + b for a, b in self.dead_links]
            apart = apart & ~np.isin(self._key(at, dst), cut)
        link[apart] = self._routes(at[apart], dst[apart])
        return link

    def next_hop(self, at: ArrayLike, dst: ArrayLike) -> Ints:
        """The node after `at` on the way to `dst`: itself on arrival, -1 without a live route."""
        at, dst = _pairs(at, dst)
        link = self._next_link(at, dst)
        hop = np.where((at == dst) & self._alive[at], at, -1)
        hop[link >= 0] = self.links.ravel()[link[link >= 0] ^ 1]
        return hop

    def reachable(self, src: ArrayLike, dst: ArrayLike) -> Mask:
        src, dst = _pairs(src, dst)
        return self.next_hop(src, dst) >= 0 if self.damaged else np.ones(src.shape, bool)

    def hops(self, src: ArrayLike, dst: ArrayLike) -> Iterator[tuple[Ints, Ints]]:
        """For each hop, the indices of the transfers under way and the directed link of each."""
        src, dst = (np.ravel(ends) for ends in _pairs(src, dst))
        if self.damaged and not (routed := self.reachable(src, dst)).all():
            a, b = (self.node_name(ends[routed.argmin()]) for ends in (src, dst))
            raise Unsupported(f"no live route leads from {a} to {b} on {self.name}")
        return walk(self._routes, src, dst)

    def path(self, a: int, b: int) -> list[int]:
        """The nodes of the route, both ends included."""
        return [a, *(int(self.links.ravel()[link[0] ^ 1]) for _, link in self.hops(a, b))]

    # Damage

    @property
    def damaged(self) -> bool:
        return bool(self.dead_nodes or self.dead_links)

    @cached_property
    def healthy(self) -> Topology:
        """The same with nothing dead. Slowed links stay slow."""
        whole = replace(self, dead_nodes=frozenset(), dead_links=frozenset())
        return whole if self.damaged else self

    @cached_property
    def _alive(self) -> Mask:
        alive = np.ones(self.nodes, bool)
        alive[list(self.dead_nodes)] = False
        return alive

    @cached_property
    def live_ranks(self) -> Ints:
        ranks = np.array(self.members) if self.members else np.arange(self.ranks)
        return ranks[self._alive[ranks]]

    @cached_property
    def live_links(self) -> Mask:
        """For each row of `links`, whether it and both its ends are alive."""
        live = np.asarray(self._alive[self.links].all(axis=1))
        if self.dead_links:
            cut = self.link_index(*np.array(list(self.dead_links)).T)
            live[cut[cut >= 0]] = False
        return live

    @property
    def links_among_ranks(self) -> Mask:
        """For each row of `links`, whether it is alive and joins two of the live ranks."""
        return self.live_links & np.isin(self.links, self.live_ranks).all(axis=1)

    def among(self, members: tuple[int, ...]) -> Topology:
        """As one of several groups sees it. Helpers serve no group: they only forward."""
        if members not in self._views:
            self._views[members] = replace(self, members=members, helpers=())
        return self._views[members]

    @cached_property
    def _views(self) -> dict[tuple[int, ...], Topology]:
        return {}

    @cached_property
    def _dead_rows(self) -> Ints:
        return np.flatnonzero(~self.live_links)

    def _checked(self, link: Iterable[int]) -> Link:
        a, b = sorted(map(int, link))
        if not self.healthy.has_link(a, b):
            raise InputError(f"{self.name} has no link {a}-{b}; `arb topo` lists its links")
        return a, b

    def without(self, nodes: Iterable[int] = (), links: Iterable[Link] = ()) -> Topology:
        """The same numbering with these parts dead as well. A dead node does not forward."""
        dead_nodes, dead_links = set(map(int, nodes)), set(map(self._checked, links))
        if not dead_nodes and not dead_links:
            return self
        for node in dead_nodes:
            if not 0 <= node < self.nodes:
                raise InputError(f"{self.name} has no node {node}; its last is {self.nodes - 1}")
        if self.nodes > MAX_DAMAGED_NODES:
            raise Unsupported(
                f"routing round faults is limited to {MAX_DAMAGED_NODES:,} nodes, and {self.name} "
                f"has {self.nodes:,}; use at most 4,096 ranks"
            )
        return replace(
            self, dead_nodes=self.dead_nodes | dead_nodes, dead_links=self.dead_links | dead_links
        )

    def parts(self) -> list[list[int]]:
        """The sets of live ranks that can reach each other, if need be through one another."""
        parts, left = [], self.live_ranks
        while len(left):
            part, left = [int(left[0])], left[1:]
            for rank in part:
                reached = self.reachable(rank, left)
                part += left[reached].tolist()
                left = left[~reached]
                # Only on a crossbar can a rank reach one that its own peers cannot.
                if not len(left) or not self.crossbar:
                    break
            parts.append(sorted(part))
        return parts

    # Rates

    def slowed(self, link: Link, factor: float) -> Topology:
        """With one link `factor` times slower. On a crossbar, a pair slows both ports."""
        bandwidth = self.bandwidth.copy()
        for _, directed in self.healthy.hops(*self._checked(link)):
            bandwidth[directed // 2] /= factor
        return replace(self, bandwidth=bandwidth)

    def scaled(self, fastest: float) -> Topology:
        """With all links in proportion, the fastest at this many bytes per second."""
        if not len(self.bandwidth):
            return self
        return replace(self, bandwidth=self.bandwidth / self.bandwidth.max() * fastest)

    def with_costs(self, costs: Costs) -> Topology:
        return replace(self, costs=costs)

    # Limits

    @cached_property
    def _seconds_per_byte(self) -> tuple[float, float]:
        helpers, live = np.array(self.helpers, np.int64), self.live_links
        tiers = (self.links[:count] for count in self.tiers)
        return seconds_per_byte(
            self.nodes, self.live_ranks, helpers, self.links[live], self.bandwidth[live], tiers
        )

    def bound(self, size: float, halves: int = 2) -> float:
        """Seconds that no allreduce of `size` bytes among the live ranks can beat, or no half."""
        return size * self._seconds_per_byte[halves - 1] if size else 0.0

    @cached_property
    def _diameter(self) -> int:
        if self.slots and not self.damaged and not self.members:
            return self.assumed.diameter()
        longest, ranks, node = 0, self.live_ranks, np.arange(self.nodes)
        for dst in ranks:
            ahead = self.next_hop(node, dst)
            ahead = np.where(ahead < 0, node, ahead)
            hops = (ahead != node).astype(int)
            while (further := hops[ahead]).any():
                hops, ahead = hops + further, ahead[ahead]
            longest = max(longest, int(hops[ranks].max()))
            # Unless a built-in topology says otherwise, no rank is harder to reach than rank 0.
            if not self.damaged and (self.layout or self.longest) and longest >= self.longest:
                break
        return longest

    def diameter(self) -> int:
        """The most links on a route between live ranks."""
        return self._diameter
