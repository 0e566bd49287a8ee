"""This module computes an algorithm's speedup over the library's default.

It also decides whether the speedup is large enough to justify a tuning rule.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import NamedTuple

from allreduce_bench.bench.results.speedup import Speedup

WORTHWHILE = 1.05  # the least gain that earns a rule
TOLERABLE = 0.97  # the least ratio that such a rule may have in any one mode, or at any one size
_HARMFUL = 0.9


class LaunchGain(NamedTuple):
    """This is a speedup from one launch (`ratio`), with its uncertainty as a factor (`doubt`)."""

    ratio: float
    doubt: float = 1.0


@dataclass(frozen=True)
class Gain:
    """A gain is an algorithm's speedup: the default algorithm's time divided by its own time.

    It is a geometric mean over the measured modes, data types and operators.
    """

    ratio: float
    low: float  # with `high`, the interval that the launches agree on
    high: float
    worst: float  # the lowest ratio of any one mode, type and operator

    @staticmethod
    def of(groups: Iterable[Sequence[LaunchGain]]) -> "Gain | None":
        """Combine the speedups of single launches into one `Gain`. Return None if there are none.

        `groups` holds one list of launches for each combination of mode, data type and operator.
        """
        if not (speedups := [_speedup(launches) for launches in groups if launches]):
            return None
        middle, low, high = map(geometric_mean, zip(*speedups))
        return Gain(middle, low, high, worst=min(speedups).ratio)

    @property
    def wins(self) -> bool:
        """Return whether this speedup justifies a tuning rule.

        It must be at least `WORTHWHILE`, and its whole interval must lie above 1. Also, the ratio
        must be at least `TOLERABLE` for every mode, data type and operator.
        """
        speedup = Speedup(self.ratio, self.low, self.high)
        return self.ratio >= WORTHWHILE and speedup.is_faster and self.worst >= TOLERABLE

    @property
    def harms(self) -> bool:
        return self.ratio < _HARMFUL and self.high < TOLERABLE


def _speedup(launches: Sequence[LaunchGain]) -> Speedup:
    """Return the median speedup of these launches, with an interval for its uncertainty.

    With several launches, the interval is between their quartiles, because launches differ by more
    than their own samples suggest. With one launch, it comes from the samples of that launch.
    """
    if len(launches) == 1:
        ((ratio, doubt),) = launches
        return Speedup(ratio, ratio / doubt, ratio * doubt)
    return Speedup.of_launches([launch.ratio for launch in launches])
