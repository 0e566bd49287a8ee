"""This module decides which of many differences between two runs are larger than noise.

The tests count launches, not samples, because two launches of one program differ by more than their
samples suggest. A *level* is the logarithm of a launch's median time, so a difference of levels
stands for a ratio of times.

The test in `speedup.py` is simpler, but is not enough here. It judges one pair of cases that ran in
the same launches. Here the two runs share no launch, and a false alarm in any one of the many cases
would fail a user's CI job.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from allreduce_bench.bench.results.speedup import outer_launches

ALPHA = 0.02  # the chance that noise alone shows any slowdown in a whole comparison
ASSUMED_NOISE = 0.05  # the deviation between launches, where nothing was launched twice
_BORROWED = 6  # the weight, in degrees of freedom, of all cases' median variance in a case's test


@dataclass(frozen=True)
class Side:
    """This summarizes the launches of one case in either the old or the new results.

    The fields describe levels. A level is the logarithm of a launch's median time.
    """

    centre: float  # the median of the launches' levels
    launches: int
    squares: float = 0.0  # the sum of the levels' squared deviations from their mean
    error: float = 0.0  # a lone launch's variance, from its own samples
    lead: float = 0.0  # how far the lower quartile of the launches lies below the centre
    skew: float = 0.0  # how far the mean of the levels lies above the centre
    exact: bool = False  # whether the times are simulated, and so have no noise


@dataclass(frozen=True)
class Difference:
    """This is how one case changed from the old results to the new results.

    `change` is the logarithm of the new time divided by the old time, so above 0 means slower.
    """

    change: float
    error: float  # the standard error of the change
    beyond_noise: bool


def side(levels: Sequence[float]) -> Side:
    """Return the median and the spread of `levels`, the log times of one case's launches.

    A launch that other work disturbed is slower, sometimes a thousandfold, and its deviation would
    hide any real change. So the slowest quarter of the levels are lowered to the slowest of the
    remaining levels (winsorizing). As in Yuen's test, the spread is scaled up to make up for this,
    and the lowered launches give no degree of freedom.
    """
    count = len(levels)
    kept = _kept(count)
    capped = np.minimum(levels, sorted(levels)[kept - 1])
    scale = count * (count - 1) / (kept * (kept - 1)) if kept > 1 else 1
    centre = statistics.median(levels)
    return Side(
        centre,
        count,
        float(capped.var()) * count * scale,
        lead=centre - sorted(levels)[outer_launches(count)],
        skew=float(capped.mean()) - centre,
    )


def _kept(launches: int) -> int:
    """Return how many launches are left when the slowest quarter are set aside as outliers."""
    return launches - launches // 4


def t_tail(t: float, freedom: int) -> float:
    """Return the probability that Student's t with `freedom` degrees of freedom exceeds `t`."""
    from scipy.special import stdtr  # only `arb compare` should pay for this import

    return float(stdtr(min(freedom, 200), -t))


def holm(chances: Sequence[float], alpha: float) -> list[bool]:
    """Return which p-values in `chances` are significant by the Holm-Bonferroni method.

    The probability that any of them is called significant by mistake is at most `alpha`.
    """
    rejected = [False] * len(chances)
    for done, index in enumerate(sorted(range(len(chances)), key=chances.__getitem__)):
        if chances[index] > alpha / (len(chances) - done):
            break
        rejected[index] = True
    return rejected


def differences(pairs: Sequence[tuple[Side, Side]]) -> list[Difference]:
    """Return the change of each case, given its old and new launches, and whether it is noise.

    Each case gets a t-test, which is corrected for the number of cases. A few launches give a poor
    estimate of the variance, so each case's variance is averaged with the median variance of all
    cases.
    """
    freedoms = [old.launches + new.launches - 2 for old, new in pairs]
    known = [
        ((old.squares + new.squares) / freedom, freedom)
        for (old, new), freedom in zip(pairs, freedoms)
        if freedom and not old.exact
    ]
    typical = statistics.median(v for v, _ in known) if known else ASSUMED_NOISE**2
    changes, errors, chances = [], [], []
    for (old, new), own in zip(pairs, freedoms):
        borrowed = min(_BORROWED, sum(f for _, f in known) - own) if known else 200
        freedom = max(own + borrowed, 1)
        variance = (old.squares + new.squares + borrowed * typical) / freedom
        error = math.sqrt(variance * (1 / old.launches + 1 / new.launches) + old.error + new.error)
        if old.exact:
            error = 0.0
        change = new.centre - old.centre
        changes.append(change)
        errors.append(error)
        # A real slowdown also slows the fastest launches. A short load on the machine does not.
        if abs(change) <= (new if change > 0 else old).lead + 1e-6:
            chances.append(1.0)
        elif error:
            # `error` is the standard error of the means. On a machine that switches between two
            # speeds the medians move further than the means, so test the smaller change.
            shown = min(abs(change), math.copysign(1, change) * (change + new.skew - old.skew))
            share = (_kept(old.launches) + _kept(new.launches) - 2) / own if own else 1
            chances.append(t_tail(shown / error, round(freedom * share)))
        else:
            chances.append(0.0)
    return list(map(Difference, changes, errors, holm(chances, ALPHA)))
