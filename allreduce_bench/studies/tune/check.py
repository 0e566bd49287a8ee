"""Checks proposed rules against the library's default, in launches that start with the rules."""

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

_HOLDS = 1.02  # the least that a rule must gain, over all of its sizes


@dataclass(frozen=True)
class SizeCheck:
    """The times without and with the rules at one size, and the gain."""

    default_us: float
    tuned_us: float
    gain: Gain


@dataclass(frozen=True)
class Check:
    """The check of the rules for one rank count."""

    evidence: Evidence
    ranks: int
    picks: Picks
    rules: Sequence[Rule]

    @property
    def label(self) -> str:
        """Return the label of the check's rows.

        It holds a hash of the rules, so that the rows are never taken for a check of other rules.
        """
        words = [f"{self.ranks} {rule.first} {rule.last} {rule.forced}" for rule in self.rules]
        return CHECK + hashlib.sha256(" ".join(words).encode()).hexdigest()[:8]

    @property
    def sizes(self) -> list[int]:
        """Return the race's sizes, plus one in the middle of each wide gap that a rule covers."""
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
        """Return a row that was wrong or failed under the rules, if there is one."""
        bad = (row for row in self.rows if row.status in ("wrong", "failed") and row.algo == VENDOR)
        return next(filter(self.evidence.ran_under_rules, bad), None)

    def outcomes(self) -> dict[int, SizeCheck]:
        """Return the gain at each size, from `vendor`'s time relative to the reference's."""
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
        """Pair each default launch with the tuned launch that followed it."""
        tuned = [row for row in rows if self.evidence.ran_under_rules(row)]
        return list(zip((row for row in rows if row not in tuned), tuned))

    @property
    def is_done(self) -> bool:
        return bool(self.broken) or self.outcomes().keys() >= set(self.picks)

    def upheld(self) -> Picks:
        """Return the picks that passed the check, by size. Call this only once `is_done`."""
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
    """Return `vendor`'s time in the launch in which this row of the reference was measured."""
    return (reference.time_us or 0) * (reference.speedup or 0)
