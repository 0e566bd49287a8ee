"""Tables as CSV: written one way, and read however a spreadsheet has saved them since."""

import csv
import io
import itertools
import math
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from allreduce_bench.errors import InputError

Tell = Callable[[str], object]
_EMPTY = {"", "na", "n/a", "#n/a", "nan", "null", "-"}
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_WHOLE = re.compile(r"\+?(\d{1,15})(?:[.,]00?)?")
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False, "yes": True, "no": False}
_TITLE_LINES = 20
HEAD = 100_000  # characters within which a header must end


@dataclass(frozen=True)
class Form:
    """One kind of file."""

    name: str
    columns: Mapping[str, type]  # those that are read; each holds a str, int, float or bool
    required: Sequence[str]  # in the header
    filled: Sequence[str] = ()  # in every line
    expected: Sequence[str] = ()  # their absence is told of
    choices: Mapping[str, Sequence[str]] = field(default_factory=dict)  # a column's only words
    defaults: Mapping[str, str] = field(default_factory=dict)  # the choice that an empty cell means
    unbounded: Sequence[str] = ()  # columns whose numbers may be infinite
    version: int | None = None  # what a column named `format` must hold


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


def read_text(path: Path) -> str:
    try:
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {number}: not UTF-8 text; save it as UTF-8") from None


def column_name(written: str) -> str:
    return re.sub(r"[\s_-]+", "_", written.strip().lower())


def find_header(text: str, columns: Collection[str]) -> tuple[int, str, set[str]] | None:
    """The first line that names several of `columns`: its index, its separator and its names."""
    for index, candidate in enumerate(text[:HEAD].splitlines()[:_TITLE_LINES]):
        for separator in ",;\t|":
            names = {column_name(name.strip(' "')) for name in candidate.split(separator)}
            if len(names & set(columns)) >= 3:
                return index, separator, names
    return None


def records(text: str, path: Path, form: Form, tell: Tell | None) -> Iterator[dict[str, Any]]:
    """Yield each line's values by column. With `tell`, a torn last line is told of, not refused."""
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

    def __init__(self, header: list[str], form: Form) -> None:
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
        values = {name: parse_cell(self.form, name, text) for name, text in given.items()}
        for name, text in given.items():
            if self.form.columns[name] is float and (
                mark := "," if "," in text else "." if "." in text else ""
            ):
                if self.mark not in ("", mark):
                    cause = f"{name} is {text!r}, but earlier numbers use '{self.mark}'"
                    raise InputError(f"{cause}; use one decimal mark and no thousands separator")
                self.mark = mark
        check_record(self.form, values)
        values.pop("format", None)
        return values


def check_record(form: Form, values: Mapping[str, Any]) -> None:
    """Refuse a line of another version of the format, or one that lacks a cell that it needs."""
    if (version := values.get("format")) not in (None, form.version):
        raise InputError(f"results format {version}, not {form.version}; upgrade arb")
    if empty := [name for name in form.filled if values[name] in ("", None)]:
        raise InputError(f"{empty[0]} is empty; complete the line or delete it")


def parse_cell(form: Form, name: str, written: str) -> Any:
    """The value of one cell of the column `name`."""
    kind, text = form.columns[name], written.strip()
    if kind is str and name not in form.choices:
        return unguarded(written.replace("\xa0", " ").strip(" "))
    word = text.lower()
    if kind is str:
        if word and word not in form.choices[name]:
            raise InputError(f"{name} is {text[:40]!r}, not one of {', '.join(form.choices[name])}")
        return word or form.defaults.get(name, "")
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
    if not 0 <= value <= (math.inf if name in form.unbounded else sys.float_info.max):
        raise InputError(f"{name} is {text[:40]!r}; it must be finite and not negative")
    return value
