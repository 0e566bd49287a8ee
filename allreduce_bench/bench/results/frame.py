"""This module loads rows into a pandas frame. `columns.py` says how the frame stores its cells."""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pandas as pd

from allreduce_bench.bench.results.bulk import read_in_bulk
from allreduce_bench.bench.results.columns import as_column, joined, numbered
from allreduce_bench.bench.results.csv_file import KINDS, has_header
from allreduce_bench.bench.results.folder import older_environment
from allreduce_bench.bench.results.importers.log import Hints
from allreduce_bench.bench.results.row import COLUMNS, HEADERS, LIKE, Row
from allreduce_bench.bench.results.sources import Source, read_source
from allreduce_bench.bench.results.tuning import Select, tuning_cell
from allreduce_bench.errors import InputError
from allreduce_bench.tables import Tell

_BATCH_BYTES = 32 << 20  # small files are read together, until they hold this much


def load(sources: Sequence[Source], hints: Hints, select: Select, tell: Tell) -> pd.DataFrame:
    """Return the rows of all the given files as one frame.

    A row that appears twice, for example in a copy of a run folder, is kept only once.
    """
    parts = []
    for batch, is_ours in _batches(sources):
        frame = read_in_bulk([source.path for source in batch]) if is_ours else None
        if frame is None:
            frame = from_rows(row for source in batch for row in read_source(source, hints, tell))
        if len(frame):
            parts.append(dict(frame.items()))
    frame = joined(parts) if parts else from_rows([])
    _add_older_tuning(frame, sources, select, tell)
    return _without_copies(frame, tell)


def from_rows(rows: Iterable[Row]) -> pd.DataFrame:
    columns = list(zip(*map(operator.attrgetter(*COLUMNS), rows))) or [()] * len(COLUMNS)
    return pd.DataFrame(dict(zip(COLUMNS, map(as_column, COLUMNS, columns))), copy=False)


def to_rows(frame: pd.DataFrame) -> list[Row]:
    def column(name: str) -> list[Any]:
        kind, values = KINDS[name], frame[name].tolist()
        if kind is str:
            return values
        return [None if math.isnan(value) else kind(value) for value in values]

    return [Row(**dict(zip(COLUMNS, values))) for values in zip(*map(column, COLUMNS))]


def _batches(sources: Sequence[Source]) -> Iterator[tuple[list[Source], bool]]:
    """Yield the files in order, as pairs of a batch of files and a flag.

    The flag is true if the batch's files begin with the header that arb writes, so that they can be
    read in bulk. Any other file is yielded alone.
    """
    batch: list[Source] = []
    held = 0
    for source in sources:
        is_ours = has_header(source.path, *HEADERS)
        if batch and (not is_ours or held > _BATCH_BYTES):
            yield batch, True
            batch, held = [], 0
        if is_ours:
            batch.append(source)
            held += source.path.stat().st_size
        else:
            yield [source], False
    if batch:
        yield batch, True


def _without_copies(frame: pd.DataFrame, tell: Tell) -> pd.DataFrame:
    """Drop the rows that repeat an earlier row of the same run, and tell the user how many."""
    again = (frame["run"] != "") & frame["case"].notna() & frame.duplicated(["run", "case"])
    if again.any():
        _refuse_pools_beside_their_runs(frame[(frame["run"] != "") & frame["case"].notna()])
        again &= frame.duplicated(["run", "case", *LIKE, "status", "time_us"])
    if not again.any():
        return frame
    tell(f"rows that were given twice count once: {again.sum():,}")
    return frame[~again].reset_index(drop=True)


def _refuse_pools_beside_their_runs(frame: pd.DataFrame) -> None:
    """Raise InputError if a run is given both by itself and merged into an exported row.

    This shows as two rows with the same `run` and `case`, but different numbers of launches. A
    merged row keeps the `run` and `case` of one of its launches, and does not name its other runs.
    So there is no way to tell which launches would be counted twice.
    """
    case = ["run", "case", *LIKE]
    is_pool = frame.duplicated(case) & ~frame.duplicated([*case, "launches"])
    if is_pool.any():
        raise InputError(
            f"the run {frame['run'][is_pool].iloc[0]} is given both alone and pooled with other "
            "launches, so launches would count twice; name the runs or their export, not both"
        )


def _add_older_tuning(
    frame: pd.DataFrame, sources: Sequence[Source], select: Select, tell: Tell
) -> None:
    """Fill in `tuning` for files that lack the column, from the run.json beside them."""
    environments: dict[str, dict[str, str]] = {}
    for source in sources:
        try:
            environments |= older_environment(source.path)
        except InputError as error:
            tell(f"the tuning of {source.path} is unknown: {error}")
    if environments:
        columns = ["run", "backend", "tuning"]
        cells = [
            tuning or tuning_cell(select(backend, environments.get(run, {})))
            for run, backend, tuning in frame[columns].drop_duplicates().to_numpy()
        ]
        frame["tuning"] = as_column("tuning", cells)[numbered(frame, columns)]
