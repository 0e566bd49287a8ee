"""Pooling launches of one case, and setting each case against its baseline and its rivals."""

import numpy as np
import pandas as pd

from allreduce_bench.errors import InputError
from allreduce_bench.render import cells
from allreduce_bench.render.frame import numbered
from allreduce_bench.results.row import CASE, CORRECT, SETTING
from allreduce_bench.results.statistics import extreme, pool, standings

LIKE = SETTING + CASE
CONTEST = tuple(column for column in LIKE if column not in ("algo", "plan"))
_TIMES = ("time_us", "ci_low_us", "ci_high_us")


def pooled(frame: pd.DataFrame) -> pd.DataFrame:
    """One row for the launches of a case that agree in every Setting and Case column.

    One wrong launch makes the case wrong. Failed launches stay beside the others, and so does each
    trial of a fault, since its outcome is what was measured.
    """
    like = numbered(frame, LIKE)
    wrong = (frame["status"] == "wrong").to_numpy()
    tainted = (np.bincount(like, wrong)[like] > 0) & frame["status"].isin((*CORRECT, "wrong"))
    trial = (frame["fault"] != "") | (frame["status"] == "recovered")
    keys = {
        "like": like,
        "status": np.where(tainted, -1, frame["status"].cat.codes),
        "trial": np.where(trial, np.arange(len(frame)), -1),
    }
    group = numbered(pd.DataFrame(keys), keys)
    counts = np.bincount(group)
    if len(counts) == len(frame):
        return frame
    result = frame.iloc[np.lexsort((~wrong, group))[np.cumsum(counts) - counts]]
    result = result.reset_index(drop=True)

    def values(column: str) -> np.ndarray:
        return frame[column].to_numpy()

    launches = np.fmax(values("launches"), 1)
    times = [np.nan_to_num(values("time_us"), nan=np.inf), *map(values, _TIMES[1:])]
    # A launch with no time must not move the median of the others.
    timed = np.isfinite(times[0])
    counted = timed | (np.bincount(group, timed)[group] == 0)
    medians = pool(group[counted], *(column[counted] for column in (*times, launches)))
    new = {name: np.where(np.isinf(v), np.nan, v) for name, v in zip(_TIMES, medians)}
    new["launches"] = np.bincount(group, launches)
    new["samples"] = np.bincount(group, values("samples"))
    new["min_us"] = extreme(np.fmin, group, values("min_us"))
    for column in ("max_error", "oversubscribed", "p99_us"):
        new[column] = extreme(np.fmax, group, values(column))
    new["speedup"] = frame["speedup"].groupby(group).median().to_numpy()
    new["algbw_gbs"] = (result["bytes"] / new["time_us"] / 1e3).replace(np.inf, 0).to_numpy()
    new["busbw_gbs"] = (new["algbw_gbs"] * 2 * (1 - 1 / result["ranks"])).to_numpy()
    for column, merged in new.items():
        result[column] = np.where(counts > 1, merged, result[column])
    return result


def ranked_times(frame: pd.DataFrame) -> np.ndarray:
    """Each row's time, or NaN if it may not be set against others."""
    return frame["time_us"].where(frame["status"].isin(CORRECT) & (frame["time_us"] > 0)).to_numpy()


def with_speedups(frame: pd.DataFrame, baseline: str | None = None) -> pd.DataFrame:
    """Speedups from the pooled times. A row whose baseline is not here keeps the one it had."""
    algos = frame["algo"].cat.categories
    if baseline and not (frame["algo"] == baseline).any():
        known = cells.listed(frame["algo"].drop_duplicates(), 12)
        raise InputError(f"--baseline: no row has the algorithm {baseline}; choose from {known}")
    names = frame["baseline"].map(lambda own: baseline or own or "vendor").astype(object)
    wanted, contest = algos.get_indexer(names), numbered(frame, CONTEST)
    time = ranked_times(frame)
    # The same fault spec strikes differently in each trial, so a trial keeps its own speedup.
    keys = contest * len(algos) + frame["algo"].cat.codes.to_numpy()
    by_key = pd.Series(time).groupby(keys).agg(["median", "count"])
    base = by_key.reindex(np.where(wanted < 0, -1, contest * len(algos) + wanted))
    fresh = (base["count"] <= 1).to_numpy() | bool(baseline)
    speedup = np.where(fresh, base["median"].to_numpy() / time, frame["speedup"])
    speedup[np.isnan(time)] = np.nan
    named = names.where(~np.isnan(speedup), "").astype("category")
    return frame.assign(speedup=speedup, baseline=named)


def verdicts(frame: pd.DataFrame, free: tuple[str, ...]) -> np.ndarray:
    """'best', 'tie' or '' for each row, among those that differ in algorithm or `free` columns."""
    contest = numbered(frame, (column for column in CONTEST if column not in free))
    time = np.where(frame["fault"] == "", ranked_times(frame), np.nan)
    return standings(contest, time, *(frame[column].to_numpy() for column in _TIMES[1:]))


def following(frame: pd.DataFrame, versus: tuple[str, ...]) -> tuple[str, ...]:
    """`versus`, and the columns that change only with it, as `backend` does with `library`."""
    if not versus:
        return ()
    rivals = numbered(frame, versus).max()
    movable = (column for column in CONTEST if column not in ("ranks", "bytes", "fault"))
    return (*versus, *(c for c in movable if numbered(frame, (*versus, c)).max() == rivals))
