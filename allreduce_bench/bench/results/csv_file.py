"""Rows and samples as CSV: written one way, and read however a spreadsheet has saved them since."""

import csv
import io
import itertools
import math
import operator
import re
import sys
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TextIO

from allreduce_bench.bench.results.details import DETAILS, D, Detail
from allreduce_bench.bench.results.row import COLUMNS, FIRST_COLUMNS, FORMAT, LIKE, STATUSES, Row
from allreduce_bench.collectives import ALLREDUCE, COLLECTIVES, IN_PLACE, OUT_OF_PLACE
from allreduce_bench.errors import InputError

Tell = Callable[[str], object]
Sample = tuple[int, int, int, int, str, float]
SAMPLE_COLUMNS = ("case", "launch", "iteration", "rank", "phase", "time_us")
KINDS: dict[str, type] = dict(zip(SAMPLE_COLUMNS, typing.get_args(Sample))) | {
    field.name: (typing.get_args(field.type) or (field.type,))[0]
    for kind in (*DETAILS, Row)
    for field in fields(kind)
}
MIXED = "mixed"  # in a replay's row, for a column in which its calls differ


@dataclass(frozen=True)
class _Form:
    """One kind of file."""

    name: str
    columns: Sequence[str]
    required: Sequence[str]  # in the header
    filled: Sequence[str] = ()  # in every line
    expected: Sequence[str] = ()  # their absence is told of


_ROWS = _Form(
    "results.csv",
    COLUMNS,
    required=("algo", "bytes", "status", "time_us"),
    filled=("algo", "status"),
    expected=[column for column in LIKE if column in FIRST_COLUMNS],
)
_SAMPLES = _Form("samples.csv", SAMPLE_COLUMNS, required=SAMPLE_COLUMNS)
_OUR_SAMPLES = re.compile(
    ",".join(SAMPLE_COLUMNS) + r"\n((?:\d+,\d+,\d+,\d+,[a-z]+,\d+\.?\d*(?:e[-+]\d+)?\n)*+)",
    re.ASCII,
)
_CHOICES = {
    "status": STATUSES,
    "source": ("measured", "emulated", "simulated", "imported"),
    "phase": ("healthy", "struck", "after", "stall"),
    "collective": (*COLLECTIVES, MIXED),
    "placement": (IN_PLACE, OUT_OF_PLACE),
}
_EMPTY = {"", "na", "n/a", "#n/a", "nan", "null", "-"}
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_WHOLE = re.compile(r"\+?(\d{1,15})(?:[.,]00?)?")
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False, "yes": True, "no": False}
_TITLE_LINES = 20
HEAD = 100_000  # characters within which a header must end


def guarded(text: str) -> str:
    """Text that a spreadsheet would run as a formula, behind the apostrophe that stops it."""
    return f"'{text}" if _FORMULA.match(text) else text


def unguarded(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def cell(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.10g}"
    return "" if value is None else guarded(str(value))


def line(values: Iterable[object]) -> str:
    """One CSV record."""
    buffer = io.StringIO()
    csv.writer(buffer).writerow(map(cell, values))  # its own line end makes it quote CR too
    return buffer.getvalue()[:-2] + "\n"


def sample_lines(samples: Iterable[Sample]) -> str:
    return "".join(f"{c},{n},{i},{r},{phase},{us:.7g}\n" for c, n, i, r, phase, us in samples)


class RowWriter:
    """Writes the header at once, and flushes each row."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._write(COLUMNS)

    def add(self, row: Row) -> None:
        self._write(getattr(row, column) for column in COLUMNS)

    def _write(self, values: Iterable[object]) -> None:
        self._stream.write(line(values))
        self._stream.flush()


@contextmanager
def naming(path: str | Path) -> Iterator[None]:
    """An error in writing, as on a full disk, names no file. Make it name `path`."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


class _NamedFile(io.FileIO):
    """Names itself in its own errors only: it may be open for a whole run, while others fail."""

    def write(self, data: Any) -> int:
        with naming(self.name):
            return super().write(data)

    def close(self) -> None:
        with naming(self.name):
            super().close()


@contextmanager
def output(target: str | Path, mode: str = "w") -> Iterator[TextIO]:
    """A file to write text to; '-' is stdout."""
    if target == "-":
        yield sys.stdout
    else:
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        file = io.BufferedWriter(_NamedFile(str(target), mode))
        with io.TextIOWrapper(file, encoding="utf-8", newline="") as stream:
            yield stream


def read_text(path: Path) -> str:
    try:
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {number}: not UTF-8 text; save it as UTF-8") from None


def column_name(written: str) -> str:
    return re.sub(r"[\s_-]+", "_", written.strip().lower())


def has_header(path: Path, *choices: Sequence[str]) -> bool:
    """Whether a file begins with one of these lists of columns, just as arb writes them."""
    if not path.is_file():  # a pipe can be read only once
        return False
    with path.open("rb") as stream:
        return stream.readline(1000).rstrip() in [",".join(c).encode() for c in choices]


def find_header(text: str, columns: Sequence[str] = COLUMNS) -> tuple[int, str, set[str]] | None:
    """The first line that names several of `columns`: its index, its separator and its names."""
    for index, candidate in enumerate(text[:HEAD].splitlines()[:_TITLE_LINES]):
        for separator in ",;\t|":
            names = {column_name(name.strip(' "')) for name in candidate.split(separator)}
            if len(names & set(columns)) >= 3:
                return index, separator, names
    return None


def read_rows(path: Path, tell: Tell | None = None) -> list[Row]:
    """The rows of a results file. With `tell`, a torn last line is told of instead of refused."""
    return parse_rows(read_text(path), path, tell)


def parse_rows(text: str, path: Path, tell: Tell | None = None) -> list[Row]:
    return [Row(**_completed(values)) for values in _records(text, path, _ROWS, tell)]


def _completed(values: dict[str, Any]) -> dict[str, Any]:
    """Rows with no placement ran in place, unless another tool made them."""
    unknown = values.get("source") == "imported"
    if values.get("collective") == MIXED and not values.get("workload"):
        raise InputError(f"a row's collective is {MIXED}, but it names no workload; restore that")
    return values | {"placement": values.get("placement") or IN_PLACE * (not unknown)}


def columns_of(kind: type[Detail]) -> list[str]:
    return [field.name for field in fields(kind)]


def read_details(kind: type[D], path: Path) -> list[D]:
    columns = columns_of(kind)
    filled = [f.name for f in fields(kind) if f.type in (int, float) or f.name == "clock"]
    form = _Form(kind.file, columns, required=columns, filled=filled)
    return [kind(**values) for values in _records(read_text(path), path, form, lambda torn: None)]


def read_sample_lines(path: Path) -> str:
    """A samples file's complete samples, as `sample_lines` writes them."""
    if not (text := read_text(path)):
        return ""
    ours = _OUR_SAMPLES.match(text if text.endswith("\n") else text + "\n")
    if ours and not re.search(r"[\r\n]", text[ours.end() :]):  # at most a torn line is left
        return ours[1]
    records = _records(text, path, _SAMPLES, tell=lambda torn: None)
    whole = (one for one in records if not {None, ""} & set(one.values()))
    return sample_lines(map(operator.itemgetter(*SAMPLE_COLUMNS), whole))


def _records(text: str, path: Path, form: _Form, tell: Tell | None) -> Iterator[dict[str, Any]]:
    if not (found := find_header(text, form.columns)):
        raise InputError(f"{path}, line 1: no header with the columns {', '.join(form.required)}")
    skipped, separator, _ = found
    lines = itertools.islice(io.StringIO(text, newline=""), skipped, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        parser = _Parser(next(reader, []), form)
        if tell and (lacking := [name for name in form.expected if name not in parser.names]):
            tell(f"{path}: with no {', '.join(lacking)} column, rows are taken to agree in that")
        for cells in reader:
            short = len(cells) < len(parser.names)
            if short and not text.endswith(("\n", "\r")) and not next(lines, None):
                if not tell:
                    raise InputError("the last line is cut short; delete it")
                tell(f"{path}, line {skipped + reader.line_num}: skipped a last line cut short")
            elif values := parser.values(cells):
                yield values
    except (InputError, csv.Error) as error:
        raise InputError(f"{path}, line {skipped + reader.line_num}: {error}") from None


class _Parser:
    """Reads one file's cells. It remembers the decimal mark, which a file may not change."""

    def __init__(self, header: list[str], form: _Form) -> None:
        self.names = [column_name(name) for name in header]
        self.form, self.mark = form, ""
        if missing := [name for name in form.required if name not in self.names]:
            raise InputError(f"the header lacks {', '.join(missing)}; is this a {form.name}?")
        if twice := [name for name in form.columns if self.names.count(name) > 1]:
            raise InputError(f"the header has {twice[0]} twice; keep one")
        self.places = {name: i for i, name in enumerate(self.names) if name in form.columns}

    def values(self, cells: list[str]) -> dict[str, Any] | None:
        """None for an empty line, and for the header again where files were joined."""
        if any(text.strip() for text in cells[len(self.names) :]):
            raise InputError(f"{len(cells)} cells under a header of {len(self.names)}")
        given = {name: cells[i] if i < len(cells) else "" for name, i in self.places.items()}
        first = self.form.required[0]
        if not "".join(given.values()).strip() or column_name(given[first]) == first:
            return None
        values = {name: parse_cell(name, text) for name, text in given.items()}
        for name, text in given.items():
            if KINDS[name] is float and (
                mark := "," if "," in text else "." if "." in text else ""
            ):
                if self.mark not in ("", mark):
                    cause = f"{name} is {text!r}, but earlier numbers use '{self.mark}'"
                    raise InputError(f"{cause}; use one decimal mark and no thousands separator")
                self.mark = mark
        if (version := values.pop("format", None)) not in (None, FORMAT):
            raise InputError(f"results format {version}, not {FORMAT}; upgrade arb")
        if empty := [name for name in self.form.filled if values[name] in ("", None)]:
            raise InputError(f"{empty[0]} is empty; complete the line or delete it")
        return values


def parse_cell(name: str, written: str) -> Any:
    """The value of one cell of the column `name`."""
    kind, text = KINDS[name], written.strip()
    if kind is str and name not in _CHOICES:
        return unguarded(written.replace("\xa0", " ").strip(" "))
    word = text.lower()
    if kind is str:
        if word and word not in _CHOICES[name]:
            raise InputError(f"{name} is {text[:40]!r}, not one of {', '.join(_CHOICES[name])}")
        return word or ALLREDUCE.name * (name == "collective")
    if word in _EMPTY:
        return None
    if kind is bool:
        if word not in _BOOLEANS:
            raise InputError(f"{name} is {text[:40]!r}, not true or false")
        return _BOOLEANS[word]
    if kind is int:
        if not (match := _WHOLE.fullmatch(text)):
            raise InputError(f"{name} is {text[:40]!r}; write a whole number in plain digits")
        return int(match[1])
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        fix = "write a number with no unit or thousands separator"
        raise InputError(f"{name} is {text[:40]!r}; {fix}") from None
    if not 0 <= value <= (math.inf if name == "max_error" else sys.float_info.max):
        raise InputError(f"{name} is {text[:40]!r}; it must be finite and not negative")
    return value
