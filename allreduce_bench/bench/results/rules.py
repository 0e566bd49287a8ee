"""These rules derive values from a row's cells. Each works on one `Row` or on a whole frame.

Given a `Row`, a rule returns a plain value. Given a pandas frame of rows, it returns one value for
each row. A number that does not apply is NaN in both.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from allreduce_bench.collectives import COLLECTIVES, busbw
from allreduce_bench.results_format import CORRECT, STATUSES

Rows = Any  # a Row, or a DataFrame with its columns; `arb run` must not have to import pandas
Values = Any  # one value, or an array of them

_SEVERITIES = {status: index for index, status in enumerate(STATUSES)}


def severity(rows: Rows) -> Values:
    """Return the status as a number, which is higher for a worse one."""
    return _looked_up(rows.status, _SEVERITIES)


def lost(rows: Rows) -> Values:
    """Return how many ranks were lost to faults, and so are missing from the row's figures."""
    ranks, survivors = _number(rows.ranks), _number(rows.survivors)
    return _where((ranks > 0) & (survivors > 0), ranks - survivors, 0)


def struck(rows: Rows) -> Values:
    """Return whether a fault was injected, or a real one was recovered from."""
    return (rows.fault != "") | (rows.status == "recovered")


def is_trial(rows: Rows) -> Values:
    """Return whether the case ran with an injected fault. An unsupported case did not run."""
    return (rows.fault != "") & (rows.status != "unsupported")


def ranked_time(rows: Rows) -> Values:
    """Return the time for comparisons, or NaN if there is none or the result was not correct."""
    time = _number(rows.time_us)
    return _where(_is_in(rows.status, CORRECT) & (time > 0), time, math.nan)


def over_bound(rows: Rows) -> Values:
    """Return the time of a correct result divided by its lower bound."""
    return _over(ranked_time(rows), _number(rows.bound_us))


def slowdown(rows: Rows) -> Values:
    """Return the time of a correct result after a fault, divided by its time before."""
    return _over(ranked_time(rows), _number(rows.healthy_us))


# These figures have no column, but `--metric` can name them.
DERIVED = {"over_bound": over_bound, "slowdown": slowdown}


def bandwidths(rows: Rows, time_us: Values, ranks: int | None = None) -> tuple[Values, Values]:
    """Return algbw and busbw at these times, in 10⁹ bytes per second, as nccl-tests defines them.

    `ranks` is how many ranks took part, for a row that does not record its survivors yet. A row
    with groups always uses its full rank count. A replay has no busbw.
    """
    algbw = _number(rows.bytes) / _where(time_us == 0, math.inf, time_us) / 1e3
    whole = _number(rows.ranks)
    taking_part = _where(rows.groups != "", whole, ranks or whole - lost(rows))
    taking_part = _where((taking_part > 0) & (rows.workload == ""), taking_part, math.nan)
    halves = _looked_up(rows.collective, {name: kind.halves for name, kind in COLLECTIVES.items()})
    return algbw, busbw(algbw, taking_part, halves)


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
