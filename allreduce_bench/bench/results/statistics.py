"""This module computes medians with confidence intervals, merges launches and ranks times.

Times are skewed, so nothing here assumes a distribution. The functions that take arrays handle many
groups at once: `group[i]` is the number of element i's group, from 0. NaN means "no value".
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from allreduce_bench.bench.results import rules
from allreduce_bench.bench.results.row import Row
from allreduce_bench.bench.results.speedup import Median, Speedup

MIN_FOR_INTERVAL = 6  # below this, even the whole range covers the median under 95% of the time
MIN_FOR_P99 = 299  # below this, even the maximum is not a 95% upper bound on the 99th percentile


@dataclass(frozen=True)
class Summary:
    """These are the statistics of some samples. `low` and `high` are the median's 95% interval."""

    median: float
    low: float | None
    high: float | None
    minimum: float
    p99: float | None
    count: int


@functools.cache
def outside(count: int) -> int:
    """Return how many of `count` sorted values lie below the 95% interval of their median.

    Return -1 if there are too few values for an interval.
    """
    ways = np.cumsum(np.log(np.arange(count, 0, -1) / np.arange(1, count + 1)))
    chance = np.exp(np.append(0.0, ways) - count * math.log(2))
    return int(np.searchsorted(np.cumsum(chance), 0.025, side="right")) - 1


def summarize(times_us: ArrayLike) -> Summary:
    """Return the median of one or more samples, with its 95% order-statistic interval."""
    times = np.sort(np.asarray(times_us, dtype=float))
    count = len(times)
    skip = outside(count)
    return Summary(
        median=float(times[(count - 1) // 2] + times[count // 2]) / 2,
        low=float(times[skip]) if skip >= 0 else None,
        high=float(times[-1 - skip]) if skip >= 0 else None,
        minimum=float(times[0]),
        p99=float(times[math.ceil(0.99 * count) - 1]) if count >= MIN_FOR_P99 else None,
        count=count,
    )


def extreme(which: np.ufunc, group: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return each group's minimum if `which` is `np.fmin`, or its maximum if it is `np.fmax`."""
    result = np.full(group.max(initial=-1) + 1, np.nan)
    which.at(result, group, values)
    return result


def pool(
    group: np.ndarray, median: np.ndarray, low: np.ndarray, high: np.ndarray, weight: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Merge the medians in each group, and return (median, low, high) with one entry per group.

    The merged median is the weighted median of the group's medians, where `weight` says how many
    launches each median stands for. `low` and `high` are the ends of an interval. Six medians or
    more give a 95% order-statistic interval. With fewer, the interval covers all the medians and
    also the middle median's own interval.
    """
    counts = np.bincount(group)
    ends = np.cumsum(counts)
    starts = ends - counts
    order = np.lexsort((median, group))
    ordered = median[order]
    reached = np.cumsum(weight[order])
    half = reached[ends - 1] - np.bincount(group, weight) / 2
    below = np.searchsorted(reached, half, "left")
    above = np.searchsorted(reached, half, "right")
    middle = (ordered[below] + ordered[above]) / 2
    distinct, position = np.unique(counts, return_inverse=True)
    skip = np.array([outside(int(count)) for count in distinct], dtype=int)[position]
    inner = np.maximum(skip, 0)
    first, last = ordered[starts + inner], ordered[ends - 1 - inner]
    lowest, highest = low[order[below]], high[order[above]]
    lower = np.where(skip >= 0, np.fmin(first, middle), np.fmin(first, lowest))
    upper = np.where(skip >= 0, np.fmax(last, middle), np.fmax(last, highest))
    unknown = (lower == upper) & np.isnan(lowest)
    return middle, np.where(unknown, np.nan, lower), np.where(unknown, np.nan, upper)


def standings(group: np.ndarray, time: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return 'best', 'tie' or '' for each time, compared with the other times in its group.

    `low` and `high` are the ends of each time's interval. The fastest time is 'best' if its
    interval overlaps no other. Otherwise the fastest time and all times whose intervals overlap its
    interval are 'tie'. Slower times get '', and so does a time that is alone in its group.
    """
    least = extreme(np.fmin, group, time)[group]
    reach = extreme(np.fmax, group, np.where(time == least, high, np.nan))[group]
    lead = Speedup.of_intervals(Median(least, np.nan, reach), Median(time, low, high))
    leading = ~np.isnan(time) & ~lead.is_faster
    contested = np.bincount(group, ~np.isnan(time))[group] > 1
    alone = np.bincount(group, leading)[group] == 1
    return np.where(leading & contested, np.where(alone, "best", "tie"), "")


def timed(row: Row, launches: Sequence[Sequence[float]]) -> Row:
    """Return a copy of `row` with its median time, interval, bandwidths and sample count set.

    `launches` holds a list of samples, in µs, for each launch.
    """
    launches = [samples for samples in launches if len(samples)]
    if not launches:
        return row
    each = np.array([(s.median, s.low, s.high) for s in map(summarize, launches)], dtype=float)
    pooled = pool(np.zeros(len(each), int), each[:, 0], each[:, 1], each[:, 2], np.ones(len(each)))
    time, low, high = (float(values[0]) for values in pooled)
    whole = summarize(np.concatenate(launches))
    return replace(
        row.at(time),
        launches=len(launches),
        samples=whole.count,
        ci_low_us=None if math.isnan(low) else low,
        ci_high_us=None if math.isnan(high) else high,
        min_us=whole.minimum,
        p99_us=whole.p99,
    )


def ranked_time(row: Row | None) -> float | None:
    """Return the row's time, or None if the row has no time or its result was not correct."""
    time = rules.ranked_time(row) if row else math.nan
    return None if math.isnan(time) else time


def median_of(row: Row) -> Median:
    """Return the row's median time with its interval. Unknown values are NaN."""
    return Median(*np.array([ranked_time(row), row.ci_low_us, row.ci_high_us], dtype=float))


def median_trial(trials: Sequence[Row]) -> Row:
    """Return the row with the median time. Of two middle rows, return the slower one."""
    return sorted(trials, key=lambda row: row.time_us or 0)[len(trials) // 2]


def compared(row: Row, baseline: Row | None) -> Row:
    """Return `row` with its speedup over `baseline`.

    The speedup is empty unless both rows are correct, have a time, and lost the same number of
    ranks.
    """
    own, other = ranked_time(row), ranked_time(baseline)
    if not (baseline and own and other) or row.lost != baseline.lost:
        return replace(row, baseline="", speedup=None)
    return replace(row, baseline=baseline.algo, speedup=other / own)
