"""A frame's cases: their launches pooled, and each set against its baseline and its rivals."""

import numpy as np
import pandas as pd

from allreduce_bench.bench.results.frame import lost, numbered
from allreduce_bench.bench.results.pooling import pools, precedence
from allreduce_bench.bench.results.row import CONTEST, LIKE
from allreduce_bench.bench.results.statistics import extreme, pool, standings
from allreduce_bench.collectives import COLLECTIVES, busbw
from allreduce_bench.results_format import CORRECT, STATUSES

_TIMES = ("time_us", "ci_low_us", "ci_high_us")


def struck(frame: pd.DataFrame) -> np.ndarray:
    """Each row's `Row.struck`."""
    return ((frame["fault"] != "") | (frame["status"] == "recovered")).to_numpy()


def pooled(frame: pd.DataFrame) -> pd.DataFrame:
    """A row for each pool. Rows that a fault struck stay apart: survival counts each of them."""
    status = frame["status"].cat
    severity, missing = pd.Index(STATUSES).get_indexer(status.categories)[status.codes], lost(frame)
    case = numbered(frame, LIKE, np.where(struck(frame), np.arange(len(frame)), -1))
    group = pd.factorize(pools(case, severity, missing))[0]
    counts = np.bincount(group)
    if len(counts) == len(frame):
        return frame
    order = precedence(severity, missing, (frame["note"] != "").to_numpy())
    result = frame.iloc[order[np.unique(group[order], return_index=True)[1]]].reset_index(drop=True)

    def values(column: str) -> np.ndarray:
        return frame[column].to_numpy()

    launches = np.fmax(values("launches"), 1)
    times = [np.nan_to_num(values("time_us"), nan=np.inf), *map(values, _TIMES[1:])]
    # A launch with no time must not move the median of the others.
    timed = np.isfinite(times[0])
    counted = timed | (np.bincount(group, timed)[group] == 0)
    medians = pool(group[counted], *(column[counted] for column in (*times, launches)))
    new = {name: np.where(np.isinf(v), np.nan, v) for name, v in zip(_TIMES, medians)}
    for column, each in (("launches", launches), ("samples", values("samples"))):
        total = np.bincount(group, np.where(timed, each, 0))
        new[column] = np.where(total > 0, total, np.nan)
    new["min_us"] = extreme(np.fmin, group, values("min_us"))
    for column in ("max_error", "oversubscribed", "p99_us"):
        new[column] = extreme(np.fmax, group, values(column))
    new["speedup"] = frame["speedup"].groupby(group).median().to_numpy()
    new["algbw_gbs"] = (result["bytes"] / new["time_us"] / 1e3).replace(np.inf, 0).to_numpy()
    halves = result["collective"].map({n: kind.halves for n, kind in COLLECTIVES.items()})
    halves = halves.astype(float).where(result["workload"] == "")
    taking_part = result["ranks"] - lost(result) * (result["groups"] == "")
    new["busbw_gbs"] = busbw(new["algbw_gbs"], taking_part, halves)
    for column, merged in new.items():
        result[column] = np.where(counts > 1, merged, result[column])
    return result


def ranked_times(frame: pd.DataFrame) -> np.ndarray:
    """Each row's time, or NaN if it may not be set against others."""
    return frame["time_us"].where(frame["status"].isin(CORRECT) & (frame["time_us"] > 0)).to_numpy()


def with_speedups(frame: pd.DataFrame, baseline: str | None = None) -> pd.DataFrame:
    """Speedups from the pooled times. A row whose baseline is not here keeps the one it had."""
    algos = frame["algo"].cat.categories
    names = frame["baseline"].map(lambda own: baseline or own or "vendor").astype(object)
    wanted, contest = algos.get_indexer(names), numbered(frame, CONTEST, lost(frame))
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
    contest = numbered(frame, (column for column in CONTEST if column not in free), lost(frame))
    time = np.where(struck(frame), np.nan, ranked_times(frame))
    return standings(contest, time, *(frame[column].to_numpy() for column in _TIMES[1:]))


def following(frame: pd.DataFrame, versus: tuple[str, ...]) -> tuple[str, ...]:
    """`versus`, and the columns that change only with it, as `backend` does with `library`."""
    if not versus:
        return ()
    rivals = numbered(frame, versus).max()
    movable = (column for column in CONTEST if column not in ("ranks", "bytes", "fault"))
    return (*versus, *(c for c in movable if numbered(frame, (*versus, c)).max() == rivals))
