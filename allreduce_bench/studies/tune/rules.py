"""This module chooses the best algorithm at each measured size, and makes tuning rules of these."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from allreduce_bench.bench.vendors.library import LARGEST, Forced, Rule
from allreduce_bench.collectives import ALLREDUCE, Kind
from allreduce_bench.studies.tune.evidence import Evidence
from allreduce_bench.studies.tune.gain import TOLERABLE, WORTHWHILE, Gain
from allreduce_bench.studies.tune.trial import NOT_COMMUTING

Picks = Mapping[int, Forced | None]  # by size, in order; None is the default
# An algorithm may stand in for the default if its worst mode has this share of its mean gain.
_FAIR = 0.85


@dataclass(frozen=True)
class Chooser:
    """This chooses one of the library's algorithms for each size, from the measured speedups."""

    evidence: Evidence
    objection: Callable[[Forced, int], str]  # why an algorithm may get no rule on a rank count
    assume_commutative: bool

    def may_write(self, forced: Forced, ranks: int) -> bool:
        """Return whether it is safe to write a tuning rule for `forced` on this many ranks."""
        reason = self.objection(forced, ranks)
        return not reason or (self.assume_commutative and reason == NOT_COMMUTING)

    def picks(self, ranks: int) -> Picks:
        """Return, for each size, the fastest algorithm that clearly beats the library's default.

        A size with no such algorithm gets None, which keeps the default. But Intel MPI cannot keep
        its default for some sizes once other sizes have tuning rules. For such a library, if any
        size has a winner, every size gets its fastest algorithm that does evenly well in all modes.
        """
        found = self._picks(ranks, lambda gain: gain.wins)
        if any(found.values()) and not self.evidence.library.exact:
            return self._picks(ranks, lambda gain: gain.worst >= _FAIR * gain.ratio)
        return found

    def _picks(self, ranks: int, will_do: Callable[[Gain], bool]) -> Picks:
        """Return, for each size, the fastest allowed algorithm whose speedup passes `will_do`.

        A size with no such algorithm gets None. If the algorithm of the previous size is nearly as
        fast, it is kept, so that there are fewer tuning rules.
        """
        found: dict[int, Forced | None] = {}
        library, last = self.evidence.library, None
        for size in self.evidence.sizes(ranks):
            gains = {f: g.ratio for f, g in self.evidence.standings(ranks, size) if will_do(g)}
            fitting = {f: gain for f, gain in gains.items() if library.fits_a_rule(f)}
            gains = fitting or gains
            best = next((forced for forced in gains if self.may_write(forced, ranks)), None)
            stays = best and last and last in gains and gains[last] >= TOLERABLE * gains[best]
            if size > LARGEST:
                last = None
            elif not stays:
                last = best
            found[size] = last
        return found

    def throughout(self) -> Forced | None:
        """Return one algorithm that is good at all measured sizes, or None if there is none.

        This is for NCCL, whose variables cannot choose by size. The algorithm must have no
        parameter set, and be safe for every call. It must beat the default at some size, and at no
        size be clearly slower than the default or another algorithm.
        """
        tables = [
            dict(self.evidence.standings(ranks, size))
            for ranks in self.evidence.raced
            for size in self.evidence.sizes(ranks)
        ]

        def keeps_up(forced: Forced, table: Mapping[Forced, Gain]) -> bool:
            rivals = [
                gain.ratio / WORTHWHILE
                for other, gain in table.items()
                if other.name != forced.name
            ]
            return forced in table and table[forced].ratio >= max([TOLERABLE, *rivals])

        for forced in self.evidence.specs:
            plain = not any(value for _, value in forced.values)
            if (
                plain
                and self.evidence.library.suits_every_call(forced)
                and all(keeps_up(forced, t) for t in tables)
                and any(t[forced].wins for t in tables)
            ):
                return forced
        return None


def rules_from(
    picks: Picks, ranks: int, hosts: int, collective: Kind = ALLREDUCE
) -> Iterator[Rule]:
    """Yield a tuning rule for each series of consecutive sizes that have the same algorithm.

    `picks` gives the algorithm at each measured size. A rule ends just before the next rule starts.
    If the next size keeps the default, or there is no next size, the rule ends at its own last
    measured size.
    """
    runs = [(f, list(sizes)) for f, sizes in itertools.groupby(picks, picks.__getitem__)]
    for (forced, sizes), (following, later) in itertools.pairwise([*runs, (None, [])]):
        if forced:
            last = later[0] - 1 if following else sizes[-1]
            yield Rule(ranks, hosts, sizes[0], last, forced, collective)


def between(low: int, high: int, size_unit: int) -> int | None:
    """Return a size between `low` and `high` that is a multiple of `size_unit`, or None.

    If `high` is more than twice `low`, the size is near their geometric mean. Otherwise it is near
    their average.
    """
    middle = low << (high // low).bit_length() // 2 if high > 2 * low else (low + high) // 2
    middle -= middle % size_unit
    return middle if low < middle < high else None
