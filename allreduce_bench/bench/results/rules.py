"""These functions derive values, such as the bandwidth or the slowdown, from a row's columns.

Given a `Row`, a function returns a plain value. Given a pandas frame of rows, it returns one value
for each row. A number that does not apply is NaN in both forms.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from allreduce_bench.collectives import COLLECTIVES
from allreduce_bench.results_format import CORRECT, STATUSES

Rows = Any  # a Row, or a DataFrame with its columns; `arb run` must not have to import pandas
Values = Any  # one value, or an array of them

_SEVERITIES = {status: index for index, status in enumerate(STATUSES)}


def severity(rows: Rows) -> Values:
    """Return the row's status as a number, from 0 for `ok` up to the highest for `wrong`."""
    return _looked_up(rows.status, _SEVERITIES)


def lost(rows: Rows) -> Values:
    """Return how many ranks were lost to faults, and so are missing from the row's figures."""
    ranks, survivors = _number(rows.ranks), _number(rows.survivors)
    return _where((ranks > 0) & (survivors > 0), ranks - survivors, 0)


def struck(rows: Rows) -> Values:
    """Return whether the row has an injected fault, or its run recovered from a real fault."""
    return (rows.fault != "") | (rows.status == "recovered")


def is_trial(rows: Rows) -> Values:
    """Return whether the case ran with an injected fault. An unsupported case did not run."""
    return (rows.fault != "") & (rows.status != "unsupported")


def ranked_time(rows: Rows) -> Values:
    """Return the row's time, or NaN if the row has no time or its result was not correct."""
    time = _number(rows.time_us)
    return _where(_is_in(rows.status, CORRECT) & (time > 0), time, math.nan)


def over_bound(rows: Rows) -> Values:
    """Return the row's time divided by its lower bound, or NaN if the result was not correct."""
    return _over(ranked_time(rows), _number(rows.bound_us))


def slowdown(rows: Rows) -> Values:
    """Return the time after a fault divided by the time before the fault.

    The value is NaN if the result was not correct.
    """
    return _over(ranked_time(rows), _number(rows.healthy_us))


# These figures have no column, but `--metric` can name them.
DERIVED = {"over_bound": over_bound, "slowdown": slowdown}


def bandwidths(rows: Rows, time_us: Values, ranks: int | None = None) -> tuple[Values, Values]:
    """Return algbw and busbw for the rows' sizes and the times `time_us`.

    Both are in 10⁹ bytes per second, as nccl-tests defines them. busbw depends on how many ranks
    took part: `ranks` if it is given, or else the ranks that survived. A row that ran in several
    groups of ranks always uses its own `ranks` column. A replay of an application's calls has no
    busbw, and a barrier has neither bandwidth.
    """
    algbw = _number(rows.bytes) / _where(time_us == 0, math.inf, time_us) / 1e3
    whole = _number(rows.ranks)
    taking_part = _where(rows.groups != "", whole, ranks or whole - lost(rows))
    taking_part = _where((taking_part > 0) & (rows.workload == ""), taking_part, math.nan)
    factor = math.nan
    for name, kind in COLLECTIVES.items():
        factor = _where(rows.collective == name, kind.busbw_factor(taking_part), factor)
        if not kind.has_data:
            algbw = _where(rows.collective == name, math.nan, algbw)
    return algbw, algbw * factor


def _over(time: Values, other: Values) -> Values:
    return time / _where(other > 0, other, math.nan)


def _number(cells: Values) -> Values:
    return math.nan if cells is None else cells


def _where(condition: Values, if_true: Values, if_false: Values) -> Values:
    """Do what `np.where` does, but return a plain value for a plain condition."""
    if isinstance(condition, bool | np.bool_):
        return if_true if condition else if_false
    return np.where(condition, if_true, if_false)


def _is_in(cells: Values, words: Collection[str]) -> Values:
    return cells in words if isinstance(cells, str) else cells.isin(words)


def _looked_up(cells: Values, numbers: Mapping[str, int]) -> Values:
    """Return the number that `numbers` has for each text cell, or NaN if it has none."""
    if isinstance(cells, str):
        return numbers.get(cells, math.nan)
    return np.array([numbers.get(word, math.nan) for word in cells.cat.categories])[cells.cat.codes]
