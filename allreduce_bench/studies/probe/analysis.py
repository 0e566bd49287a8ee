"""Finds what is slow (a host, a rank or a link) from the readings of pairs. It does no I/O."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median, median_high, median_low
from typing import Literal, NamedTuple

from allreduce_bench.studies.probe.rounds import Pair, PairKind
from allreduce_bench.topology.graph import Topology

CONFIRMATIONS = 3
# A pair that is this far towards a limit supports a suspicion, but does not start one.
_SUSPICIOUS = 0.5


class Reading(NamedTuple):
    delay: float  # seconds that a small message takes, one way
    overhead: float  # the part of `delay` during which the sender can send no other message
    bandwidth: float  # bytes per second

    @property
    def latency(self) -> float:
        return self.delay - self.overhead

    def best(self, other: "Reading") -> "Reading":
        """Return the better of each figure, since noise only ever slows a pair down."""
        delay, overhead = min(self.delay, other.delay), min(self.overhead, other.overhead)
        return Reading(delay, overhead, max(self.bandwidth, other.bandwidth))


Readings = Mapping[Pair, Reading]
Measure = Callable[[list[list[Pair]]], Readings]


@dataclass(frozen=True)
class Limits:
    """How many times worse than the median a pair must be to count as an outlier."""

    across: float = 1.5  # in bandwidth; a link that has fallen back to half its width is caught
    inside: float = 3.0  # caches and sockets alone make a factor of two
    delay: float = 4.0  # a healthy network's far corner is two or three switches further away


class Score(NamedTuple):
    """A pair's reading, compared with the median of the pairs of its kind."""

    reading: Reading
    speed: float  # its bandwidth over the median
    lag: float  # its delay over the median
    excess: float  # 0 at the median and 1 at the nearer limit

    @property
    def slow(self) -> bool:
        return self.excess >= 1


@dataclass(frozen=True)
class Culprit:
    what: Literal["host", "rank", "link", "hosts", "ranks"]  # the last two: the path between them
    where: tuple[int, ...]  # its number, or its two ends
    pairs: tuple[Pair, ...]  # the evidence


@dataclass(frozen=True)
class ProbeFindings:
    scores: Mapping[Pair, Score]
    culprits: tuple[Culprit, ...]
    cleared: int  # pairs that looked slow at first, but not when measured again

    def summary(self, pairs: Iterable[Pair]) -> Score:
        """Return a score that holds the medians of these pairs' scores."""
        readings, *ratios = zip(*(self.scores[pair] for pair in pairs))
        return Score(Reading(*map(median, zip(*readings))), *map(median, ratios))


def investigate(
    topology: Topology, planned: list[list[Pair]], measure: Measure, limits: Limits
) -> ProbeFindings:
    """Measure every pair, then the slow ones again until they are cleared or confirmed."""
    readings = dict(measure(planned))
    typical = _references(readings)  # only once, since later rounds have fewer pairs competing

    def scored() -> dict[Pair, Score]:
        return {p: _score(p, r, typical[p.kind, p.crowd], limits) for p, r in readings.items()}

    suspects = slow = {pair for pair, score in scored().items() if score.slow}
    for _ in range(CONFIRMATIONS):
        if again := [kept for together in planned if (kept := _with_rivals(slow, together))]:
            readings |= {pair: new.best(readings[pair]) for pair, new in measure(again).items()}
            slow = {pair for pair, score in scored().items() if score.slow}
    scores = scored()
    return ProbeFindings(scores, tuple(_blame(topology, scores)), len(suspects - slow))


def _with_rivals(suspects: set[Pair], together: list[Pair]) -> list[Pair]:
    """Return a round's suspects, and the other pairs that run between the same hosts.

    A slow network card might be fast enough for one pair alone.
    """
    hosts = {pair.hosts for pair in together if pair in suspects and pair.kind.across}
    return [pair for pair in together if pair in suspects or pair.hosts in hosts]


def _references(readings: Readings) -> dict[tuple[PairKind, int], Reading]:
    """Return the reading to expect for each kind and crowd.

    A pair should do no worse than the pairs of its kind that have as many competitors or more.
    """
    return {
        (kind, crowd): typical(
            {p: r for p, r in readings.items() if p.kind == kind and p.crowd >= crowd}
        )
        for kind, crowd in {(pair.kind, pair.crowd) for pair in readings}
    }


def typical(readings: Readings) -> Reading:
    """Return the median, over the ranks, of each rank's median reading.

    One slow rank spoils half the pairs among four, but it is only one of the ranks.
    """

    def middle(some: Sequence[Reading]) -> Reading:
        delays, overheads, bandwidths = zip(*some)
        return Reading(median_low(delays), median_low(overheads), median_high(bandwidths))

    by_rank = defaultdict(list)
    for pair, reading in readings.items():
        for rank in pair.ranks:
            by_rank[rank].append(reading)
    return middle([middle(own) for own in by_rank.values()])


def _score(pair: Pair, reading: Reading, usual: Reading, limits: Limits) -> Score:
    speed, lag = reading.bandwidth / usual.bandwidth, reading.delay / usual.delay
    limit = limits.across if pair.kind.across else limits.inside
    return Score(reading, speed, lag, max(-math.log(speed, limit), math.log(lag, limits.delay)))


def _blame(topology: Topology, scores: Mapping[Pair, Score]) -> Iterator[Culprit]:
    """Yield few parts that together explain the slow pairs. One healthy pair clears a part."""
    unexplained = {pair for pair, score in scores.items() if score.slow}
    suspects = [
        part
        for part in _parts(topology, scores)
        if all(scores[pair].excess >= _SUSPICIOUS for pair in part.pairs)
    ]
    while unexplained:
        culprit = max(suspects, key=lambda part: len(unexplained.intersection(part.pairs)))
        unexplained.difference_update(culprit.pairs)
        yield culprit


def _parts(topology: Topology, pairs: Iterable[Pair]) -> Iterator[Culprit]:
    """Yield each part that could be slow, with the pairs that it would slow.

    The order matters: in a tie, the earlier part is blamed.
    """
    # A network card slows only the pairs across hosts, and memory perhaps only those inside.
    hosts, ranks = defaultdict(list), defaultdict(list)
    links, paths = defaultdict(list), defaultdict(list)
    pairs = list(pairs)
    several = any(pair.kind.across for pair in pairs)
    for pair in pairs:
        for scope in (None, pair.kind.across):
            if several:
                for host in set(pair.hosts):
                    hosts[host, scope].append(pair)
            for rank in pair.ranks:
                ranks[rank, scope].append(pair)
        if not topology.crossbar:
            for link in pair.links:
                links[link].append(pair)
        if pair.kind.across:
            paths[pair.hosts].append(pair)
    # It takes two partners to tell a slow end from a slow way between two ends.
    for (host, scope), own in hosts.items():
        if scope is False or len({pair.hosts for pair in own}) > 1:
            yield Culprit("host", (host,), tuple(own))
    yield from (Culprit("rank", key[:1], tuple(own)) for key, own in ranks.items() if len(own) > 1)
    for link, own in links.items():
        if len(own) > 1 or len(own[0].links) == 1:
            yield Culprit("link", tuple(topology.links[link].tolist()), tuple(own))
    yield from (Culprit("hosts", ends, tuple(own)) for ends, own in paths.items())
    yield from (Culprit("ranks", pair.ranks, (pair,)) for pair in pairs)
