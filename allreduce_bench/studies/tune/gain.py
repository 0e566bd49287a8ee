"""The speedup of a rule over all modes, types and operators, and whether it is worth having."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import NamedTuple

from allreduce_bench.bench.results.speedup import Speedup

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
        if not (speedups := [_speedup(launches) for launches in groups if launches]):
            return None
        middle, low, high = map(geometric_mean, zip(*speedups))
        return Gain(middle, low, high, worst=min(speedups).ratio)

    @property
    def wins(self) -> bool:
        speedup = Speedup(self.ratio, self.low, self.high)
        return self.ratio >= WORTHWHILE and speedup.is_faster and self.worst >= TOLERABLE

    @property
    def harms(self) -> bool:
        return self.ratio < _HARMFUL and self.high < TOLERABLE


def _speedup(launches: Sequence[Launch]) -> Speedup:
    """Launches differ by more than their samples suggest, so samples count only for a lone one."""
    if len(launches) == 1:
        ((ratio, doubt),) = launches
        return Speedup(ratio, ratio / doubt, ratio * doubt)
    return Speedup.of_launches([launch.ratio for launch in launches])
