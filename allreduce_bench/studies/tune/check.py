"""This module decides whether proposed tuning rules really beat the library's default.

It compares launches that were started with the rules against launches that were started without
them.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import geometric_mean, median

from allreduce_bench.bench.results.row import Row, grouped
from allreduce_bench.bench.vendors.library import Forced, Rule
from allreduce_bench.plan.registry import VENDOR
from allreduce_bench.results_format import CORRECT
from allreduce_bench.studies.tune.evidence import CHECK, REFERENCE, VARIED, Evidence, spread
from allreduce_bench.studies.tune.gain import TOLERABLE, Gain, LaunchGain
from allreduce_bench.studies.tune.rules import Picks, between

_HOLDS = 1.02  # the least speedup that a rule must show, as a geometric mean over its sizes


@dataclass(frozen=True)
class SizeCheck:
    """This holds the library's time at one size without and with tuning rules, and the speedup."""

    default_us: float
    tuned_us: float
    gain: Gain


@dataclass(frozen=True)
class Check:
    """This evaluates the launches that test the proposed tuning rules for one rank count.

    The launches run alternately without and with the rules. `picks` gives the algorithm that was
    chosen at each measured size, and `rules` gives the same choices as ranges of sizes.
    """

    evidence: Evidence
    ranks: int
    picks: Picks
    rules: Sequence[Rule]

    @property
    def label(self) -> str:
        """Return the value of the `label` column that marks the result rows of this check.

        The label holds a hash of the tuning rules, so that rows that tested other rules are not
        counted.
        """
        words = [f"{self.ranks} {rule.first} {rule.last} {rule.forced}" for rule in self.rules]
        return CHECK + hashlib.sha256(" ".join(words).encode()).hexdigest()[:8]

    @property
    def sizes(self) -> list[int]:
        """Return the message sizes at which the tuning rules must be tested.

        These are the sizes at which the algorithms were compared. Where two neighbouring sizes
        differ by more than a factor of two, a size between them is added, if a rule covers it.
        """
        size_unit = self.evidence.size_unit(self.ranks)
        gaps = (pair for pair in pairwise(self.picks) if pair[1] > 2 * pair[0])
        middles = (size for pair in gaps if (size := between(*pair, size_unit)))
        return sorted({*self.picks, *filter(self.ruled, middles)})

    def ruled(self, size: int) -> Forced | None:
        """Return the algorithm that the rules choose at this size, or None for the default."""
        return next((rule.forced for rule in self.rules if rule.first <= size <= rule.last), None)

    @property
    def rows(self) -> list[Row]:
        return [row for row in self.evidence.checks[self.label] if row.ranks == self.ranks]

    @property
    def broken(self) -> Row | None:
        """Return a row in which the library failed or gave a wrong result with the tuning rules.

        Return None if there is no such row.
        """
        bad = (row for row in self.rows if row.status in ("wrong", "failed") and row.algo == VENDOR)
        return next(filter(self.evidence.ran_under_rules, bad), None)

    def outcomes(self) -> dict[int, SizeCheck]:
        """Return the library's time without and with the tuning rules, and the speedup, by size.

        The two times come from different launches. To cancel changes in the machine's speed, the
        speedup compares each time relative to arb's own `ring` in the same launch.
        """
        found = {}
        rows = (r for r in self.rows if r.algo == REFERENCE and r.speedup and r.status in CORRECT)
        for same in grouped(rows, lambda row: row.bytes):
            pairs = [self._pairs(each) for each in grouped(same, lambda row: row.cells(VARIED))]
            launches = [
                [
                    LaunchGain((a.speedup or 0) / (b.speedup or 0), spread(a) * spread(b))
                    for a, b in each
                ]
                for each in pairs
            ]
            if gain := Gain.of(launches):
                default_us, tuned_us = (
                    geometric_mean(
                        median(_vendor_us(p[side]) for p in each) for each in pairs if each
                    )
                    for side in (0, 1)
                )
                found[same[0].bytes or 0] = SizeCheck(default_us, tuned_us, gain)
        return dict(sorted(found.items()))

    def _pairs(self, rows: Sequence[Row]) -> list[tuple[Row, Row]]:
        """Pair the nth row measured without the tuning rules with the nth row with them."""
        tuned = [row for row in rows if self.evidence.ran_under_rules(row)]
        return list(zip((row for row in rows if row not in tuned), tuned))

    @property
    def is_done(self) -> bool:
        return bool(self.broken) or self.outcomes().keys() >= set(self.picks)

    def upheld(self) -> Picks:
        """Return the algorithm for each size, with None where its tuning rule failed the check.

        None means that the size keeps the library's default. Call this method only when `is_done`
        is true.
        """
        outcomes = self.outcomes()
        if self.broken:
            return dict.fromkeys(self.picks)
        if not self.evidence.library.exact:  # no rule can be taken back alone
            overall = geometric_mean(each.gain.ratio for each in outcomes.values())
            holds = overall >= _HOLDS and not any(each.gain.harms for each in outcomes.values())
            return self.picks if holds else dict.fromkeys(self.picks)
        kept: dict[int, Forced | None] = dict.fromkeys(outcomes)
        for rule in self.rules:
            gains = {
                s: each.gain.ratio for s, each in outcomes.items() if rule.first <= s <= rule.last
            }
            gains = {size: ratio for size, ratio in gains.items() if ratio >= TOLERABLE}
            if gains and geometric_mean(gains.values()) >= _HOLDS:
                kept |= dict.fromkeys(gains, rule.forced)
        return kept


def _vendor_us(reference: Row) -> float:
    """Return the time of the library's collective, in µs, from the launch of the row `reference`.

    `reference` is a row of arb's own `ring`, whose `speedup` is relative to the library's
    collective.
    """
    return (reference.time_us or 0) * (reference.speedup or 0)
