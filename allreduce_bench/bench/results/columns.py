"""This module builds the columns of a DataFrame of result rows, and groups its rows.

In such a frame, text columns are categorical. All other columns hold floats, with NaN for an empty
cell.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from allreduce_bench.bench.results.csv_file import KINDS
from allreduce_bench.bench.results.row import COLUMNS

TEXT = [column for column in COLUMNS if KINDS[column] is str]


def as_column(name: str, values: Sequence[Any] | np.ndarray) -> np.ndarray | pd.Categorical:
    """Return the values as a categorical if `name` is a text column, or else as floats."""
    if name not in TEXT:
        return np.array(values, dtype=float)
    codes, distinct = pd.factorize(np.array(values, dtype=object))
    return pd.Categorical.from_codes(codes, pd.Index(distinct, dtype=object))


def joined(parts: Sequence[dict[str, Any]]) -> pd.DataFrame:
    """Concatenate the rows of several parts into one frame.

    Each part is a dict of columns by name. The dicts may be emptied on the way, to free memory.
    """
    if len(parts) == 1:
        return pd.DataFrame(parts[0], copy=False)
    columns = {}
    for name in list(parts[0]):
        join = pd.api.types.union_categoricals if name in TEXT else np.concatenate
        columns[name] = join([part.pop(name) for part in parts])
    return pd.DataFrame(columns, copy=False)


def numbered(frame: pd.DataFrame, columns: Iterable[str], *more: np.ndarray) -> np.ndarray:
    """Return a group number for each row. Rows that agree in `columns` and `more` share a number.

    The numbers count from 0, in order of first appearance.
    """
    group = np.zeros(len(frame), dtype=np.int64)
    for cells in (*(frame[column] for column in columns), *more):
        if isinstance(cells.dtype, pd.CategoricalDtype) and len(cells.dtype.categories) == 1:
            continue
        codes, values = pd.factorize(cells, use_na_sentinel=False)
        if len(values) > 1:
            group = pd.factorize(group * len(values) + codes)[0]
    return group


def first_of_each(group: np.ndarray) -> np.ndarray:
    """Return the index of each group's first row, given the numbers that `numbered` returned."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(group), prepend=-1))
