"""Name the culprit from symptoms alone. Nothing here knows what, if anything, was injected."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.faults.routes import link_of, route_hops, route_links
from allreduce_bench.topology.graph import Link, Topology
from allreduce_bench.units import format_time

SLOWER = 1.5  # a link is slow once it takes this many times as long as it did
NOTICEABLE = 1e-3  # seconds; barriers and schedulers make smaller differences by themselves


@dataclass(frozen=True)
class Symptoms:
    closed: Collection[int] = ()  # nodes whose control connection has ended
    silent: Collection[int] = ()  # nodes that are connected but do not answer
    unheard: Collection[Link] = ()  # (from, to): beacons that used to arrive and did not
    heard: Collection[Link] = ()
    # For each node still in the call, the node that it waits for, where that is known.
    waiting: Mapping[int, int | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Diagnosis:
    """Each culprit, with what is wrong with it."""

    nodes: Mapping[int, str] = field(default_factory=dict)
    links: Mapping[Link, str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.nodes or self.links)

    def __or__(self, other: "Diagnosis") -> "Diagnosis":
        return Diagnosis({**self.nodes, **other.nodes}, {**self.links, **other.links})

    def __and__(self, other: "Diagnosis") -> "Diagnosis":
        nodes = {node: state for node, state in self.nodes.items() if node in other.nodes}
        return Diagnosis(nodes, {k: state for k, state in self.links.items() if k in other.links})

    def culprit(self, topology: Topology) -> str:
        names = [topology.node_name(node) for node in sorted(self.nodes)]
        return ", ".join([*names, *(f"link {a}-{b}" for a, b in sorted(self.links))])

    def explain(self, topology: Topology, places: Mapping[int, str]) -> str:
        """One clause per culprit. `places` gives each process's host and device."""
        clauses = [
            f"{topology.node_name(node)} ({places[node]}) {state}"
            for node, state in sorted(self.nodes.items())
        ]
        for link, state in sorted(self.links.items()):
            ends = dict.fromkeys(places.get(end) or topology.node_name(end) for end in link)
            clauses.append(f"link {link[0]}-{link[1]} ({' to '.join(ends)}) {state}")
        return "; ".join(clauses)


def diagnose(symptoms: Symptoms, topology: Topology) -> Diagnosis:
    """Explain a call that broke or never ended."""
    nodes = dict.fromkeys(symptoms.silent, "is frozen") | dict.fromkeys(symptoms.closed, "died")
    # A dead node forwards nothing, which explains every route through it.
    lost = [p for p in symptoms.unheard if not nodes.keys() & set(topology.path(*p))]
    links = _common_links(lost, symptoms.heard, topology)
    if nodes or links:
        return Diagnosis(nodes, dict.fromkeys(links, "is dead"))
    return _follow_waits(symptoms.waiting)


def _common_links(bad: Collection[Link], good: Collection[Link], topology: Topology) -> list[Link]:
    """Few links that lie on all `bad` routes and, in that direction, on no `good` one."""
    if not bad:
        return []
    cleared = {hop for pair in good for hop in route_hops(topology, *pair)}
    suspects = (route_hops(topology, *pair) - cleared for pair in bad)
    routes = [set(map(link_of, hops)) for hops in suspects if hops]
    found = []
    while routes:
        certain = {link for route in routes if len(route) == 1 for link in route}
        votes = Counter(link for route in routes for link in sorted(route))
        found.append(link := max(votes, key=lambda link: (link in certain, votes[link])))
        routes = [route for route in routes if link not in route]
    return found


def _follow_waits(waiting: Mapping[int, int | None]) -> Diagnosis:
    """All are alive and all beacons arrive, so see where the chains of waiting end."""
    nodes, links = {}, {}
    for node, peer in waiting.items():
        if peer is None:
            continue
        if peer in waiting and waiting[peer] is None:
            nodes[peer] = "is stuck outside the exchange, and others wait for it"
        elif peer not in waiting or waiting[peer] == node:
            links[min(node, peer), max(node, peer)] = "holds up a message that both ends expect"
    return Diagnosis(nodes, {} if nodes else links)


def may_be_late(times: NDArray[np.float64]) -> bool:
    """Whether in seconds[sample, rank] some rank's are short, as if the others waited for it."""
    leads = times.max(axis=1, keepdims=True) - times
    return bool(np.median(leads, axis=0).max() > NOTICEABLE)


def late_ranks(waits: NDArray[np.float64], ranks: list[int], excused: float = 0.0) -> Diagnosis:
    """Find stragglers in how long each rank waited for all others, as seconds[sample, rank].

    A straggler hardly waits. It must be late every time, and by more than the `excused` seconds
    that ranks spend waiting for a core, whereas a busy machine holds up now one and now another.
    """
    usual = np.quantile(waits, 0.75, axis=1, method="higher", keepdims=True)
    leads = usual - waits
    late = (leads > np.maximum(NOTICEABLE + excused, 0.5 * usual)).all(axis=0)
    typical = np.median(leads, axis=0)
    return Diagnosis(
        {ranks[i]: f"arrives {format_time(typical[i])} late" for i in np.flatnonzero(late)}
    )


def slow_links(
    before: Mapping[Link, float], after: Mapping[Link, float], topology: Topology
) -> Diagnosis:
    """Compare the seconds that the same exchanges between pairs took before and after."""
    ratios = {pair: after[pair] / before[pair] for pair in after if pair in before}
    if not ratios:
        return Diagnosis()
    worst = max(ratios.values())
    if worst < SLOWER:
        return Diagnosis()
    bad = {pair: ratio for pair, ratio in ratios.items() if ratio >= max(SLOWER, worst**0.5)}
    good = [way for pair in ratios.keys() - bad.keys() for way in (pair, pair[::-1])]
    found = {}
    for link in _common_links(bad, good, topology):
        ratio = max(ratio for pair, ratio in bad.items() if link in route_links(topology, *pair))
        found[link] = f"is {ratio:.1f} times slower"
    return Diagnosis(links=found)
