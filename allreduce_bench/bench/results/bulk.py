"""This module reads large results files quickly, if they are still as arb wrote them.

pandas only splits the lines and reads the decimal numbers. The reader in `csv_file.py` decides what
a cell means and which rows are valid, but is called only once for each distinct value. If anything
is unexpected, the caller falls back to reading the files line by line, which can name the place of
an error.
"""

import io
import shutil
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from allreduce_bench.bench.results.columns import as_column, first_of_each, joined, numbered
from allreduce_bench.bench.results.csv_file import KINDS, LINKED, completed, parse_cell
from allreduce_bench.bench.results.row import COLUMNS

_CHUNK_ROWS = 50_000


def read_in_bulk(paths: Sequence[Path]) -> pd.DataFrame | None:
    """Return the rows of files with arb's own header, or None if they must be read line by line."""
    body, width = io.BytesIO(), 0
    for path in paths:
        with path.open("rb") as stream:
            width = max(width, stream.readline().count(b",") + 1)
            shutil.copyfileobj(stream, body)
            stream.seek(-1, io.SEEK_END)
            if stream.read() != b"\n":
                return None
    body.seek(0)
    try:
        frame = _split(body, COLUMNS[:width])
        for name in COLUMNS[width:]:  # older files lack the last columns
            frame[name] = as_column(name, [parse_cell(name, "")])[np.zeros(len(frame), dtype=int)]
        _complete(frame)
    except (ValueError, pd.errors.ParserWarning):  # our InputError is a ValueError too
        return None
    return frame


def _split(body: io.BytesIO, names: Sequence[str]) -> pd.DataFrame:
    """Parse CSV lines that have no header into a frame with the columns `names`."""
    decimal = [name for name in names if KINDS[name] is float]
    with warnings.catch_warnings():
        warnings.simplefilter("error", pd.errors.ParserWarning)
        chunks = pd.read_csv(
            body,
            names=names,
            index_col=False,
            chunksize=_CHUNK_ROWS,
            # Not "category", for which some versions of pandas read the text 007 as a number.
            dtype={name: float if name in decimal else object for name in names},
            keep_default_na=False,
            na_values={name: [""] for name in decimal},
        )
        parts = [{name: _parsed(name, chunk[name]) for name in names} for chunk in chunks]
    if not parts:
        raise ValueError("no rows")
    return joined(parts)


def _parsed(name: str, raw: pd.Series) -> np.ndarray | pd.Categorical:
    """Check and convert one column of a chunk. Raise ValueError if any cell is invalid."""
    if KINDS[name] is float:
        numbers = raw.to_numpy()
        for extreme in (np.fmin, np.fmax):  # it is enough to check the minimum and the maximum
            parse_cell(name, str(extreme.reduce(numbers, initial=np.nan)))
        return numbers
    codes, distinct = pd.factorize(raw.to_numpy())
    if (codes < 0).any():
        raise ValueError("a line has too few cells")
    return as_column(name, [parse_cell(name, text) for text in distinct])[codes]


def _complete(frame: pd.DataFrame) -> None:
    """Check the frame's rows and fill in missing placements, as `csv_file.completed` does.

    For speed, that function is called only once for each distinct combination of values in the
    `LINKED` columns.
    """
    group = numbered(frame, LINKED)
    distinct = frame[list(LINKED)].iloc[first_of_each(group)].to_dict("records")
    rows = [completed(values) for values in distinct]
    for name in LINKED:
        if any(row[name] != values[name] for row, values in zip(rows, distinct)):
            frame[name] = as_column(name, [row[name] for row in rows])[group]
