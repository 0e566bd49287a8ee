"""This module reads a text file that lists calls, one on each line.

A line gives a size, and may add a data type, a collective, a count, and a root or a distance. If
the file has no header, the meaning of each word is recognised from the word itself. If it has a
header, the meaning of each cell comes from its column.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from allreduce_bench.bench.workloads import cells, stats, table
from allreduce_bench.bench.workloads.calls import MAX_CALLS, RecordedCall, Workload, dtype_named
from allreduce_bench.bench.workloads.table import ColumnRole, HeaderLine
from allreduce_bench.collectives import BARRIER
from allreduce_bench.elements import OPS
from allreduce_bench.errors import InputError

Entry = tuple[RecordedCall, int]  # a call, and how often it is made in a row

_HOW_TO_WRITE = (
    "write a size, then perhaps a type, a collective and a count, as `4M bfloat16 allgather 12`"
)
_WORD_ROLES = (ColumnRole.DTYPE, ColumnRole.COLLECTIVE, ColumnRole.OP)
# Names of columns that may hold whole numbers, but clearly do not count calls.
_NOT_COUNTS = re.compile(
    r"\b(id|index|layer|step|bucket|line|row|time|duration|us|ms|total|note|comment|name)s?\b|^#?$"
)


def read(text: str) -> Workload:
    """Return the workload in a list of calls. A file from `ARB_STATS` is passed to `stats.py`."""
    lines = text.splitlines()
    header = table.find_header(lines)
    if header and any(_is_call(line) for line in lines[: header.line - 1]):
        if not lines[header.line - 1].lstrip().startswith("#"):
            raise InputError(f"line {header.line}: a header comes after the first call; move it up")
        header = None  # it is a comment after all
    if header and stats.is_stats(header):
        return stats.read(lines, header)
    entries, notes = _read_table(lines, header) if header else (_read_lines(lines), [])
    calls: list[RecordedCall] = []
    for number, (call, count) in entries:
        if len(calls) + count > MAX_CALLS:
            raise InputError(
                f"line {number}: the calls pass the limit of {MAX_CALLS:,}; keep one step"
            )
        calls += [call] * count
    if not calls:
        raise InputError(f"it lists no call; on each line, {_HOW_TO_WRITE}")
    ranks = max(call.group or 0 for call in calls) or None
    return Workload(tuple(calls), ranks, tuple(notes))


@contextmanager
def _at_line(number: int) -> Iterator[None]:
    """Put the line number before the message of any InputError from the `with` block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"line {number}: {error}") from None


def _read_lines(lines: Sequence[str]) -> list[tuple[int, Entry]]:
    """Read a file that has no header. Return (line number, (call, count)) for each call's line."""
    entries = []
    for number, line in enumerate(lines, 1):
        with _at_line(number):
            line = table.without_comment(line)
            _refuse_thousands(line)
            if words := table.words(line.lower()):
                entries.append((number, _by_form(words)))
    return entries


def _refuse_thousands(line: str) -> None:
    """Refuse text such as `4,096`, which could be one size, or a size and a count."""
    if grouped := re.search(r"(?<![\w,])\d{1,3}(,\d{3})+\b", line):
        raise InputError(
            f"is {grouped[0]} one number or two? Drop the comma, or put a blank after it"
        )


def _is_call(line: str) -> bool:
    try:
        _by_form(table.words(line.partition("#")[0].lower()))
    except InputError:
        return False
    return True


def _by_form(words: Sequence[str], unit: str = "") -> Entry:
    """Return the call and its count for one line's `words`, without the help of a header.

    The first number is the size, and the second number, if there is one, is the count. Each other
    word must name a data type, a collective or an operator, or be like `root=2` or `distance=4`.
    """
    fields: dict[str, Any] = {}
    numbers = []
    for word in words:
        if re.match(r"[x×]?[-+.]?\d", word):
            numbers.append(word)
        elif not (field := _field_named(word) or _parameter_named(word)):
            raise InputError(
                f"'{word[:40]}' is not a size, a type or a collective; {_HOW_TO_WRITE}"
            )
        elif field.keys() & fields.keys():
            raise InputError(f"it is not one call; {_HOW_TO_WRITE}")
        else:
            fields |= field
    kind = fields.get("collective")
    for name in ("root", "distance"):
        if kind and name in fields and name not in kind.parameters:
            raise InputError(f"{kind.name} has no {name}; leave {name}={fields[name]} out")
    if kind == BARRIER and len(numbers) < 2:
        if numbers and numbers[0][0] not in "x×" and cells.size(numbers[0]):
            raise InputError("a barrier has no size; write `barrier`, or for three `barrier x3`")
        numbers = ["0", *(number for number in numbers if number[0] in "x×")]
    if len(numbers) not in (1, 2):
        raise InputError(f"it is not one call; {_HOW_TO_WRITE}")
    count = cells.count(numbers[1]) if numbers[1:] else 1
    return RecordedCall(cells.size(numbers[0], unit), **fields), count


def _field_named(word: str) -> dict[str, Any]:
    """Return the call's field that `word` sets, as in {"dtype": "int32"}, or {} if it sets none."""
    if dtype := dtype_named(word):
        return {"dtype": dtype}
    if collective := cells.collective_named(word):
        return {"collective": collective}
    return {"op": word.lower()} if word.lower() in OPS else {}


def _parameter_named(word: str) -> dict[str, Any]:
    """Return the call's field that a word such as `root=2` sets, or {} if it sets none."""
    name, equals, value = word.partition("=")
    return {name: cells.parameter(name, value)} if equals and name in ("root", "distance") else {}


def _read_table(
    lines: Sequence[str], header: HeaderLine
) -> tuple[list[tuple[int, Entry]], list[str]]:
    """Read a file that has a header.

    Return (line number, (call, count)) for each row, and a note for the user if some columns were
    ignored.
    """
    rows = list(table.rows(lines, header))
    header = _with_unknown_columns_judged(header, [row for _, row in rows])
    entries = []
    for number, row in rows:
        with _at_line(number):
            if header.separator == table.BLANKS and ColumnRole.COUNT not in header.roles:
                _refuse_thousands(lines[number - 1].partition("#")[0])
            entries.append((number, _by_column(row, header)))
    ignored = ColumnRole.OTHER, ColumnRole.TIME, ColumnRole.SPLITS
    unread = [c.name for c in header.columns if c.name and c.role in ignored]
    return entries, [f"columns that were not read: {', '.join(unread)}"] if unread else []


def _with_unknown_columns_judged(header: HeaderLine, rows: Sequence[list[str]]) -> HeaderLine:
    """Return the header, with the meaning of unknown columns inferred from their cells.

    A column that holds only types, collectives or operators is read, unless its name contains
    "comment" or "note". If the table has no count column, an unknown column of whole numbers may be
    the counts. That raises InputError, unless the column's name rules it out, as "layer" does.
    """
    columns = list(header.columns)
    for index, column in enumerate(columns):
        filled = [row[index] for row in rows if row[index:] and row[index]]
        if column.role != ColumnRole.OTHER or not filled:
            continue
        name = column.name.lower().replace("_", " ")
        if all(map(_field_named, filled)) and not re.search("comment|note", name):
            columns[index] = replace(column, role=ColumnRole.COLLECTIVE)
        elif (
            ColumnRole.COUNT not in header.roles
            and all(re.fullmatch(r"\d+(\.0+)?", cell) for cell in filled)
            and not _NOT_COUNTS.search(name)
        ):
            raise InputError(
                f"line {header.line}: does the column '{column.name}' count the calls? "
                "If so, name it count. If not, name it note"
            )
    return replace(header, columns=tuple(columns))


def _by_column(row: list[str], header: HeaderLine) -> Entry:
    """Read one row of a table, taking the meaning of each cell from the header."""
    roles = header.roles
    if _leaves_cells_out(row, header):
        return _by_form(table.words(" ".join(row).lower()), header.unit)
    ends_in_free_text = roles[-1] == ColumnRole.OTHER and header.separator == table.BLANKS
    if any(row[len(roles) :]) and not ends_in_free_text:
        raise InputError(f"it has {len(row)} cells, but the header names {len(roles)} columns")
    given = dict(zip(roles, row))
    fields: dict[str, Any] = {}
    for column, cell in zip(header.columns, row):
        if column.role in _WORD_ROLES and cell:
            if not (field := _field_named(cell)):
                raise InputError(
                    f"'{cell[:40]}', in the column '{column.name}', is not a type, "
                    "collective or operator that a replay can run"
                )
            fields |= field
    if not given.get(ColumnRole.SIZE):
        if fields.get("collective") != BARRIER:
            raise InputError("its size is empty; complete the line or delete it")
        given[ColumnRole.SIZE] = "0"
    fields |= table.parameters(given, fields.get("collective"))
    if ranks := given.get(ColumnRole.RANKS):
        fields["group"] = cells.count(ranks, header.separator) or None
    size = cells.size(
        given[ColumnRole.SIZE] + given.get(ColumnRole.UNIT, ""), header.unit, header.separator
    )
    count = cells.count(given.get(ColumnRole.COUNT) or "1", header.separator)
    return RecordedCall(size, **fields), count


def _leaves_cells_out(row: list[str], header: HeaderLine) -> bool:
    """Return whether a row has fewer cells than the header, but can be read without the header.

    An example is `4K allgather` under a header of size, type, collective and count.
    """
    numeric = [role for role in header.roles if role not in _WORD_ROLES]
    is_plain = numeric in ([ColumnRole.SIZE], [ColumnRole.SIZE, ColumnRole.COUNT])
    has_one_value_per_cell = not any(re.search(r"\d[,' ]\d{3}\b", cell) for cell in row)
    return len(row) < len(header.columns) and is_plain and has_one_value_per_cell
