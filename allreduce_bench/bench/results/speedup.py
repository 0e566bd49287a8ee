"""The one rule for "is it faster": only if the whole range that noise allows says so.

Tables and `arb tune` differ in what they know of the noise. A table has the interval of each row's
median. A race has several launches of each pair. `arb compare` judges hundreds of cases at once,
so it also corrects for their number; see `significance.py`.
"""

from collections.abc import Sequence
from statistics import median
from typing import Any, NamedTuple

import numpy as np

_ROUNDING = 1e-9  # simulated times that differ by less than this share are equal


class Median(NamedTuple):
    """A median time and its 95% interval, as numbers or arrays. An unknown end is NaN."""

    time: Any
    low: Any
    high: Any


class Speedup(NamedTuple):
    """The other's time over this one's, and the range that noise allows. Numbers or arrays."""

    ratio: Any
    low: Any
    high: Any

    @staticmethod
    def of_intervals(own: Median, other: Median) -> "Speedup":
        """Return the speedup of `own` over `other`. A time with no interval counts as exact."""
        with np.errstate(divide="ignore"):
            return Speedup(
                other.time / own.time,
                np.fmin(other.time, other.low) / np.fmax(own.time, own.high),
                np.fmax(other.time, other.high) / np.fmin(own.time, own.low),
            )

    @staticmethod
    def of_launches(ratios: Sequence[float]) -> "Speedup":
        """Return the median of several launches' speedups. The range leaves out the outer ones."""
        ordered, outer = sorted(ratios), outer_launches(len(ratios))
        return Speedup(median(ordered), ordered[outer], ordered[-1 - outer])

    @property
    def is_faster(self) -> Any:
        return self.low > 1 + _ROUNDING


def outer_launches(count: int) -> int:
    """Return how many of `count` launches lie below their lower quartile, and may be flukes."""
    return (count - 1) // 4
