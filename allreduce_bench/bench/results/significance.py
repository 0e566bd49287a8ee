"""Which of many differences are more than noise.

The unit is the launch, not the sample: two launches of one program differ by more than their
samples suggest. A level is the logarithm of a launch's median, so that a difference is a ratio.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from allreduce_bench.bench.results.speedup import outer_launches

ALPHA = 0.02  # the chance that noise alone shows any slowdown in a whole comparison
ASSUMED_NOISE = 0.05  # the deviation between launches, where nothing was launched twice
_BORROWED = 6  # degrees of freedom that a case takes from the other cases


@dataclass(frozen=True)
class Side:
    """The launches of one case, on the old or the new side of a comparison."""

    centre: float
    launches: int
    squares: float = 0.0  # of the launches' levels about their mean
    error: float = 0.0  # a lone launch's variance, from its own samples
    lead: float = 0.0  # how far the lower quartile of the launches lies below the centre
    skew: float = 0.0  # how far their mean lies above it
    exact: bool = False  # simulated


@dataclass(frozen=True)
class Difference:
    change: float
    error: float  # its standard error
    beyond_noise: bool


def side(levels: Sequence[float]) -> Side:
    """Sum up the levels of one case's launches.

    A disturbed launch is only ever slower, sometimes a thousandfold, and would hide any change.
    So the slowest quarter count as the slowest of the rest. As in Yuen's test, the spread is
    scaled up to make good the loss, and those launches give no degree of freedom.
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
    return launches - launches // 4


def t_tail(t: float, freedom: int) -> float:
    """Return the chance that Student's t exceeds `t`, by its finite series."""
    freedom = min(freedom, 200)
    angle = math.atan(t / math.sqrt(freedom))
    odd = freedom % 2
    term, total = math.cos(angle) if odd else 1.0, 0.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    inside = math.sin(angle) * total
    return (1 - (2 / math.pi * (angle + inside) if odd else inside)) / 2


def holm(chances: Sequence[float], alpha: float) -> list[bool]:
    """Return which tests reject, such that any false rejection has at most the chance `alpha`."""
    rejected = [False] * len(chances)
    for done, index in enumerate(sorted(range(len(chances)), key=chances.__getitem__)):
        if chances[index] > alpha / (len(chances) - done):
            break
        rejected[index] = True
    return rejected


def differences(pairs: Sequence[tuple[Side, Side]]) -> list[Difference]:
    """Make a t-test for each pair, corrected for their number.

    A few launches give a poor variance, so each case's is drawn towards the typical case's.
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
        error, change = 0.0 if old.exact else error, new.centre - old.centre
        changes.append(change)
        errors.append(error)
        # A true slowdown also slows the fast launches; a busy spell spares some.
        if abs(change) <= (new if change > 0 else old).lead + 1e-6:
            chances.append(1.0)
        elif error:
            # The error is the means'. Medians jump further, where a machine has two paces.
            shown = min(abs(change), math.copysign(1, change) * (change + new.skew - old.skew))
            share = (_kept(old.launches) + _kept(new.launches) - 2) / own if own else 1
            chances.append(t_tail(shown / error, round(freedom * share)))
        else:
            chances.append(0.0)
    return list(map(Difference, changes, errors, holm(chances, ALPHA)))
