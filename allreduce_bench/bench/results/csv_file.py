"""This module writes rows and samples as CSV, and reads them back.

The readers also accept files that a spreadsheet program has saved again.
"""

import operator
import re
import typing
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, TextIO

from allreduce_bench import tables
from allreduce_bench.bench.results.details import DETAILS, D, Detail
from allreduce_bench.bench.results.row import COLUMNS, FIRST_COLUMNS, LIKE, Row
from allreduce_bench.collectives import IN_PLACE
from allreduce_bench.errors import InputError
from allreduce_bench.results_format import MIXED, results_form
from allreduce_bench.tables import Form, Tell, line, read_text, records

Sample = tuple[int, int, int, int, str, float]
SAMPLE_COLUMNS = ("case", "launch", "iteration", "rank", "phase", "time_us")
KINDS: dict[str, type] = dict(zip(SAMPLE_COLUMNS, typing.get_args(Sample))) | {
    field.name: (typing.get_args(field.type) or (field.type,))[0]
    for kind in (*DETAILS, Row)
    for field in fields(kind)
}

_ROWS = results_form(
    {name: KINDS[name] for name in COLUMNS},
    expected=tuple(column for column in LIKE if column in FIRST_COLUMNS),
)
# The cells that `completed` looks at
LINKED = ("format", "algo", "status", "source", "collective", "placement", "workload")
_SAMPLES = Form(
    "samples.csv",
    {name: KINDS[name] for name in SAMPLE_COLUMNS},
    required=SAMPLE_COLUMNS,
    choices={"phase": ("healthy", "struck", "after", "stall")},
)
_OUR_SAMPLES = re.compile(
    ",".join(SAMPLE_COLUMNS) + r"\n((?:\d+,\d+,\d+,\d+,[a-z]+,\d+\.?\d*(?:e[-+]\d+)?\n)*+)",
    re.ASCII,
)


def sample_lines(samples: Iterable[Sample]) -> str:
    """Return the samples as lines of samples.csv, without the header."""
    return "".join(f"{c},{n},{i},{r},{phase},{us:.7g}\n" for c, n, i, r, phase, us in samples)


class RowWriter:
    """This writer streams rows as CSV. It writes the header at once, and flushes each row."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._write(COLUMNS)

    def add(self, row: Row) -> None:
        self._write(getattr(row, column) for column in COLUMNS)

    def _write(self, values: Iterable[object]) -> None:
        self._stream.write(line(values))
        self._stream.flush()


def has_header(path: Path, *choices: Sequence[str]) -> bool:
    """Return whether a file's first line is exactly one of these lists of columns, as CSV."""
    if not path.is_file():  # a pipe can be read only once
        return False
    with path.open("rb") as stream:
        return stream.readline(1000).rstrip() in [",".join(c).encode() for c in choices]


def find_header(text: str) -> tuple[int, str, set[str]] | None:
    """Return the line index, the separator and the names of a results file's header, or None."""
    return tables.find_header(text, COLUMNS)


def parse_cell(name: str, written: str) -> Any:
    """Return the value of one cell of a results file, in the column `name`."""
    return tables.parse_cell(_ROWS, name, written)


def read_rows(path: Path, tell: Tell | None = None) -> list[Row]:
    """Return the rows of a results file.

    An incomplete last line is an error. If `tell` is given, that line is reported and skipped
    instead.
    """
    return parse_rows(read_text(path), path, tell)


def parse_rows(text: str, path: Path, tell: Tell | None = None) -> list[Row]:
    return [Row(**completed(values)) for values in records(text, path, _ROWS, tell)]


def completed(values: dict[str, Any]) -> dict[str, Any]:
    """Check that a row's cells fit together, and fill in the placement if an older row lacks it."""
    tables.check_record(_ROWS, values)
    if values.get("collective") == MIXED and not values.get("workload"):
        raise InputError(f"a row's collective is {MIXED}, but it names no workload; restore that")
    if values.get("placement"):
        return values
    # Our own rows with no placement ran in place. For another tool's rows it is not known.
    return values | {"placement": "" if values.get("source") == "imported" else IN_PLACE}


def columns_of(kind: type[Detail]) -> list[str]:
    return [field.name for field in fields(kind)]


def read_details(kind: type[D], path: Path) -> list[D]:
    """Return the records in soak.csv, stalls.csv or replay.csv, as objects of class `kind`.

    An incomplete last line is skipped.
    """
    columns = columns_of(kind)
    filled = [f.name for f in fields(kind) if f.type in (int, float) or f.name == "clock"]
    required = [name for name in columns if name != "parameters"]
    form = Form(
        kind.file, {name: KINDS[name] for name in columns}, required=required, filled=filled
    )
    return [kind(**values) for values in records(read_text(path), path, form, lambda torn: None)]


def read_sample_lines(path: Path) -> str:
    """Return the data lines of a samples.csv, in the form that `sample_lines` writes.

    The header and any incomplete line are left out.
    """
    if not (text := read_text(path)):
        return ""
    ours = _OUR_SAMPLES.match(text if text.endswith("\n") else text + "\n")
    if ours and not re.search(r"[\r\n]", text[ours.end() :]):  # at most an incomplete line follows
        return ours[1]
    found = records(text, path, _SAMPLES, tell=lambda torn: None)
    whole = (one for one in found if not {None, ""} & set(one.values()))
    return sample_lines(map(operator.itemgetter(*SAMPLE_COLUMNS), whole))
