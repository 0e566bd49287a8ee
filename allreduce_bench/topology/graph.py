"""Defines `Topology`: a network's nodes, links, routes and costs, with or without damage."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from allreduce_bench.errors import InputError, Unsupported
from allreduce_bench.topology import bounds
from allreduce_bench.topology.detours import Detours, Mask, walk
from allreduce_bench.topology.routing import Ints, Placed, Router

GB = 1e9
MAX_RANKS = 65_536
MAX_DAMAGED_NODES = 8_200  # 4,096 ranks with a switch each

Link = tuple[int, int]


@dataclass(frozen=True)
class Costs:
    """These are the costs of a message, apart from the time that its bytes take on the links."""

    latency: float = 1e-6  # α_p: seconds in flight per message; messages overlap in this
    overhead: float = 0.4e-6  # α_r: seconds that the sender is busy with each message
    reduce_rate: float = 1000 * GB  # bytes per second
    hop_delay: float = 0.0  # seconds per switch passed
    eager: int = 1 << 62  # a message of more bytes than this first waits for a round trip
    by_cores: bool = False  # whether the receiver's core moves the bytes, so that nothing overlaps
    # With `by_cores`, a message of more bytes than this has left the CPU's cache by the time it is
    # reduced, so it is read twice.
    cache: int = 1 << 62


@dataclass(frozen=True)
class TopologyInputs:
    """This class holds the arguments and the file content from which a topology was loaded.

    They are small enough to send to other hosts, and give the same topology on each host.
    """

    text: str  # the value of `--topo`
    ranks: int | None
    hosts: tuple[int, ...]
    default_ranks: int
    content: str | None = None  # the content of the file that `text` names, if it names one


def _pairs(a: ArrayLike, b: ArrayLike) -> tuple[Ints, Ints]:
    """Return `a` and `b` as integer arrays of the same shape."""
    first, second = np.broadcast_arrays(np.asarray(a, np.int64), np.asarray(b, np.int64))
    return first, second


@dataclass(frozen=True, eq=False)
class Topology:
    """A topology is a graph of nodes and links, with its routes, bandwidths and costs.

    Nodes are numbered in this order: the ranks, then the helpers (nodes that can reduce but have no
    input, such as reducing switches), then the switches that only forward.

    Every link carries traffic both ways. Directed link 2i runs from links[i, 0] to links[i, 1], and
    directed link 2i + 1 runs back. So `link ^ 1` is the opposite direction of `link`.

    Code that depends on the kind of network should test a fact such as `grid` or `levels`, and not
    `kind`. Some facts are declared by the builder, and the others follow from the graph.
    """

    name: str
    kind: str  # the builder's name, or "file"; for plugins only
    shape: tuple[int, ...]  # np.arange(ranks).reshape(shape) gives the arrangement of the ranks
    ranks: int
    helpers: tuple[int, ...]
    nodes: int
    router: Router = field(repr=False)  # the healthy routes
    # For each link, these are the bytes per second in each direction.
    bandwidth: NDArray[np.float64] = field(repr=False)
    costs: Costs = Costs()
    rated: bool = False  # whether the user gave the bandwidths
    layout: str = ""  # the built-in spec that has these links and routes, if one does
    # The names of the nodes that are not ranks.
    labels: tuple[str, ...] = field(default=(), repr=False)
    # The names that a file gives to the ranks' slots, such as host names, or empty.
    slot_names: tuple[str, ...] = field(default=(), repr=False)
    file: Path | None = None
    notes: tuple[str, ...] = ()  # sentences for the user about sources and assumptions
    dead_nodes: frozenset[int] = frozenset()
    dead_links: frozenset[Link] = frozenset()
    recipe: TopologyInputs | None = field(default=None, repr=False)
    # Whether all ranks are attached to one crossbar switch. A "link" between two ranks then means
    # their path through the switch.
    crossbar: bool = False
    grid: bool = False  # whether links join the ranks in a ring along every axis of `shape`
    cube: bool = False  # whether this is a hypercube, so that plans can use the bits of a rank
    rails: bool = False  # whether `shape` is (servers, GPUs) and GPUs of one index share a switch
    # Whether every two groups of one level, within the same outer group, have links of their own.
    meshed: bool = False
    # The ranks that take part, or empty if all do. The other ranks only forward.
    members: tuple[int, ...] = ()
    # Counts of leading rows of `links`. The first tiers[0] links join the ranks to their switches.
    # If there is a second count, the first tiers[1] links also join those switches into groups.
    tiers: tuple[int, ...] = ()
    longest: int = 0  # an upper limit on the links of a healthy route between ranks; 0 if unknown
    # The slot (place in the network) of each rank, or empty if rank i is in slot i.
    slots: tuple[int, ...] = field(default=(), repr=False)
    seed: int | None = None  # the seed that shuffled the slots, if they were shuffled
    # The bandwidths as the builder made them, or None if the topology is not a built-in layout.
    built_rates: NDArray[np.float64] | None = field(default=None, repr=False)
    # What `bandwidth` was before faults slowed some links, or None if they slowed none.
    full_speed: NDArray[np.float64] | None = field(default=None, repr=False)
    # The ranks that start each call after the others, each with how many seconds it is late.
    late: tuple[tuple[int, float], ...] = ()

    @property
    def links(self) -> Ints:
        """Return one row (a, b) per link, with a < b. Dead links are included."""
        return self.router.links

    def node_name(self, node: int) -> str:
        return f"rank {node}" if node < self.ranks else self.labels[node - self.ranks]

    @cached_property
    def named_nodes(self) -> dict[str, int]:
        """Return a map from name to node number, for every node that has a name."""
        rank_in = np.argsort(self.slots).tolist() if self.slots else range(self.ranks)
        others = {label: node for node, label in enumerate(self.labels, self.ranks)}
        return dict(zip(self.slot_names, rank_in)) | others

    @property
    def host(self) -> int | None:
        """Return the helper that stands for the GPUs' host CPU, or None if there is none."""
        return next((node for node in self.helpers if self.node_name(node) == "host"), None)

    @property
    def reducing_switches(self) -> bool:
        """Return whether the topology has helpers and they are switches, not a host CPU."""
        return bool(self.helpers) and self.host is None

    @property
    def levels(self) -> tuple[int, ...]:
        """Return the sizes of the nested groups of ranks, innermost first.

        For 2 servers of 4 GPUs this is (4, 2). It is empty if the ranks form no nested groups.
        """
        return self.shape[::-1] if len(self.shape) > 1 and not self.grid else ()

    @cached_property
    def direct(self) -> bool:
        """Return whether any link joins two ranks. If none does, all routes go through switches."""
        return bool((self.links[:, 1] < self.ranks).any())

    @property
    def irregular(self) -> bool:
        """Return whether ranks are linked directly, but form no grid and no nested groups.

        Rings in such a topology must be found by a search.
        """
        return self.direct and not self.grid and not self.levels

    @property
    def homes(self) -> list[int]:
        """Return a host number for each slot, which is a rank's place in the network.

        A host here is the slot's switch, or else its innermost group. The list is empty if the
        topology declares neither.
        """
        if self.tiers:
            return self.links[: self.ranks, 1].tolist()
        return [slot // self.levels[0] for slot in range(self.ranks)] if self.levels else []

    # Placement

    def placed(self, slots: Sequence[int]) -> Topology:
        """Return this topology with rank i moved to the place `slots[i]` in the network.

        If `slots` is empty, rank i is in place i. Each link keeps its row in `links` and
        `bandwidth`.
        """
        linear = self.router.linear if isinstance(self.router, Placed) else self.router
        router = Placed(linear, slots, self.nodes) if slots else linear
        return replace(self, router=router, slots=tuple(slots), seed=None)

    @cached_property
    def assumed(self) -> Topology:
        """Return the topology as a library sees it if it does not know that ranks were shuffled.

        Such a library takes rank i to be in place i of the network. It knows which ranks are dead.
        It knows of dead links only on a crossbar, where a dead link separates two given ranks. If
        the ranks are not shuffled, the result is this topology.
        """
        if not self.slots:
            return self
        return replace(
            self.placed(()), dead_links=self.dead_links if self.crossbar else frozenset()
        )

    # Links

    @cached_property
    def _sorted_links(self) -> tuple[Ints, Ints]:
        """Return the links' keys in sorted order, and the row of each, for `link_index`.

        One extra key, larger than any real one, keeps a binary search within the array.
        """
        keys = np.append(self._key(*self.links.T), self.nodes**2)
        order = np.argsort(keys)
        return keys[order], order

    def _key(self, a: Ints, b: Ints) -> Ints:
        """Return one number that identifies each unordered pair of nodes."""
        return np.minimum(a, b) * self.nodes + np.maximum(a, b)

    def link_index(self, a: ArrayLike, b: ArrayLike) -> Ints:
        """Return the row of `links` that joins each pair, dead or alive, or -1 if none does."""
        keys, order = self._sorted_links
        key = self._key(*_pairs(a, b))
        place = np.searchsorted(keys, key)
        return np.where(keys[place] == key, order[place], -1)

    def joined(self, a: ArrayLike, b: ArrayLike) -> Mask:
        """Return whether a live link joins each pair of nodes.

        On a crossbar, two ranks count as joined if they have a live route.
        """
        a, b = _pairs(a, b)
        if self.crossbar:
            apart = (a != b) & (np.maximum(a, b) < self.ranks)
            return np.where(apart, self.reachable(a, b), self._wired(a, b))
        return self._wired(a, b)

    def _wired(self, a: Ints, b: Ints) -> Mask:
        """Return whether a live row of `links` joins each pair of nodes."""
        index = self.link_index(a, b)
        return np.isin(index, self._dead_rows, invert=True) & (index >= 0)

    def has_link(self, a: int, b: int) -> bool:
        """Return whether both nodes exist and a live link joins them."""
        return min(a, b) >= 0 and max(a, b) < self.nodes and bool(self.joined(a, b))

    # Routes

    @cached_property
    def _routes(self) -> Router:
        """Return the router to use: the healthy one, or one that avoids dead nodes and links."""
        if not self.damaged:
            return self.router
        return Detours(self.router, self._alive, self.live_links)

    def _next_link(self, at: Ints, dst: Ints) -> Ints:
        """Return the directed link from `at` towards `dst`, or -1 on arrival or with no route."""
        link = np.full(at.shape, -1)
        apart = at != dst
        if self.crossbar and self.dead_links:
            cut = [a * self.nodes + b for a, b in self.dead_links]
            apart = apart & ~np.isin(self._key(at, dst), cut)
        link[apart] = self._routes(at[apart], dst[apart])
        return link

    def next_hop(self, at: ArrayLike, dst: ArrayLike) -> Ints:
        """Return the node after `at` on the way to `dst`.

        The result is `at` itself where `at` is the live destination, and -1 where there is no live
        route.
        """
        at, dst = _pairs(at, dst)
        link = self._next_link(at, dst)
        hop = np.where((at == dst) & self._alive[at], at, -1)
        hop[link >= 0] = self.links.ravel()[link[link >= 0] ^ 1]
        return hop

    def reachable(self, src: ArrayLike, dst: ArrayLike) -> Mask:
        """Return whether a live route leads from each `src` to its `dst`."""
        src, dst = _pairs(src, dst)
        return self.next_hop(src, dst) >= 0 if self.damaged else np.ones(src.shape, bool)

    def hops(self, src: ArrayLike, dst: ArrayLike) -> Iterator[tuple[Ints, Ints]]:
        """Follow the routes from `src` to `dst`, one hop at a time.

        Each hop yields the indices of the transfers that are still under way, and the directed link
        that each takes. A pair with no live route raises Unsupported.
        """
        src, dst = (np.ravel(ends) for ends in _pairs(src, dst))
        if self.damaged and not (routed := self.reachable(src, dst)).all():
            a, b = (self.node_name(ends[routed.argmin()]) for ends in (src, dst))
            raise Unsupported(f"no live route leads from {a} to {b} on {self.name}")
        return walk(self._routes, src, dst)

    def path(self, a: int, b: int) -> list[int]:
        """Return the nodes on the route from `a` to `b`, with both ends."""
        return [a, *(int(self.links.ravel()[link[0] ^ 1]) for _, link in self.hops(a, b))]

    # Damage

    @property
    def damaged(self) -> bool:
        return bool(self.dead_nodes or self.dead_links)

    @cached_property
    def healthy(self) -> Topology:
        """Return this topology with no dead nodes or links. Slowed links stay slow."""
        if not self.damaged:
            return self
        return replace(self, dead_nodes=frozenset(), dead_links=frozenset())

    @cached_property
    def _alive(self) -> Mask:
        alive = np.ones(self.nodes, bool)
        alive[list(self.dead_nodes)] = False
        return alive

    @cached_property
    def live_ranks(self) -> Ints:
        """Return the ranks that take part and are not dead."""
        ranks = np.array(self.members) if self.members else np.arange(self.ranks)
        return ranks[self._alive[ranks]]

    @cached_property
    def live_links(self) -> Mask:
        """Return, for each row of `links`, whether the link and both its ends are alive."""
        live = np.asarray(self._alive[self.links].all(axis=1))
        if self.dead_links:
            cut = self.link_index(*np.array(list(self.dead_links)).T)
            live[cut[cut >= 0]] = False
        return live

    @property
    def links_among_ranks(self) -> Mask:
        """Return, for each row of `links`, whether the link is alive and joins two live ranks."""
        return self.live_links & np.isin(self.links, self.live_ranks).all(axis=1)

    def among(self, members: tuple[int, ...]) -> Topology:
        """Return this topology for a collective in which only the ranks `members` take part.

        The other ranks only forward. So do the helpers, because a helper cannot be given to one of
        several groups.
        """
        if members not in self._views:
            self._views[members] = replace(self, members=members, helpers=())
        return self._views[members]

    @cached_property
    def _views(self) -> dict[tuple[int, ...], Topology]:
        """Return the cache of the results of `among`."""
        return {}

    @cached_property
    def _dead_rows(self) -> Ints:
        return np.flatnonzero(~self.live_links)

    def _checked(self, link: Iterable[int]) -> Link:
        """Return a link's ends in order, or raise InputError if the topology has no such link."""
        a, b = sorted(map(int, link))
        if not self.healthy.has_link(a, b):
            raise InputError(f"{self.name} has no link {a}-{b}; `arb topo` lists its links")
        return a, b

    def without(self, nodes: Iterable[int] = (), links: Iterable[Link] = ()) -> Topology:
        """Return this topology with `nodes` and `links` dead too.

        All nodes keep their numbers. A dead node does not forward.
        """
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
        """Split the live ranks into sets whose members can reach each other.

        Two ranks with no route between them are in one set if other ranks can relay for them.
        """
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
        """Return this topology with one link `factor` times slower.

        On a crossbar, `link` may be a pair of ranks, which slows the ports of both.
        """
        rows = [int(directed[0]) // 2 for _, directed in self.healthy.hops(*self._checked(link))]
        return self.slowed_to({row: float(self.bandwidth[row] / factor) for row in rows})

    def slowed_to(self, rates: Mapping[int, float]) -> Topology:
        """Return this topology with some rows of `links` slowed to these bytes per second."""
        if not rates:
            return self
        bandwidth = self.bandwidth.copy()
        bandwidth[list(rates)] = list(rates.values())
        full_speed = self.bandwidth if self.full_speed is None else self.full_speed
        return replace(self, bandwidth=bandwidth, full_speed=full_speed)

    @property
    def slow_rows(self) -> list[int]:
        """Return the rows of `links` that faults have slowed."""
        if self.full_speed is None:
            return []
        return np.flatnonzero(self.bandwidth != self.full_speed).tolist()

    def delayed(self, late: Mapping[int, float]) -> Topology:
        """Return this topology with each rank in `late` starting that many seconds late."""
        if not late:
            return self
        return replace(self, late=tuple(sorted({**dict(self.late), **late}.items())))

    @property
    def degraded(self) -> bool:
        """Return whether faults have slowed a link or made a rank late."""
        return self.full_speed is not None or bool(self.late)

    @cached_property
    def nominal(self) -> Topology:
        """Return this topology with no slowed link and no late rank. What is dead stays dead."""
        if not self.degraded:
            return self
        bandwidth = self.bandwidth if self.full_speed is None else self.full_speed
        return replace(self, bandwidth=bandwidth, full_speed=None, late=())

    def scaled(self, fastest: float) -> Topology:
        """Return this topology with its fastest link at `fastest` bytes per second.

        The other links keep their proportion to the fastest.
        """
        if not len(self.bandwidth):
            return self
        most = self.bandwidth.max()
        full_speed = None if self.full_speed is None else self.full_speed / most * fastest
        return replace(self, bandwidth=self.bandwidth / most * fastest, full_speed=full_speed)

    def with_costs(self, costs: Costs) -> Topology:
        return replace(self, costs=costs)

    # Limits

    @cached_property
    def has_built_rates(self) -> bool:
        """Return whether this is a built-in topology whose equal links are still equally fast.

        Links that the builder gave one rate must still share one rate, which may have been scaled.
        """
        if self.built_rates is None:
            return False
        kinds = (self.bandwidth[self.built_rates == rate] for rate in np.unique(self.built_rates))
        return all(np.allclose(rates, rates[0], rtol=1e-9, atol=0) for rates in kinds)

    @property
    def regular(self) -> bool:
        """Return whether this is a built-in topology with `has_built_rates` and nothing dead."""
        return self.has_built_rates and not self.damaged

    @cached_property
    def wiring(self) -> bounds.Wiring:
        """Return the live links, ranks and helpers, in the form that the bounds need."""
        rows, helpers = np.flatnonzero(self.live_links), np.array(self.helpers, np.int64)
        return bounds.Wiring(
            self.nodes, self.live_ranks, helpers, rows, self.links[rows], self.bandwidth[rows]
        ).without_dead_ends()

    @cached_property
    def _quick_bottlenecks(self) -> bounds.Bottlenecks:
        return bounds.quick_bottlenecks(self.wiring, (self.links[:count] for count in self.tiers))

    @cached_property
    def allreduce_bottleneck(self) -> bounds.Bottleneck:
        """Return the links that limit an allreduce among the live ranks, and their bound.

        If only some ranks take part, or the network is too large, only a few cuts are tried. The
        bound may then be loose.
        """
        search = None if self.members else bounds.allreduce_bottleneck
        return self._tightened(self._quick_bottlenecks.allreduce, search)

    @cached_property
    def gather_bottleneck(self) -> bounds.Bottleneck:
        """Return the links that limit an all-gather or a reduce-scatter, and their bound.

        The bound may be loose in the same cases as that of `allreduce_bottleneck`.
        """
        search = None if self.members else bounds.gather_bottleneck
        return self._tightened(self._quick_bottlenecks.gather, search)

    @cached_property
    def broadcast_bottleneck(self) -> bounds.Bottleneck:
        """Return the bottleneck of a broadcast or a reduce, which is the same for every root."""
        return self._tightened(self._quick_bottlenecks.broadcast, bounds.broadcast_bottleneck)

    def _tightened(
        self, quick: bounds.Bottleneck, search: bounds.Search | None
    ) -> bounds.Bottleneck:
        """Return the tightest bottleneck that `search` finds, starting from the bottleneck `quick`.

        No search is made if `quick` is known to be the tightest, if `search` is None, or if the
        network has too many links.
        """
        # The quick bound is reached on a whole grid, and on a crossbar with equal ports.
        is_reached = self.regular and (self.grid or self.crossbar) and not self.members
        if is_reached or not 0 < quick.seconds_per_byte < math.inf:
            return replace(quick, is_tightest=True)
        if search and len(self.wiring.links) <= bounds.MAX_SEARCHED_LINKS:
            return search(self.wiring, quick)
        return quick

    @cached_property
    def other_bottlenecks(self) -> dict[Hashable, bounds.Bottleneck]:
        """Return the cache for the bottlenecks that `Kind` computes, such as an all-to-all's."""
        return {}

    def bound(self, size: float) -> float:
        """Return a lower bound on the seconds of an allreduce of `size` bytes among the live ranks.

        bounds.py explains the bound. For other collectives, use `Kind.bound`.
        """
        return self.allreduce_bottleneck.seconds(size)

    @cached_property
    def _diameter(self) -> int:
        if self.slots and not self.damaged and not self.members:
            return self.assumed.diameter()
        longest = 0
        ranks = self.live_ranks
        node = np.arange(self.nodes)
        for dst in ranks:
            ahead = self.next_hop(node, dst)
            ahead = np.where(ahead < 0, node, ahead)
            hops = (ahead != node).astype(int)
            # Count every node's hops to `dst` by pointer jumping: each round looks twice as far.
            while (further := hops[ahead]).any():
                hops, ahead = hops + further, ahead[ahead]
            longest = max(longest, int(hops[ranks].max()))
            # Stop early where possible. In a healthy built-in topology, no rank is harder to reach
            # than rank 0, unless `self.longest` says that a longer route may exist.
            if not self.damaged and (self.layout or self.longest) and longest >= self.longest:
                break
        return longest

    def diameter(self) -> int:
        """Return the number of links on the longest route between two live ranks."""
        return self._diameter
