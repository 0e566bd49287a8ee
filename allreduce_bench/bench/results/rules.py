"""What follows from a row's cells. Each rule is written once, for one `Row` or for a whole frame.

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
    """Return how many ranks are missing from the figures."""
    ranks, survivors = _number(rows.ranks), _number(rows.survivors)
    return _where((ranks > 0) & (survivors > 0), ranks - survivors, 0)


def struck(rows: Rows) -> Values:
    """Return whether a fault was injected, or a real one was recovered from."""
    return (rows.fault != "") | (rows.status == "recovered")


def is_trial(rows: Rows) -> Values:
    """Return whether the case met an injected fault. A case that could not run met none."""
    return (rows.fault != "") & (rows.status != "unsupported")


def ranked_time(rows: Rows) -> Values:
    """Return the time if it may be set against others. A wrong result is never ranked."""
    time = _number(rows.time_us)
    return _where(_is_in(rows.status, CORRECT) & (time > 0), time, math.nan)


def bandwidths(rows: Rows, time_us: Values, ranks: int | None = None) -> tuple[Values, Values]:
    """Return algbw and busbw at these times, in 10⁹ bytes per second, as nccl-tests defines them.

    `ranks` is how many took part, if the row does not say so yet. Groups count as whole, and a
    replay has no busbw.
    """
    algbw = _number(rows.bytes) / _where(time_us == 0, math.inf, time_us) / 1e3
    whole = _number(rows.ranks)
    taking_part = _where(rows.groups != "", whole, ranks or whole - lost(rows))
    taking_part = _where((taking_part > 0) & (rows.workload == ""), taking_part, math.nan)
    halves = _looked_up(rows.collective, {name: kind.halves for name, kind in COLLECTIVES.items()})
    return algbw, busbw(algbw, taking_part, halves)


def _number(cells: Values) -> Values:
    return math.nan if cells is None else cells


def _where(condition: Values, if_true: Values, if_false: Values) -> Values:
    if isinstance(condition, bool | np.bool_):
        return if_true if condition else if_false
    return np.where(condition, if_true, if_false)


def _is_in(cells: Values, words: Collection[str]) -> Values:
    return cells in words if isinstance(cells, str) else cells.isin(words)


def _looked_up(cells: Values, numbers: Mapping[str, int]) -> Values:
    if isinstance(cells, str):
        return numbers.get(cells, math.nan)
    return np.array([numbers.get(word, math.nan) for word in cells.cat.categories])[cells.cat.codes]
