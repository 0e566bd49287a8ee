"""The speedup of a rule over all modes, types and operators, and whether it is worth having."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import NamedTuple

from allreduce_bench.bench.results.speedup import Speedup

WORTHWHILE = 1.05  # the least gain that earns a rule
TOLERABLE = 0.97  # the least ratio that such a rule may have in any one mode, or at any one size
_HARMFUL = 0.9


class LaunchGain(NamedTuple):
    """The gain in one launch, and the factor by which its samples leave that gain uncertain."""

    ratio: float
    doubt: float = 1.0


@dataclass(frozen=True)
class Gain:
    """The default's time over an algorithm's time.

    This is a geometric mean over the modes, types and operators.
    """

    ratio: float
    low: float  # with `high`, the interval that the launches agree on
    high: float
    worst: float  # the lowest ratio of any one mode, type and operator

    @staticmethod
    def of(groups: Iterable[Sequence[LaunchGain]]) -> "Gain | None":
        """Combine launches into a gain. `groups` has a list for each mode, type and operator."""
        if not (speedups := [_speedup(launches) for launches in groups if launches]):
            return None
        middle, low, high = map(geometric_mean, zip(*speedups))
        return Gain(middle, low, high, worst=min(speedups).ratio)

    @property
    def wins(self) -> bool:
        """Return whether the gain is large, certain and even enough to earn a rule."""
        speedup = Speedup(self.ratio, self.low, self.high)
        return self.ratio >= WORTHWHILE and speedup.is_faster and self.worst >= TOLERABLE

    @property
    def harms(self) -> bool:
        return self.ratio < _HARMFUL and self.high < TOLERABLE


def _speedup(launches: Sequence[LaunchGain]) -> Speedup:
    """Return the speedup of these launches, with its interval.

    Launches differ by more than their samples suggest, so the samples set the interval only if
    there is a single launch.
    """
    if len(launches) == 1:
        ((ratio, doubt),) = launches
        return Speedup(ratio, ratio / doubt, ratio * doubt)
    return Speedup.of_launches([launch.ratio for launch in launches])
