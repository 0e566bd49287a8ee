"""Rows as a pandas frame: text columns are categories, all others floats with NaN for empty."""

import io
import operator
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from allreduce_bench.bench.results.csv_file import KINDS, has_header, parse_cell
from allreduce_bench.bench.results.folder import older_environment
from allreduce_bench.bench.results.importers.log import Hints
from allreduce_bench.bench.results.row import COLUMNS, HEADERS, LIKE, Row
from allreduce_bench.bench.results.sources import Source, read_source
from allreduce_bench.bench.results.tuning import Select, tuning_cell
from allreduce_bench.collectives import IN_PLACE
from allreduce_bench.errors import InputError
from allreduce_bench.results_format import FORMAT
from allreduce_bench.tables import Tell

TEXT = [column for column in COLUMNS if KINDS[column] is str]
_BATCH_BYTES = 32 << 20
_CHUNK_ROWS = 50_000


def load(sources: Sequence[Source], hints: Hints, select: Select, tell: Tell) -> pd.DataFrame:
    """Every row of every source. A row that was given twice, as in a copied folder, counts once."""
    batch: list[Source] = []
    frames, held = [], 0
    for source in [*sources, None]:
        ours = source is not None and has_header(source.path, *HEADERS)
        if batch and (not ours or held > _BATCH_BYTES):
            frame = _read_at_once(batch)
            frames.append(_read_each(batch, hints, tell) if frame is None else frame)
            batch, held = [], 0
        if source and ours:
            batch.append(source)
            held += source.path.stat().st_size
        elif source:
            frames.append(_read_each([source], hints, tell))
    frame = _joined(frames)
    _add_older_tuning(frame, sources, select, tell)
    named = (frame["run"] != "") & frame["case"].notna()
    again = named & frame.duplicated(["run", "case"])
    if again.any():
        again &= frame.duplicated(["run", "case", *LIKE, "status", "time_us"])
    if again.any():
        tell(f"rows that were given twice count once: {again.sum():,}")
        frame = frame[~again].reset_index(drop=True)
    return frame


def from_rows(rows: Iterable[Row]) -> pd.DataFrame:
    columns = list(zip(*map(operator.attrgetter(*COLUMNS), rows))) or [()] * len(COLUMNS)
    return pd.DataFrame(dict(zip(COLUMNS, map(_column, COLUMNS, columns))), copy=False)


def to_rows(frame: pd.DataFrame) -> list[Row]:
    def column(name: str) -> list[Any]:
        kind, values = KINDS[name], frame[name].tolist()
        return values if kind is str else [None if v != v else kind(v) for v in values]

    return [Row(**dict(zip(COLUMNS, values))) for values in zip(*map(column, COLUMNS))]


def numbered(frame: pd.DataFrame, columns: Iterable[str], *more: np.ndarray) -> np.ndarray:
    """A number for each row, equal where `columns` and `more` agree, in order of appearance."""
    group = np.zeros(len(frame), dtype=np.int64)
    for cells in (*(frame[column] for column in columns), *more):
        codes, values = pd.factorize(cells, use_na_sentinel=False)
        if len(values) > 1:
            group = pd.factorize(group * len(values) + codes)[0]
    return group


def lost(frame: pd.DataFrame) -> np.ndarray:
    """Each row's `Row.lost`."""
    known = (frame["ranks"] > 0) & (frame["survivors"] > 0)
    return np.where(known, frame["ranks"] - frame["survivors"], 0)


def _add_older_tuning(
    frame: pd.DataFrame, sources: Sequence[Source], select: Select, tell: Tell
) -> None:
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
        frame["tuning"] = _column("tuning", cells)[numbered(frame, columns)]


def _column(name: str, values: Sequence[Any] | np.ndarray) -> np.ndarray | pd.Categorical:
    if name not in TEXT:
        return np.array(values, dtype=float)
    codes, distinct = pd.factorize(np.array(values, dtype=object))
    return pd.Categorical.from_codes(codes, pd.Index(distinct, dtype=object))


def _read_each(sources: Sequence[Source], hints: Hints, tell: Tell) -> pd.DataFrame:
    return from_rows(row for source in sources for row in read_source(source, hints, tell))


def _read_at_once(sources: Sequence[Source]) -> pd.DataFrame | None:
    """The quick way, for files as arb wrote them. In any doubt None: `read_source` then decides."""
    buffer, width = io.BytesIO(), 0
    for source in sources:
        with source.path.open("rb") as stream:
            width = max(width, stream.readline().count(b",") + 1)
            while block := stream.read(_BATCH_BYTES):
                buffer.write(block)
            stream.seek(-1, io.SEEK_END)
            if stream.read() != b"\n":
                return None
    buffer.seek(0)
    names = COLUMNS[:width]  # older files lack the last ones
    decimal = [column for column in names if KINDS[column] is float]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", pd.errors.ParserWarning)
            chunks = pd.read_csv(
                buffer,
                names=names,
                index_col=False,
                chunksize=_CHUNK_ROWS,
                dtype={column: float if column in decimal else object for column in names},
                keep_default_na=False,
                na_values={column: [""] for column in decimal},
            )
            parsed = ({name: _parsed(name, raw[name]) for name in names} for raw in chunks)
            frame = _joined([pd.DataFrame(columns, copy=False) for columns in parsed])
    except (ValueError, pd.errors.ParserWarning):
        return None
    for name in COLUMNS[width:]:
        frame[name] = _column(name, [parse_cell(name, "")])[np.zeros(len(frame), dtype=int)]
    complete = (frame["format"] == FORMAT) & (frame["algo"] != "") & (frame["status"] != "")
    if (older := (frame["placement"] == "") & (frame["source"] != "imported")).any():
        given = frame["placement"].cat
        choices = _column("placement", [*given.categories, IN_PLACE])
        frame["placement"] = choices[np.where(older, -1, given.codes)]
    return frame if complete.all() else None


def _parsed(name: str, raw: pd.Series) -> np.ndarray | pd.Categorical:
    """A column's values. Decimals aside, each distinct cell goes through the careful parser."""
    cells = raw.to_numpy()
    if KINDS[name] is float:
        if (cells < 0).any() or (name != "max_error" and np.isinf(cells).any()):
            raise ValueError(name)
        return cells
    codes, distinct = pd.factorize(cells)
    if (codes < 0).any():
        raise ValueError(name)
    return _column(name, [parse_cell(name, text) for text in distinct])[codes]


def _joined(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    frames = [frame for frame in frames if len(frame)] or [from_rows([])]
    if len(frames) == 1:
        return frames[0]
    columns = {}
    for column in list(frames[0]):
        parts = [frame.pop(column) for frame in frames]
        columns[column] = (pd.api.types.union_categoricals if column in TEXT else np.concatenate)(
            parts
        )
    return pd.DataFrame(columns, copy=False)
