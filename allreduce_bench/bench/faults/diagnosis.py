"""Find the failed nodes, links and hosts from symptoms, without knowing what was injected."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.bench.faults.culprits import Diagnosis, NamedHost
from allreduce_bench.bench.faults.routes import link_of, route_hops, route_links
from allreduce_bench.topology.graph import Link, Topology

SLOWER = 1.5  # a link is slow once it takes this many times as long as it did
NOTICEABLE = 1e-3  # seconds; barriers and schedulers make smaller differences by themselves
_FEWEST_LOST = 2


class Count(NamedTuple):
    """How many datagrams were sent over a link, and how many of them were lost."""

    lost: int
    sent: int


@dataclass(frozen=True)
class Symptoms:
    """The evidence for a diagnosis: which nodes answer, hear each other, and wait for whom.

    It comes from a roll call, in which the coordinator asks every node for its state and the nodes
    exchange small UDP packets, the beacons.
    """

    closed: Collection[int] = ()  # nodes whose control connection has ended
    silent: Collection[int] = ()  # nodes that are connected but do not answer
    unheard: Collection[Link] = ()  # (from, to): beacons that used to arrive and did not
    heard: Collection[Link] = ()
    # For each node still in the call, the node that it waits for, where that is known.
    waiting: Mapping[int, int | None] = field(default_factory=dict)
    # Only where the job has several hosts:
    hosts: Sequence[NamedHost] = ()
    vanished: Collection[int] = ()  # silent nodes whose host does not even acknowledge packets
    # For each node, the interfaces on which it missed beacons.
    deaf: Mapping[int, Collection[str]] = field(default_factory=dict)


def diagnose(symptoms: Symptoms, topology: Topology) -> Diagnosis:
    """Return the nodes, links and hosts to blame for a call that broke or never ended."""
    found = _lost_hosts(symptoms) | _cut_off_hosts(symptoms)
    stopped = dict.fromkeys(symptoms.silent, "is frozen") | dict.fromkeys(symptoms.closed, "died")
    with_hosts = found.gone
    found |= Diagnosis({node: state for node, state in stopped.items() if node not in with_hosts})
    # A dead node forwards nothing, which explains every route through it.
    gone = found.gone
    lost = [pair for pair in symptoms.unheard if gone.isdisjoint(topology.path(*pair))]
    links = {}
    for link in _common_links(lost, symptoms.heard, topology):
        links[link] = "is dead" + _on_interfaces(link, symptoms)
    found |= Diagnosis(links=links)
    return found or _follow_waits(symptoms.waiting)


def _on_interfaces(nodes: Collection[int], symptoms: Symptoms) -> str:
    """Return a phrase such as ' on eth0' with the interfaces on which `nodes` missed beacons.

    Return an empty string if no such interface is known.
    """
    names = sorted({name for node in nodes for name in symptoms.deaf.get(node, ())})
    if not names:
        return ""
    return f" on {' and '.join(names)}"


def _lost_hosts(symptoms: Symptoms) -> Diagnosis:
    """Return a diagnosis that blames the hosts whose nodes have all stopped answering.

    A host with only one node is blamed only if it no longer acknowledges packets, since one dead
    process says nothing about its host.
    """
    closed, silent, vanished = map(set, (symptoms.closed, symptoms.silent, symptoms.vanished))
    found = {}
    for host in symptoms.hosts:
        if vanished.intersection(host.nodes) and (closed | silent).issuperset(host.nodes):
            found[host] = "does not answer: it has lost its power or its network"
        elif len(host.nodes) > 1 and (closed | silent).issuperset(host.nodes):
            found[host] = "is frozen" if silent.issuperset(host.nodes) else "has lost all its tasks"
    # If most hosts vanish at once, it is more likely that the coordinator has lost its network.
    away = sum(bool(vanished.intersection(host.nodes)) for host in found)
    return Diagnosis(hosts=found, divided=2 * away > len(symptoms.hosts))


def _cut_off_hosts(symptoms: Symptoms) -> Diagnosis:
    """Return a diagnosis that blames the hosts that a network partition has cut off.

    These hosts answer the coordinator, but exchange no beacons with the largest connected group of
    hosts. If several groups tie for the largest, all hosts are blamed.
    """
    home = {node: host for host in symptoms.hosts for node in host.nodes}
    broken = {link_of(pair) for pair in symptoms.unheard}
    working = set(map(link_of, symptoms.heard)) - broken
    across = [(a, b) for a, b in broken | working if home.get(a) != home.get(b)]
    groups = {home[node]: {home[node]} for pair in across for node in pair}
    for a, b in working.intersection(across):
        if groups[home[a]] is not groups[home[b]]:
            merged = groups[home[a]] | groups[home[b]]
            groups |= dict.fromkeys(merged, merged)
    most = max(map(len, groups.values()), default=0)
    if most == len(groups) or len(across) == 1:  # with one pair of nodes, a link is blamed
        return Diagnosis()
    unrivalled = sum(len(group) == most for group in groups.values()) == most
    found = {}
    for host, group in groups.items():
        if len(group) < most or not unrivalled:
            others = len(groups) - len(group)
            what = f"{others} of the other hosts" if len(group) > 1 else "every other host"
            found[host] = f"is cut off from {what}{_on_interfaces(host.nodes, symptoms)}"
    return Diagnosis(hosts=found, divided=2 * most <= len(groups))


def _common_links(bad: Collection[Link], good: Collection[Link], topology: Topology) -> list[Link]:
    """Return a small set of links whose failure explains the routes between the `bad` pairs.

    A link is not blamed for a direction in which the route of a `good` pair crosses it. The choice
    is greedy: first a link that is the only suspect on some route, and then the link on most
    routes.
    """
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
    """Return a diagnosis from `waiting`, which maps each node to the peer that it waits for.

    A node is blamed if others wait for it while it waits for no known peer. Without such a node, a
    link is blamed if its ends wait for each other, or if one end waits and the other has left the
    call. This is the last resort, for when all nodes are alive and all beacons arrive.
    """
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
    """Return whether the times suggest that some rank arrives late at its calls.

    The other ranks wait for a late rank, so their times are longer than its time. `times` holds
    seconds, indexed by [sample, rank].
    """
    leads = times.max(axis=1, keepdims=True) - times
    return bool(np.median(leads, axis=0).max() > NOTICEABLE)


def late_ranks(waits: NDArray[np.float64], ranks: list[int], excused: float = 0.0) -> Diagnosis:
    """Return the stragglers, given each rank's wait at a barrier as `waits[sample, rank]`.

    A straggler arrives last, so it hardly waits. To be blamed, a rank must be late in every sample,
    and by more than the `excused` seconds that ranks spend waiting for a core. A busy machine, in
    contrast, delays a different rank each time.
    """
    usual = np.quantile(waits, 0.75, axis=1, method="higher", keepdims=True)
    leads = usual - waits
    late = (leads > np.maximum(NOTICEABLE + excused, 0.5 * usual)).all(axis=0)
    typical = np.median(leads, axis=0)
    return Diagnosis.of_late_ranks({ranks[i]: float(typical[i]) for i in np.flatnonzero(late)})


def lossy_links(counts: Mapping[Link, Count]) -> Diagnosis:
    """Return a diagnosis that blames each link that lost at least `_FEWEST_LOST` datagrams."""
    return Diagnosis(
        links={
            link: f"loses {100 * lost / sent:.2g}% of its packets ({lost:,} of {sent:,} probes)"
            for link, (lost, sent) in counts.items()
            if lost >= _FEWEST_LOST
        }
    )


def slow_links(
    before: Mapping[Link, float], after: Mapping[Link, float], topology: Topology
) -> Diagnosis:
    """Return a diagnosis that blames the links that have become slower.

    `before` and `after` give, for each pair of nodes, the seconds that the same exchange of
    messages took earlier and takes now.
    """
    ratios = {pair: after[pair] / before[pair] for pair in after if pair in before}
    if not ratios:
        return Diagnosis()
    worst = max(ratios.values())
    if worst < SLOWER:
        return Diagnosis()
    bad = {pair: ratio for pair, ratio in ratios.items() if ratio >= max(SLOWER, worst**0.5)}
    # A pair that is neither good nor bad may have been timed at a busy moment, so it is ignored.
    good = [way for pair in ratios if ratios[pair] < SLOWER for way in (pair, pair[::-1])]
    found = {}
    for link in _common_links(bad, good, topology):
        found[link] = max(
            ratio for pair, ratio in bad.items() if link in route_links(topology, *pair)
        )
    return Diagnosis.of_slow_links(found)
