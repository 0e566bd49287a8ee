"""This module chooses the pairs of ranks that `arb topo --probe` times, and groups them in rounds.

The pairs of one round run at the same time. Each rank meets only a few partners, so a large cluster
needs about as many rounds as a small one.
"""

import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from allreduce_bench.bench.measure.pairs import rounds
from allreduce_bench.topology.graph import Link, Topology

T = TypeVar("T")
PARTNERS = 4


class PairKind(NamedTuple):
    """This describes the route between two ranks. Pairs of one kind should be equally fast."""

    across: bool  # whether the two ranks are on different hosts
    rated: float  # bytes per second of the slowest link on the route
    hops: int


@dataclass(frozen=True)
class Pair:
    ranks: Link
    hosts: Link  # in ascending order
    links: frozenset[int]  # rows of the topology's links, out and back
    kind: PairKind
    crowd: int  # how many pairs of its round, itself included, may share one network card


def plan_rounds(topology: Topology, hosts: Sequence[int], seed: int) -> list[list[Pair]]:
    """Choose the pairs of ranks to time, and return them in rounds.

    The pairs of one round share no rank and no link of the topology, so they can run at the same
    time. `hosts` gives each rank's host.
    """
    generator = random.Random(seed)
    if topology.crossbar:
        planned = list(_by_host(hosts, generator))
        routes = _routes(topology, itertools.chain(*planned))
    else:
        routes = _routes(topology, _neighbours(topology, generator))
        routes |= _over_other_links(topology, set().union(*routes.values()), generator)
        planned = rounds(routes, lambda ends: [*ends, *(("link", n) for n in routes[ends])])

    def described(together: list[Link]) -> Iterator[Pair]:
        crowds = Counter(hosts[n] for a, b in together if hosts[a] != hosts[b] for n in (a, b))
        for a, b in together:
            route, (one, other) = routes[a, b], sorted((hosts[a], hosts[b]))
            kind = PairKind(one != other, float(topology.bandwidth[route].min()), len(route) // 2)
            crowd = max(crowds[one], crowds[other]) if kind.across else 1
            yield Pair((a, b), (one, other), frozenset(route), kind, crowd)

    return [list(described(together)) for together in planned if together]


def _tournament(members: Sequence[T], generator: random.Random) -> list[list[tuple[T, T]]]:
    """Pair up the members as in a round-robin tournament, and return up to `PARTNERS` rounds.

    Each round is a list of pairs. No member meets the same partner twice.
    """
    members = generator.sample(members, len(members))
    turning = len(members) - 1 + len(members) % 2  # with an even count, the last stays put
    found = []
    for turn in range(min(PARTNERS, turning)):
        seats = [((turn + n) % turning, (turn - n) % turning) for n in range(1, turning // 2 + 1)]
        if turning < len(members):
            seats.append((turn, turning))
        found.append([(members[a], members[b]) for a, b in seats])
    return found


def _within(groups: Iterable[Sequence[int]], generator: random.Random) -> Iterator[list[Link]]:
    """Yield rounds that pair up the ranks within each group, as in a round-robin tournament.

    Each round holds pairs from all groups, so that the groups are timed at the same time.
    """
    tournaments = [_tournament(group, generator) for group in groups]
    for turn in itertools.zip_longest(*tournaments, fillvalue=()):
        yield [(min(ends), max(ends)) for ends in itertools.chain(*turn)]


def _by_host(hosts: Sequence[int], generator: random.Random) -> Iterator[list[Link]]:
    """Yield rounds of pairs of ranks: first within each host, and then between hosts.

    In a round between hosts, the hosts are paired up, and each rank of one host is paired with a
    rank of the other, as far as both have ranks. `hosts` gives each rank's host.
    """
    members = defaultdict(list)
    for rank, host in enumerate(hosts):
        members[host].append(rank)
    groups = list(members.values())
    yield from _within(groups, generator)
    if len(groups) == 2:  # there is no other host to meet, so the ranks change partners
        few, many = sorted(groups, key=len)
        shifts = range(min(PARTNERS, len(many)))
        meetings = [[(few, many[shift:] + many[:shift])] for shift in shifts]
    else:
        meetings = _tournament(groups, generator)
    for turn in meetings:
        yield [(min(ends), max(ends)) for one, other in turn for ends in zip(one, other)]


def _neighbours(topology: Topology, generator: random.Random) -> Iterator[Link]:
    """Yield the pairs of ranks that a link joins, and some of the pairs that one switch joins."""
    attached = defaultdict(list)
    for a, b in topology.links.tolist():
        if b < topology.ranks:
            yield a, b
        elif a < topology.ranks:
            attached[b].append(a)
    yield from itertools.chain(*_within(attached.values(), generator))


def _over_other_links(
    topology: Topology, covered: set[int], generator: random.Random
) -> dict[Link, list[int]]:
    """Choose more pairs of ranks, to measure the links that are not in `covered`.

    Such links usually join two switches. Short routes are preferred, and the aim is `PARTNERS`
    pairs for each link. Return the route of each chosen pair.
    """
    ranks = topology.ranks
    wanted = dict.fromkeys(set(range(len(topology.links))) - covered, PARTNERS)
    distances = [1 << n for n in range((ranks - 1).bit_length())] if wanted else []
    candidates = [(a, a + distance) for distance in distances for a in range(ranks - distance)]
    generator.shuffle(candidates)
    chosen = {}
    for ends, route in sorted(_routes(topology, candidates).items(), key=lambda r: len(r[1])):
        if needy := {link for link in route if wanted.get(link)}:
            chosen[ends] = route
            wanted |= {link: wanted[link] - 1 for link in needy}
    return chosen


def _routes(topology: Topology, pairs: Iterable[Link]) -> dict[Link, list[int]]:
    """Return the links that each pair's messages cross, out and back."""
    routes: dict[Link, list[int]] = {ends: [] for ends in pairs}
    lists, ends = list(routes.values()), np.array(list(routes), np.int64).reshape(-1, 2)
    for src, dst in (ends.T, ends.T[::-1]):
        for indices, directed in topology.hops(src, dst):
            for index, link in zip(indices.tolist(), directed.tolist()):
                lists[index].append(link // 2)
    return routes
