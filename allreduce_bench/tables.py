"""Writes CSV tables in one fixed style, and reads them even after a spreadsheet has saved them."""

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

Tell = Callable[[str], object]  # a function that shows a warning to the user
_EMPTY = {"", "na", "n/a", "#n/a", "nan", "null", "-"}
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_WHOLE = re.compile(r"\+?(\d{1,15})(?:[.,]00?)?")
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False, "yes": True, "no": False}
_TITLE_LINES = 20  # the header must be among this many first lines
HEAD = 100_000  # the header must end within this many characters


@dataclass(frozen=True)
class Form:
    """A form describes one kind of CSV file: its columns, and what their cells may hold."""

    name: str
    columns: Mapping[str, type]  # the columns to read, each as str, int, float or bool
    required: Sequence[str]  # columns that the header must have
    filled: Sequence[str] = ()  # columns whose cells may not be empty
    expected: Sequence[str] = ()  # columns whose absence causes a warning
    # For a column with a fixed set of values, these are the values allowed.
    choices: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # For a column with choices, this is the choice that an empty cell means.
    defaults: Mapping[str, str] = field(default_factory=dict)
    unbounded: Sequence[str] = ()  # columns whose numbers may be infinite
    version: int | None = None  # what a column named `format` must hold


def guarded(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would otherwise run as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def unguarded(text: str) -> str:
    """Remove the apostrophe that `guarded` added, if it added one."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def cell(value: object) -> str:
    """Return the text of the CSV cell for `value`. None and NaN give an empty cell."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.10g}"
    return "" if value is None else guarded(str(value))


def line(values: Iterable[object]) -> str:
    """Return `values` as one CSV record that ends with a newline."""
    buffer = io.StringIO()
    # The writer's default line end, CR LF, makes it quote cells that hold a CR. So that line end is
    # kept for writing, and is replaced afterwards.
    csv.writer(buffer).writerow(map(cell, values))
    return buffer.getvalue()[:-2] + "\n"


def read_text(path: Path) -> str:
    """Return the text of a UTF-8 file. Other encodings raise an InputError that names the line."""
    try:
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {number}: not UTF-8 text; save it as UTF-8") from None


def column_name(written: str) -> str:
    """Normalize a column name as it is written in a header: "Time us" becomes "time_us"."""
    return re.sub(r"[\s_-]+", "_", written.strip().lower())


def find_header(text: str, columns: Collection[str]) -> tuple[int, str, set[str]] | None:
    """Find the header, which is the first line that names at least three of `columns`.

    Return the line's index, its separator and all the names in it, or None if there is no header.
    """
    for index, candidate in enumerate(text[:HEAD].splitlines()[:_TITLE_LINES]):
        for separator in ",;\t|":
            names = {column_name(name.strip(' "')) for name in candidate.split(separator)}
            if len(names & set(columns)) >= 3:
                return index, separator, names
    return None


def records(text: str, path: Path, form: Form, tell: Tell | None) -> Iterator[dict[str, Any]]:
    """Yield a dict of values by column for each line of the CSV `text`, read from `path`.

    A last line that was cut short raises InputError. If `tell` is given, that line is skipped
    instead, and `tell` is called with a warning.
    """
    if not (found := find_header(text, form.columns)):
        raise InputError(f"{path}, line 1: no header with the columns {', '.join(form.required)}")
    skipped, separator, _ = found
    lines = itertools.islice(io.StringIO(text, newline=""), skipped, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        parser = _Parser(next(reader, []), form)
        if tell and (lacking := [name for name in form.expected if name not in parser.names]):
            names = ", ".join(lacking)
            tell(f"{path}: with no {names} column, all rows are assumed to have the same {names}")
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
    """Parses the lines of one file, and checks that all its numbers use one decimal mark."""

    def __init__(self, header: list[str], form: Form) -> None:
        self.names = [column_name(name) for name in header]
        self.form = form
        self.mark = ""  # the file's decimal mark, once a number has shown it
        if missing := [name for name in form.required if name not in self.names]:
            raise InputError(f"the header lacks {', '.join(missing)}; is this a {form.name}?")
        if twice := [name for name in form.columns if self.names.count(name) > 1]:
            raise InputError(f"the header has {twice[0]} twice; keep one")
        self.places = {name: i for i, name in enumerate(self.names) if name in form.columns}

    def values(self, cells: list[str]) -> dict[str, Any] | None:
        """Return one line's values by column.

        Return None for an empty line, and for a repeat of the header, which appears where two files
        were concatenated.
        """
        if any(text.strip() for text in cells[len(self.names) :]):
            raise InputError(f"{len(cells)} cells under a header of {len(self.names)}")
        given = {name: cells[i] if i < len(cells) else "" for name, i in self.places.items()}
        first = self.form.required[0]
        if not "".join(given.values()).strip() or column_name(given[first]) == first:
            return None
        values = {name: parse_cell(self.form, name, text) for name, text in given.items()}
        for name, text in given.items():
            if self.form.columns[name] is float:
                self._check_decimal_mark(name, text)
        check_record(self.form, values)
        values.pop("format", None)
        return values

    def _check_decimal_mark(self, name: str, text: str) -> None:
        """Remember the decimal mark in `text`. Raise InputError if earlier numbers used another."""
        if "," in text:
            mark = ","
        elif "." in text:
            mark = "."
        else:
            return
        if self.mark not in ("", mark):
            cause = f"{name} is {text!r}, but earlier numbers use '{self.mark}'"
            raise InputError(f"{cause}; use one decimal mark and no thousands separator")
        self.mark = mark


def check_record(form: Form, values: Mapping[str, Any]) -> None:
    """Raise InputError if a parsed line of a file cannot be used.

    That is so if its `format` differs from `form.version`, or if a column in `form.filled` is
    empty.
    """
    if (version := values.get("format")) not in (None, form.version):
        raise InputError(f"results format {version}, not {form.version}; upgrade arb")
    if empty := [name for name in form.filled if values[name] in ("", None)]:
        raise InputError(f"{empty[0]} is empty; complete the line or delete it")


def parse_cell(form: Form, name: str, written: str) -> Any:
    """Return the value of one cell of the column `name`. An empty number or bool gives None."""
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
