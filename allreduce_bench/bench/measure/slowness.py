"""Look for faults that break no call: late ranks and slow links.

A busy machine mimics both for a while, so each suspicion must survive repeated probes.
"""

import itertools
from collections.abc import Collection

import numpy as np

from allreduce_bench.bench.faults.culprits import Diagnosis
from allreduce_bench.bench.faults.diagnosis import SLOWER, late_ranks, slow_links
from allreduce_bench.bench.faults.routes import route_links
from allreduce_bench.bench.faults.wrapper import Injection
from allreduce_bench.bench.measure import pairs
from allreduce_bench.bench.measure.commands import Meeting
from allreduce_bench.bench.measure.contention import Meter
from allreduce_bench.bench.measure.coordinator import Coordinator
from allreduce_bench.topology.graph import Link

MOST_PROBED = 32  # with more nodes than this, slow links are not looked for
# Within a host, a link must be this many times slower, as its speed depends on the cores in use.
_SLOWER_IN_A_HOST = 2.5
_ROUNDS = 6  # a link or rank is blamed only if it is slow in this many probes in a row
_RETAKES = 3  # how often a healthy link of the fabric is probed again if it seems slow
_MEETINGS = 3  # barriers in one probe for late ranks
_ENOUGH = 1.0  # seconds of total lateness that end the probes early; no scheduler explains them
_SCHEDULING = 0.03  # seconds that waiting for a core may add to every exchange of a probe
_LONGER = 8  # times the usual size, for an exchange on the fabric that outlasts such waits
_SLOWER_CALL = 1.25  # a call is slow if it takes this many times the usual time
# A probe interrupts a case after this many slow calls in a row, if they took this long in all.
_LASTING_CALLS, _LASTING_SECONDS = 8, 3.0
_LONGEST_PROBE = 0.5  # seconds that the exchange which measures a slow link's rate may take


class Slowdown:
    """This class watches call times, so that a lasting slowdown is probed before the case ends."""

    def __init__(self, usual: float | None = None) -> None:
        self._usual = usual
        self._slow: list[float] = []  # the seconds of the slow calls since the last usual one

    def has_lasted(self, seconds: float, warm_up: float) -> bool:
        """Record a call's `seconds`, and return whether a probe is due.

        At first, the usual time is `warm_up`, the seconds of a warm-up call. Once a probe is due,
        the median of the slow calls becomes the usual time, so one slowdown causes one probe.
        """
        if seconds < _SLOWER_CALL * (self._usual or warm_up):
            self._slow.clear()
            return False
        self._slow.append(seconds)
        if len(self._slow) < _LASTING_CALLS or sum(self._slow) < _LASTING_SECONDS:
            return False
        self._usual, self._slow = float(np.median(self._slow)), []
        return True


def find_late_ranks(
    coordinator: Coordinator, meter: Meter, injection: Injection, expected: float
) -> Diagnosis:
    """Return the ranks that arrive late at every one of several barriers.

    `injection` only goes to the ranks, so that an imitated delay affects these barriers as it
    affects the calls. The diagnosis does not read it.
    """
    coordinator.prepare([Meeting()], 0, injection, plain=True)
    before, waits, found = meter.read(), [], Diagnosis()
    for _ in range(_ROUNDS):
        waits.append(coordinator.time(0, expected, _MEETINGS).seconds)
        after, seconds = meter.read(), np.concatenate(waits)
        queued = max(after.nodes[n].queued - before.nodes[n].queued for n in after.nodes)
        found = late_ranks(seconds, coordinator.ranks, queued / len(seconds))
        if not found or seconds.max(axis=1).sum() > _ENOUGH:
            break
    return found


class LinkBaseline:
    """A baseline holds the links' speeds at the start of a case, to compare later probes with."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator, self._topology = coordinator, coordinator.topology
        self._size, self._samples = (32 << 10, 4) if coordinator.fabric else (256 << 10, 6)
        topology, nodes = self._topology, coordinator.nodes
        # Only neighbours are probed, unless the topology has switches or helpers.
        direct = len(nodes) == topology.nodes and not topology.helpers
        joined = topology.has_link if direct else topology.reachable
        all_pairs = itertools.combinations(nodes[:MOST_PROBED], 2)
        self._whole = len(nodes) <= MOST_PROBED
        self.doubtful: list[Link] = []  # slow in the last search, but perhaps for want of a core
        self._healthy = self._probe(
            [(a, b) for a, b in all_pairs if a < topology.ranks and joined(a, b)]
        )
        if coordinator.fabric:
            self._retake_disturbed()

    def _retake_disturbed(self) -> None:
        """Probe again each pair that was slower than its stated rate, and keep its best time.

        A busy moment at the start would otherwise hide a link that becomes slow later.
        """
        healthy = self._healthy
        for _ in range(_RETAKES):
            disturbed = [p for p in healthy if healthy[p] >= SLOWER * self._due(p, self._size)]
            for pair, pace in self._probe(disturbed).items():
                healthy[pair] = min(healthy[pair], pace)

    @property
    def seconds_per_byte(self) -> float:
        """Return the median time per byte of the healthy links."""
        return float(np.median(list(self._healthy.values()) or [0.0])) / (2 * self._size)

    def find_slow_links(
        self, injection: Injection, dead: Collection[Link], busy: Meter | None
    ) -> Diagnosis:
        """Probe the pairs again, and return the links that have become slower.

        Only pairs whose routes are unchanged and cross no `dead` link are compared. On a `busy`
        machine, time spent waiting for a core is subtracted, and a link that only this subtraction
        clears is listed in `doubtful`. The emulated fabric's links go on working while their nodes
        wait, so on the fabric a longer exchange decides instead.
        """
        then, now = self._topology, self._coordinator.topology

        def comparable(a: int, b: int) -> bool:
            same = now.reachable(a, b) and now.path(a, b) == then.path(a, b)
            return bool(same) and route_links(now, a, b).isdisjoint(dead)

        suspects = [
            p for p in self._healthy if self._whole and comparable(*p) and comparable(*p[::-1])
        ]
        paces: dict[Link, float] = {}

        def always_slow(wanted: list[Link], excuse: Meter | None) -> list[Link]:
            for _ in range(_ROUNDS):
                for pair, pace in self._probe(wanted, injection.on_links, excuse).items():
                    paces[pair] = min(pace, paces.get(pair, pace))
                wanted = [p for p in wanted if paces[p] >= self._limit(p) * self._healthy[p]]
            return wanted

        def culprits(slow: list[Link]) -> Diagnosis:
            cleared = {pair: self._healthy[pair] for pair in paces}
            return slow_links(self._healthy, cleared | {pair: paces[pair] for pair in slow}, now)

        suspects = always_slow(suspects, None)
        if not self._coordinator.fabric:
            suspected = culprits(suspects)
            found = culprits(always_slow(suspects, busy)) if busy else suspected
            self.doubtful = sorted(suspected.slow.keys() - found.slow.keys())
            return found
        close = [p for p in suspects if paces[p] - self._healthy[p] < _SCHEDULING]
        keeping_up = self._at_their_rates(close, injection.on_links)
        suspects = [p for p in suspects if p not in keeping_up]
        factors = {}
        for link in culprits(suspects).slow:
            crossing = (pair for pair in suspects if link in route_links(now, *pair))
            pair = min(crossing, key=lambda pair: len(now.path(*pair)))
            factors[link] = self._factor(link, pair, paces[pair], injection.on_links)
        return Diagnosis.of_slow_links(factors)

    def _factor(self, link: Link, pair: Link, pace: float, injection: Injection) -> float:
        """Return how many times slower than its stated rate a link of the fabric is.

        The exchange of `pair` crosses the link, and has taken `pace` seconds. So short an exchange
        profits from the link's burst allowance, so it is repeated with longer messages.
        """
        longer = int(np.clip(_LONGEST_PROBE / pace, 1, _LONGER))
        size = longer * self._size
        if longer > 1:
            timed = pairs.time_pairs(
                self._coordinator, [[pair]], size, 2, injection=injection, expected=longer * pace
            )
            pace = self._undelayed(pair, timed[pair], size)
        return max(SLOWER, pace / self._due(link, size))

    def _at_their_rates(self, wanted: list[Link], injection: Injection) -> set[Link]:
        """Return the pairs that exchange long messages about as fast as the topology says."""
        size = _LONGER * self._size
        paces = self._probe(wanted, injection, size=size)
        return {pair for pair in wanted if paces[pair] < SLOWER * self._due(pair, size)}

    def _due(self, pair: Link, size: int) -> float:
        """Return the seconds that `size` bytes need there and back at the slowest link's rate."""
        links = [link[0] // 2 for _, link in self._topology.hops(*pair)]
        return float(2 * size / self._topology.bandwidth[links].min())

    def _undelayed(self, pair: Link, seconds: float, size: int) -> float:
        """Return `seconds` without the emulated latency, which would hide a change of rate."""
        fabric, topology = self._coordinator.fabric, self._topology
        if not fabric or not any(fabric.delays):
            return seconds
        trips = 2 + self._coordinator.setting.backend.notices
        delay = trips * fabric.delays.over(len(topology.path(*pair)) - 1)
        return max(seconds - delay, self._due(pair, size) / 2)

    def _limit(self, pair: Link) -> float:
        """Return the factor by which the exchange of `pair` must slow down to count as slow."""
        first, second = (self._coordinator.setting.processes[node].host for node in pair)
        return SLOWER if self._coordinator.fabric or first != second else _SLOWER_IN_A_HOST

    def _probe(
        self,
        wanted: list[Link],
        injection: Injection | None = None,
        excuse: Meter | None = None,
        size: int = 0,
    ) -> dict[Link, float]:
        """Return the seconds of an exchange for each pair in `wanted`."""
        if not wanted:
            return {}
        size = size or self._size
        found = pairs.time_pairs(
            self._coordinator,
            pairs.rounds(wanted),
            size,
            self._samples,
            injection=injection,
            excuse=excuse,
        )
        return {pair: self._undelayed(pair, seconds, size) for pair, seconds in found.items()}
