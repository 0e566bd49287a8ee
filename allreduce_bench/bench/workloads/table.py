"""This module finds the header of a list of calls, and splits the lines below it into cells."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from allreduce_bench.bench.workloads.cells import SPREADSHEET_ERROR, UNIT, parameter
from allreduce_bench.collectives import Kind
from allreduce_bench.errors import InputError

BLANKS = " "  # as a separator: any run of blanks, commas, semicolons and bars
_TITLE_LINES = 20


class ColumnRole(Enum):
    """A role says what a column holds."""

    SIZE = "size"
    UNIT = "unit"
    COUNT = "count"
    DTYPE = "type"
    COLLECTIVE = "collective"
    OP = "operator"
    RANKS = "rank count"
    ROOT = "root"
    DISTANCE = "distance"
    SPLITS = "splits"  # only in a file from ARB_STATS
    TIME = "time"
    OTHER = "other"


_NAMES = {
    ColumnRole.UNIT: "unit units",
    ColumnRole.COUNT: "count counts calls repeat repeats repetitions times n occurrences frequency",
    ColumnRole.DTYPE: "dtype type datatype",
    ColumnRole.COLLECTIVE: "collective",
    ColumnRole.OP: "op operator operation redop",
    ColumnRole.RANKS: "ranks",
    ColumnRole.ROOT: "root rootrank",
    ColumnRole.DISTANCE: "distance",
    ColumnRole.SPLITS: "splits",
    ColumnRole.TIME: "timeus",
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names.split()}
# Words that add nothing to a column's name, as in "message size in MB" and "number of calls".
_FILLERS = {"message", "msg", "buffer", "vector", "tensor", "data", "payload"}
_FILLERS |= {"in", "of", "number", "num", "no", "call"}
_LONG_UNITS = {"byte": "b", "kilobyte": "k", "kbyte": "k", "megabyte": "m", "mbyte": "m"}
_LONG_UNITS |= {"gigabyte": "g", "gbyte": "g"}


@dataclass(frozen=True)
class Column:
    name: str
    role: ColumnRole
    unit: str = ""  # only for a column of sizes


@dataclass(frozen=True)
class HeaderLine:
    """This is the line that names the columns, with the separator that it uses between cells."""

    line: int  # counted from 1
    separator: str
    columns: tuple[Column, ...]

    @property
    def roles(self) -> list[ColumnRole]:
        return [column.role for column in self.columns]

    @property
    def unit(self) -> str:
        """Return the unit in the size column's name, as in "size (MB)", or "" if it has none."""
        return self.columns[self.roles.index(ColumnRole.SIZE)].unit


def words(line: str) -> list[str]:
    """Split a line at blanks, commas, semicolons and bars. A size and its unit stay one word."""
    joined = re.sub(rf"(?<=\d)\s+(?=(?:{UNIT}|bytes?)\b)", "", line, flags=re.IGNORECASE)
    return re.findall(r"""[^\s,;|"']+""", joined)


def without_comment(text: str) -> str:
    """Return the text before the first `#`.

    Raise InputError if that `#` starts a spreadsheet's error value, such as `#N/A`.
    """
    kept, mark, comment = text.partition("#")
    if error := SPREADSHEET_ERROR.match(mark + comment):
        raise InputError(f"'{error[0]}' is a spreadsheet's error; repair that cell")
    return kept.strip()


def find_header(lines: Sequence[str]) -> HeaderLine | None:
    """Return the header, or None if none of the first lines names a column of sizes.

    A title can look like a header, so the line that names the most known columns wins. In a tie,
    the last such line before the calls wins. A comment can be the header only if it holds nothing
    but known names.
    """
    best, most_known = None, 0
    for number, line in enumerate(lines[:_TITLE_LINES], 1):
        if header := _as_header(line, number):
            known = sum(role != ColumnRole.OTHER for role in header.roles)
            if known >= most_known:
                best, most_known = header, known
        elif best and any(word[0].isdigit() for word in words(line.partition("#")[0])):
            break
    for role in ColumnRole:
        if (
            best
            and role not in (ColumnRole.OTHER, ColumnRole.OP, ColumnRole.DTYPE)
            and best.roles.count(role) > 1
        ):
            names = " and ".join(f"'{c.name}'" for c in best.columns if c.role == role)
            raise InputError(f"line {best.line}: {names} both give the {role.value}; keep one")
    return best


def rows(lines: Sequence[str], header: HeaderLine) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each row below the header.

    Comments, rulers such as `-----` and repeats of the header are skipped.
    """
    records = _records(lines[header.line :], header.separator)
    for offset, cells in records:
        number = header.line + offset
        try:
            cells = _before_comment(cells, header)
        except InputError as error:
            raise InputError(f"line {number}: {error}") from None
        is_ruler = re.fullmatch(r"[-=:+ ]*", "".join(cells))
        repeated = None if is_ruler else _as_header(lines[number - 1], number)
        if repeated and repeated.columns != header.columns and not re.search(r"\d", "".join(cells)):
            raise InputError(f"line {number}: a second header names other columns; keep one table")
        if not is_ruler and not (repeated and repeated.columns == header.columns):
            yield number, cells


def parameters(given: dict[ColumnRole, str], kind: Kind | None) -> dict[str, Any]:
    """Return the root or the distance that a row's cells give for a call of `kind`.

    The result maps `root` or `distance` to its value. A cell is ignored if the collective lacks
    that parameter, because tables fill such cells with 0, -1 or a dash.
    """
    found = {}
    for role in (ColumnRole.ROOT, ColumnRole.DISTANCE):
        cell = given.get(role, "")
        is_used = role.value in kind.parameters if kind else cell.isdecimal()
        if cell and is_used:
            found[role.value] = parameter(role.value, cell)
    return found


def _records(lines: Sequence[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Split lines into cells. Yield each record with the number of its first line, from 1."""
    if separator == BLANKS:
        for number, line in enumerate(lines, 1):
            kept, mark, comment = line.partition("#")
            yield number, words(kept) + ([mark + comment] if mark else [])
        return
    # A quotation mark in a comment must not open a cell that swallows the following lines.
    uncommented = ("" if _is_comment(line) else line + "\n" for line in lines)
    reader = csv.reader(uncommented, delimiter=separator, skipinitialspace=True)
    first_line = 1
    try:
        for cells in reader:
            if cells and cells[-1].endswith("\n"):
                raise csv.Error("a quotation mark is never closed")
            yield first_line, [" ".join(cell.split()) for cell in cells]
            first_line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{first_line} lines below the header: {error}") from None


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith("#") and not SPREADSHEET_ERROR.match(line.lstrip())


def _before_comment(cells: list[str], header: HeaderLine) -> list[str]:
    """Return the row's cells up to the `#` that starts a comment.

    In an ignored column, `#` is ordinary text, unless blanks separate the cells.
    """
    for index, cell in enumerate(cells):
        is_unread = (
            header.roles[index : index + 1] == [ColumnRole.OTHER] and header.separator != BLANKS
        )
        if "#" in cell and not is_unread:
            kept = without_comment(cell)
            return cells[:index] + ([kept] if kept else [])
    return cells


def _as_header(line: str, number: int) -> HeaderLine | None:
    """Return the line as a header, or None if it does not name a column of sizes."""
    if not re.search(r"size|byte|\b[kmgt]i?b\b", line, re.IGNORECASE):
        return None
    is_comment = bool(re.match(r"\s*#(?![,;])", line))
    line = line.lstrip().removeprefix("#") if is_comment else line
    separator = max(",;\t|", key=line.count)
    if separator in line and len(line) < csv.field_size_limit():
        names = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    else:
        separator, names = BLANKS, _names_between_blanks(line.partition(" #")[0])
    columns = tuple(_column(name.strip().partition(" #")[0].strip()) for name in names)
    roles = [column.role for column in columns]
    if ColumnRole.SIZE not in roles or any(name.strip()[:1].isdigit() for name in names):
        return None
    if is_comment and ColumnRole.OTHER in roles:
        return None
    return HeaderLine(number, separator, columns)


def _names_between_blanks(line: str) -> list[str]:
    """Split a header at blanks, but keep "size (MB)" and "size in MB" in one piece."""
    names: list[str] = []
    for word in words(line):
        follows_size = bool(names) and _column(names[-1]).role == ColumnRole.SIZE
        if follows_size and (word[0] in "([" or _unit(word.lower())):
            names[-1] += f" {word}"
        elif word.lower() not in _FILLERS - {"call"}:
            names.append(word)
    return names


def _column(name: str) -> Column:
    """Return the Column for a name in the header. A unit alone, such as "MB", means the size."""
    parts = [part for part in re.findall(r"[a-z]+", name.lower()) if part not in _FILLERS]
    units = [unit for unit in map(_unit, parts) if unit]
    others = [part for part in parts if not _unit(part)]
    if len(units) <= 1 and (others in (["size"], ["sizes"]) or (parts[:1] and not others)):
        is_lone_letter = not others and len(parts[0]) == 1
        if not is_lone_letter:
            return Column(name, ColumnRole.SIZE, "".join(units))
    return Column(name, _ROLES.get("".join(parts), ColumnRole.OTHER))


def _unit(word: str) -> str:
    """Return the unit of size that a word names, or the empty string if it names none."""
    return word if re.fullmatch(UNIT, word) else _LONG_UNITS.get(word.removesuffix("s"), "")
