"""This module computes a speedup together with the range of values that noise allows.

One case counts as faster than another only if that whole range is above 1. Tables derive the range
from the confidence interval of each row's median. `arb tune` derives it from several launches of
both cases. `arb compare` judges hundreds of cases at once, so it also corrects for their number;
see `significance.py`.
"""

from collections.abc import Sequence
from statistics import median
from typing import Any, NamedTuple

import numpy as np

_ROUNDING = 1e-9  # simulated times that differ by less than this share are equal


class Median(NamedTuple):
    """This is a median time with its 95% interval, as numbers or arrays. An unknown end is NaN."""

    time: Any
    low: Any
    high: Any


class Speedup(NamedTuple):
    """This is a speedup, `ratio`, with the lowest and highest values that noise allows.

    A ratio above 1 means that a case is faster than the case it is compared with. The fields are
    numbers or arrays.
    """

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
        """Return the median of several launches' speedups, with their quartiles as the range."""
        ordered, outer = sorted(ratios), outer_launches(len(ratios))
        return Speedup(median(ordered), ordered[outer], ordered[-1 - outer])

    @property
    def is_faster(self) -> Any:
        return self.low > 1 + _ROUNDING


def outer_launches(count: int) -> int:
    """Return how many of `count` launches lie below their lower quartile, and may be outliers."""
    return (count - 1) // 4
