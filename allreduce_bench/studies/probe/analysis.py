"""This module finds the slow host, rank or link from timings of pairs of ranks. It does no I/O."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median, median_high, median_low
from typing import Literal, NamedTuple

from allreduce_bench.studies.probe.rounds import Pair, PairKind
from allreduce_bench.topology.graph import Topology

CONFIRMATIONS = 3
# A pair with at least this `excess` is not healthy enough to rule out a culprit. It counts as slow
# only from an `excess` of 1.
_SUSPICIOUS = 0.5


class Reading(NamedTuple):
    """A reading is the measured delay, overhead and bandwidth between two ranks."""

    delay: float  # seconds that a small message takes, one way
    overhead: float  # the part of `delay` during which the sender can send no other message
    bandwidth: float  # bytes per second

    @property
    def latency(self) -> float:
        return self.delay - self.overhead

    def best(self, other: "Reading") -> "Reading":
        """Combine two readings of one pair, taking the lower times and the higher bandwidth.

        The better figure is the more accurate one, because noise can only slow a pair down.
        """
        delay, overhead = min(self.delay, other.delay), min(self.overhead, other.overhead)
        return Reading(delay, overhead, max(self.bandwidth, other.bandwidth))


Readings = Mapping[Pair, Reading]
Measure = Callable[[list[list[Pair]]], Readings]


@dataclass(frozen=True)
class Limits:
    """These limits say how many times worse than the median a pair of ranks must be to be slow.

    `across` is for the bandwidth between hosts, `inside` is for the bandwidth within a host, and
    `delay` is for the time of a small message.
    """

    across: float = 1.5  # in bandwidth; a link that has fallen back to half its width is caught
    inside: float = 3.0  # caches and sockets alone make a factor of two
    delay: float = 4.0  # a healthy network's far corner is two or three switches further away


class Score(NamedTuple):
    """A score compares the reading of one pair of ranks with the median of similar pairs."""

    reading: Reading
    speed: float  # its bandwidth over the median
    lag: float  # its delay over the median
    excess: float  # 0 at the median and 1 at the nearer limit

    @property
    def slow(self) -> bool:
        return self.excess >= 1


@dataclass(frozen=True)
class Culprit:
    """This is a host, rank, link or path that may explain why some pairs of ranks are slow."""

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
    """Measure the `planned` pairs of ranks. Return their scores, and the causes of slow pairs.

    A pair that looks slow is measured up to `CONFIRMATIONS` more times, and its best figures count.
    So a brief disturbance is not reported as a slow link.
    """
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
    """Return the pairs to measure again, out of the pairs `together` that ran in one round.

    These are the pairs that looked slow (`suspects`), and the other pairs that run between the same
    two hosts as a suspect. The other pairs are needed as load, because a slow network card might be
    fast enough for one pair alone.
    """
    hosts = {pair.hosts for pair in together if pair in suspects and pair.kind.across}
    return [pair for pair in together if pair in suspects or pair.hosts in hosts]


def _references(readings: Readings) -> dict[tuple[PairKind, int], Reading]:
    """Return the reading to expect of a healthy pair of ranks, by the pair's kind and crowd.

    The kind describes the pair's route, and the crowd is the number of pairs that may share its
    network card. The expected reading is the median of the pairs with the same kind and at least
    that crowd.
    """
    return {
        (kind, crowd): typical(
            {p: r for p, r in readings.items() if p.kind == kind and p.crowd >= crowd}
        )
        for kind, crowd in {(pair.kind, pair.crowd) for pair in readings}
    }


def typical(readings: Readings) -> Reading:
    """Return a typical reading: the median, over all ranks, of each rank's median reading.

    A plain median over the pairs would be less robust. Among four ranks, one slow rank is in half
    of the pairs, but it is only a quarter of the ranks.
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
    """Yield a small set of hosts, ranks, links or paths that together explain all slow pairs.

    The candidate that explains the most slow pairs is taken first. A candidate is ruled out if any
    pair that it would slow down is healthy.
    """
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
    """Yield each host, rank, link and path that could be slow, with the pairs that it would slow.

    The order matters: if two candidates explain equally many slow pairs, the earlier one is blamed.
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
