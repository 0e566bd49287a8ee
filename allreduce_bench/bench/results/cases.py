"""This module pools the launches in a frame, and compares each case with the other algorithms."""

import numpy as np
import pandas as pd

from allreduce_bench.bench.results import rules
from allreduce_bench.bench.results.columns import numbered
from allreduce_bench.bench.results.pooling import pools, precedence
from allreduce_bench.bench.results.row import CONTEST
from allreduce_bench.bench.results.statistics import extreme, pool, standings

_TIMES = ("time_us", "ci_low_us", "ci_high_us")


def what_ran(frame: pd.DataFrame) -> np.ndarray:
    """Return a number for each row that identifies exactly what ran.

    Launches of one case are merged only if their numbers agree. Rows with the same `variant` get
    the same number. Older rows and imported rows have no variant, so they are numbered by the text
    in `plan`. But an older row gets the number of the newer rows that have its case and its `plan`,
    if those newer rows all have one variant.
    """
    variants = frame["variant"].cat.codes.to_numpy(np.int64)
    plans = frame["plan"].cat.codes.to_numpy(np.int64)
    is_newer = (frame["variant"] != "").to_numpy()
    by_words = -1 - plans
    if is_newer.all() or not is_newer.any():
        return np.where(is_newer, variants, by_words)
    same_words = numbered(frame, ("algo", "plan", *CONTEST))
    known = np.where(is_newer, variants, np.nan)
    least = extreme(np.fmin, same_words, known)[same_words]
    most = extreme(np.fmax, same_words, known)[same_words]
    return np.select([is_newer, least == most], [variants, least], by_words).astype(np.int64)


def pooled(frame: pd.DataFrame) -> pd.DataFrame:
    """Return a frame in which repeated launches of one case are merged into one row.

    Launches that ended differently stay apart, as `pooling.py` explains. Rows with a fault are
    never merged, because the survival rate counts each trial.
    """
    severity, missing = rules.severity(frame), rules.lost(frame)
    apart = np.where(rules.struck(frame), np.arange(len(frame)), -1)
    case = numbered(frame, ("algo", *CONTEST), what_ran(frame), apart)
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
    new["algbw_gbs"], new["busbw_gbs"] = rules.bandwidths(result, new["time_us"])
    for column, merged in new.items():
        result[column] = np.where(counts > 1, merged, result[column])
    return result


def with_speedups(frame: pd.DataFrame, baseline: str | None = None) -> pd.DataFrame:
    """Return the frame with each row's speedup computed again from the times in the frame.

    The speedup is over the algorithm `baseline`, or by default over the baseline that the row
    names. In the default case, a row keeps its stored speedup if the frame has no row for its
    baseline, or several rows with a time.
    """
    algos = frame["algo"].cat.categories
    names = frame["baseline"].map(lambda own: baseline or own or "vendor").astype(object)
    wanted = algos.get_indexer(names)
    contest = numbered(frame, CONTEST, rules.lost(frame))
    time = rules.ranked_time(frame)
    # A fault spec can hit different ranks or links in each trial, so a trial keeps its speedup.
    keys = contest * len(algos) + frame["algo"].cat.codes.to_numpy()
    by_key = pd.Series(time).groupby(keys).agg(["median", "count"])
    base = by_key.reindex(np.where(wanted < 0, -1, contest * len(algos) + wanted))
    fresh = (base["count"] <= 1).to_numpy() | bool(baseline)
    speedup = np.where(fresh, base["median"].to_numpy() / time, frame["speedup"])
    speedup[np.isnan(time)] = np.nan
    named = names.where(~np.isnan(speedup), "").astype("category")
    return frame.assign(speedup=speedup, baseline=named)


def verdicts(frame: pd.DataFrame, free: tuple[str, ...]) -> np.ndarray:
    """Return 'best', 'tie' or '' for each row.

    A row is ranked against the rows that differ from it only in the algorithm or in the `free`
    columns.
    """
    contest = numbered(
        frame, (column for column in CONTEST if column not in free), rules.lost(frame)
    )
    time = np.where(rules.struck(frame), np.nan, rules.ranked_time(frame))
    return standings(contest, time, *(frame[column].to_numpy() for column in _TIMES[1:]))


def following(frame: pd.DataFrame, versus: tuple[str, ...]) -> tuple[str, ...]:
    """Return the columns `versus`, followed by each column whose value depends only on them.

    For example, `backend` is added to `library` if each library occurs with only one backend. The
    columns `ranks`, `bytes` and `fault` are never added.
    """
    if not versus:
        return ()
    rivals = numbered(frame, versus).max()
    movable = (column for column in CONTEST if column not in ("ranks", "bytes", "fault"))
    return (*versus, *(c for c in movable if numbered(frame, (*versus, c)).max() == rivals))
