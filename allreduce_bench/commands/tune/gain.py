"""How much faster one thing is than another, and whether that is more than noise."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import geometric_mean, median
from typing import NamedTuple

WORTHWHILE = 1.05  # the least gain that earns a rule
TOLERABLE = 0.97  # and what it may then lose, in one mode or at one size
_HARMFUL = 0.9


class Launch(NamedTuple):
    """The gain in one launch, and how far its own samples leave that open, as a factor."""

    ratio: float
    doubt: float = 1.0


@dataclass(frozen=True)
class Gain:
    """The other's time over this one's, in geometric mean over modes, types and operators."""

    ratio: float
    low: float  # what the launches agree on
    high: float
    worst: float  # of the modes, types and operators

    @staticmethod
    def of(groups: Iterable[Sequence[Launch]]) -> "Gain | None":
        """`groups` holds the launches of each mode, type and operator."""
        if not (spreads := [_spread(launches) for launches in groups if launches]):
            return None
        middle, low, high = map(geometric_mean, zip(*spreads))
        return Gain(middle, low, high, worst=min(spreads)[0])

    @property
    def wins(self) -> bool:
        return self.ratio >= WORTHWHILE and self.low > 1 and self.worst >= TOLERABLE

    @property
    def harms(self) -> bool:
        return self.ratio < _HARMFUL and self.high < TOLERABLE


def _spread(launches: Sequence[Launch]) -> tuple[float, float, float]:
    """Launches differ by more than their samples suggest, so those count only if there is one."""
    if len(launches) == 1:
        ((ratio, doubt),) = launches
        return ratio, ratio / doubt, ratio * doubt
    ratios, outer = sorted(launch.ratio for launch in launches), (len(launches) - 1) // 4
    return median(ratios), ratios[outer], ratios[-1 - outer]
