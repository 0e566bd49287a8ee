"""This module exports result rows for other programs, as CSV or JSON.

A tidy CSV has one line for each result, like results.csv. A wide CSV has one line for each setting
and size, and one column for each algorithm. Each export yields its text a part at a time.
"""

import json
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from allreduce_bench.bench.results.cases import verdicts
from allreduce_bench.bench.results.columns import first_of_each, numbered
from allreduce_bench.bench.results.csv_file import KINDS
from allreduce_bench.bench.results.row import COLUMNS, CONTEST
from allreduce_bench.bench.results.rules import DERIVED, lost
from allreduce_bench.errors import InputError
from allreduce_bench.render.grouping import Grouping
from allreduce_bench.results_format import CORRECT
from allreduce_bench.tables import cell, line

MAX_WIDE_CELLS = 10_000_000
_CHUNK = 50_000


def tidy_csv(frame: pd.DataFrame) -> Iterator[str]:
    """Yield the rows as CSV text, with the columns of results.csv."""
    return _csv(frame[list(COLUMNS)])


def wide_csv(frame: pd.DataFrame, grouping: Grouping, metric: str) -> Iterator[str]:
    """Yield CSV text with a line per setting and size, and a column of `metric` per algorithm.

    A cell is empty if the result was not correct, or if ranks were lost although no fault was
    injected. For several trials of one fault, the cell holds their median.
    """
    shared = [column for column in CONTEST if column not in grouping.free]
    contest, rival = numbered(frame, shared), numbered(frame, ("algo", *grouping.versus))
    if (contest.max() + 1) * (rival.max() + 1) > MAX_WIDE_CELLS:
        raise InputError(f"--wide is limited to {MAX_WIDE_CELLS:,} cells; narrow with --where")
    whole = (frame["fault"] != "") | (lost(frame) == 0)
    values = DERIVED[metric](frame) if metric in DERIVED else frame[metric]
    values = pd.Series(values, frame.index).where(frame["status"].isin(CORRECT) & whole)
    wide = values.groupby([contest, rival]).median().unstack()
    firsts = frame.iloc[first_of_each(rival)]
    wide.columns = [f"{grouping.name(row)} {metric}" for row in firsts.itertuples()]
    left = frame[shared].iloc[first_of_each(contest)].reset_index(drop=True)
    return _csv(pd.concat([left, wide], axis=1))


def as_json(frame: pd.DataFrame, grouping: Grouping) -> Iterator[str]:
    """Yield the text of a JSON array that has an object for each row.

    An object has the row's columns, and a `verdict` of "best", "tie" or null. An empty cell is
    null.
    """

    def member(name: str, value: Any) -> str:
        empty = value == "" or (isinstance(value, float) and not math.isfinite(value))
        return f'"{name}": ' + ("null" if empty else json.dumps(value))

    frame = frame[list(COLUMNS)].assign(verdict=pd.Categorical(verdicts(frame, grouping.free)))
    yield "["
    for index, records in enumerate(_records(frame, member)):
        yield ",\n{" if index else "\n{"
        yield "},\n{".join(map(", ".join, records)) + "}"
    yield "\n]\n"


def _csv(frame: pd.DataFrame) -> Iterator[str]:
    def field(name: str, value: Any) -> str:
        return line([value])[:-1] if isinstance(value, str) and value else cell(value)

    yield line(frame.columns)
    for records in _records(frame, field):
        yield "\n".join(map(",".join, records)) + "\n"


def _records(
    frame: pd.DataFrame, spell: Callable[[str, Any], str]
) -> Iterator[Iterator[tuple[str, ...]]]:
    """Yield the frame in chunks, with each row as a tuple of strings.

    `spell(column, value)` formats a cell. For speed, it is called only once for each distinct value
    in a chunk's column.
    """
    for start in range(0, len(frame), _CHUNK):
        columns = []
        for name, values in frame.iloc[start : start + _CHUNK].items():
            codes, distinct = pd.factorize(values, use_na_sentinel=False)
            plain = distinct.tolist()
            if (kind := KINDS.get(name)) in (int, bool):
                plain = [value if math.isnan(value) else kind(value) for value in plain]
            spelled = np.array([spell(name, value) for value in plain], dtype=object)
            columns.append(spelled[codes].tolist())
        yield zip(*columns)
