"""A histogram with narrow bins summarizes any number of samples in fixed memory."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.bench.results.row import Row
from allreduce_bench.bench.results.statistics import MIN_FOR_P99
from allreduce_bench.units import format_count, format_time

_LEAST_US = 1e-3  # where the first bin starts
_WIDTH = math.log(1.005)  # each bin starts 0.5% above the bin before
_BINS = 7000  # enough for times of up to two weeks


class Histogram:
    """This is a histogram of times in µs. It starts as the sum of the histograms in `parts`."""

    def __init__(self, parts: Sequence["Histogram"] = ()) -> None:
        self.counts: NDArray[np.int64] = sum(
            (part.counts for part in parts), np.zeros(_BINS, np.int64)
        )
        self.least: float = min((part.least for part in parts), default=math.inf)
        self.most: float = max((part.most for part in parts), default=0.0)

    def __len__(self) -> int:
        return int(self.counts.sum())

    def add(self, times_us: NDArray[np.float64]) -> None:
        bins = np.log(np.maximum(times_us, _LEAST_US) / _LEAST_US) // _WIDTH
        np.add.at(self.counts, np.minimum(bins, _BINS - 1).astype(int), 1)
        self.least, self.most = min(self.least, times_us.min()), max(self.most, times_us.max())

    def quantile(self, share: float) -> float:
        """Return the time that `share` of the samples do not exceed, to within 0.25%."""
        index = np.searchsorted(np.cumsum(self.counts), math.ceil(share * len(self)))
        return float(np.clip(_LEAST_US * math.exp((index + 0.5) * _WIDTH), self.least, self.most))

    def tail(self, nines: int) -> float | None:
        """Return the 99th percentile if `nines` is 2, the 99.9th if it is 3, and so on.

        Return None if there are too few samples for that percentile.
        """
        enough = len(self) >= MIN_FOR_P99 * 10 ** (nines - 2)
        return self.quantile(1 - 10**-nines) if enough else None

    def onto(self, row: Row) -> Row:
        """Return a copy of `row` with the count, minimum and tail percentiles of this histogram.

        The row keeps its median, which was computed from only some of the samples.
        """
        tails = {
            "p99": self.tail(2),
            "p99.9": self.tail(3),
            "p99.99": self.tail(4),
            "worst": self.most,
        }
        listed = ", ".join(f"{name} {format_time(us / 1e6)}" for name, us in tails.items() if us)
        whole = replace(row, samples=len(self), min_us=float(self.least), p99_us=self.tail(2))
        return whole.noted(f"of {format_count(len(self), 'sample')}: {listed}")
