"""Any number of samples in fixed memory: how many fall into each of some narrow bins."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.bench.results.row import Row
from allreduce_bench.bench.results.statistics import MIN_FOR_P99
from allreduce_bench.units import format_count, format_time

_LEAST_US, _WIDTH, _BINS = 1e-3, math.log(1.005), 7000  # up to two weeks


class Tally:
    def __init__(self, parts: Sequence["Tally"] = ()) -> None:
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
        """To within a quarter of a percent."""
        index = np.searchsorted(np.cumsum(self.counts), math.ceil(share * len(self)))
        return float(np.clip(_LEAST_US * math.exp((index + 0.5) * _WIDTH), self.least, self.most))

    def tail(self, nines: int) -> float | None:
        """p99 for two nines, and so on; None with too few samples to bound it."""
        enough = len(self) >= MIN_FOR_P99 * 10 ** (nines - 2)
        return self.quantile(1 - 10**-nines) if enough else None

    def onto(self, row: Row) -> Row:
        """`row`, whose median is of some of these samples, with the figures of all."""
        tails = {f"p{100 - 10 ** (2 - n):g}": self.tail(n) for n in (2, 3, 4)} | {
            "worst": self.most
        }
        listed = ", ".join(f"{name} {format_time(us / 1e6)}" for name, us in tails.items() if us)
        whole = replace(row, samples=len(self), min_us=float(self.least), p99_us=self.tail(2))
        return whole.noted(f"of {format_count(len(self), 'sample')}: {listed}")
