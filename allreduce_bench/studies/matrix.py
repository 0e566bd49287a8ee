"""Read the file of `--matrix`: a square table in which row i says what rank i sends to each rank.

The table may be as a spreadsheet saves it, with a title, labels for its rows and columns, totals,
and notes below it. Only the proportions of its numbers matter.
"""

import contextlib
import csv
import glob
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from allreduce_bench.bench.results.variant import text_hash
from allreduce_bench.collectives.alltoall import Matrix
from allreduce_bench.errors import InputError
from allreduce_bench.shipped import located
from allreduce_bench.tables import read_text
from allreduce_bench.units import format_count, format_size

MAX_RANKS = 512
MAX_BYTES = 8 << 20
_MOST_CELLS = 2 * MAX_RANKS**2  # leaves room for labels, totals and notes
_SAMPLE = 20_000  # characters from which the separator is chosen
_NUMBER = re.compile(r"[-+]?(?:\d+(?:[.,]\d+)*\.?|[.,]\d+)(?:e[-+]?\d+)?\s*%?", re.IGNORECASE)
_IN_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_THOUSANDS_SPACE = re.compile(r"(?<=\d)[\xa0\u202f](?=\d{3})")
_NOTHING = ("", "-", "–", "—")
_TOTAL = re.compile(r"(.*\s)?(totals?|sum|all|Σ)(\W.*)?", re.IGNORECASE)


@dataclass(frozen=True)
class MatrixFile:
    """A matrix, and the file that it came from.

    Two MatrixFiles are equal if they have the same file name and the same proportions, even if the
    files lie in different folders.
    """

    name: str
    digest: str
    values: Matrix = field(compare=False, repr=False)  # scaled so that the largest is 1
    path: Path = field(compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.name} {self.digest}"

    @cached_property
    def note(self) -> str:
        """Return a note for the results, which says what `bytes` and busbw mean for this matrix."""
        amounts = np.array(self.values) / np.sum(self.values, axis=1).max()
        np.fill_diagonal(amounts, 0)
        sent, received = amounts.sum(axis=1), amounts.sum(axis=0)
        return (
            "the size is the largest input, and busbw is computed as for even blocks; in the "
            f"matrix, rank {sent.argmax()} sends the most to others ({sent.max():.2f} times the "
            f"size), and rank {received.argmax()} receives the most ({received.max():.2f} times)"
        )


class _Line(NamedTuple):
    number: int
    cells: list[str]

    @property
    def numbers(self) -> int:
        """Return how many of the cells hold a number."""
        return sum(map(_is_number, self.cells))


def read_matrix(name: str) -> MatrixFile:
    """Return the matrix in the file `name`, or raise InputError with the cause."""
    path = located(name)
    if not path.is_file():
        raise InputError(f"{path} is not a file; name a CSV file that holds a square table")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is above the limit of {format_size(MAX_BYTES)}")
    text = _THOUSANDS_SPACE.sub("", read_text(path))
    try:
        amounts = _amounts(text)
    except (InputError, csv.Error) as error:
        raise InputError(f"{path}: {error}") from None
    values = tuple(map(tuple, np.round(amounts / amounts.max(), 12).tolist()))
    return MatrixFile(path.name, text_hash(repr(values)), values, path)


def find_matrix(called: str, folders: Iterable[Path]) -> MatrixFile:
    """Return the matrix that a row of results names, from a copy of its file in one of `folders`.

    `called` is the text in the row: the file's name, and a hash of its numbers. Raise InputError if
    no file has that hash.
    """
    name, _, digest = called.rpartition(" ")
    for folder in folders:
        # A run folder adds a number to the name of a copy if the name is taken.
        for path in sorted(folder.glob(f"{glob.escape(Path(name).stem)}*")):
            with contextlib.suppress(InputError):
                if (matrix := read_matrix(str(path))).digest == digest:
                    return matrix
    raise InputError(f"the matrix {name} is not beside the results; put the file that ran there")


def _amounts(text: str) -> np.ndarray:
    """Return the table's numbers, with the rows and the columns in the order of the ranks."""
    separator = _separator(text[:_SAMPLE])
    header, lines = _table(_lines(text, separator))
    header, labels, lines = _without_labels(header, lines)
    rows = [n for n in range(len(lines)) if not (labels and _TOTAL.fullmatch(labels[n]))]
    width = len(lines[0].cells)
    columns = [n for n in range(width) if not (header and _TOTAL.fullmatch(header[n]))]
    lines = [_Line(lines[n].number, [lines[n].cells[c] for c in columns]) for n in rows]
    amounts = _numbers(lines, separator)
    if len(rows) != len(columns):
        raise InputError(
            f"the table has {format_count(len(rows), 'row')} and "
            f"{format_count(len(columns), 'column')} of numbers, but it needs one of each for "
            "every rank; write 0 where nothing is sent, and label any totals 'total'"
        )
    if len(rows) > MAX_RANKS:
        raise InputError(f"{len(rows):,} ranks are above the limit of {MAX_RANKS}")
    if not amounts.any():
        raise InputError("every number is 0, so no rank would send anything")
    senders = [labels[n] for n in rows] if labels else []
    receivers = [header[n] for n in columns] if header else []
    if receivers and sorted(senders) == sorted(receivers) and len(set(senders)) == len(senders):
        amounts = amounts[:, [receivers.index(sender) for sender in senders]]
        receivers = senders
    unchanged = list(range(len(rows)))
    return amounts[np.ix_(_order(senders) or unchanged, _order(receivers) or unchanged)]


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def _are_words(cells: Sequence[str]) -> bool:
    return not any(map(_is_number, cells)) and any(cell not in _NOTHING for cell in cells)


def _separator(text: str) -> str:
    """Return the separator that splits `text` into the most numbers, or a space if none splits."""
    scores = {}
    for separator in "\t;|,":
        lines = _lines(text, separator)
        scores[separator] = sum(line.numbers for line in lines if len(line.cells) > 1)
    best = max(scores, key=scores.__getitem__)
    return best if scores[best] else " "


def _lines(text: str, separator: str) -> list[_Line]:
    """Split `text` into cells. Empty lines, and comments that start with "# ", are left out."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    lines, widest = [], 0
    for written in reader:
        cells = [cell.strip() for cell in written]
        if any(cells) and not separator.join(cells).startswith("# "):
            lines.append(_Line(reader.line_num, cells))
            widest = max(widest, len(cells))
        if len(lines) * widest > _MOST_CELLS and len(text) > _SAMPLE:
            raise InputError(f"the table is above the limit of {MAX_RANKS} ranks")
    return lines


def _table(lines: list[_Line]) -> tuple[list[str], list[_Line]]:
    """Return the line of words above the numbers, if there is one, and the lines of numbers.

    Titles, notes, remarks and empty columns are left out, and all lines get the same length.
    """
    counts = [line.numbers for line in lines]
    if not any(counts):
        raise InputError("it holds no numbers; write a square table, with a row for each rank")
    numeric = np.flatnonzero(counts).tolist()
    first_full = next((n for n in numeric if counts[n] > 1), numeric[0])
    worded = [n for n in range(first_full) if not counts[n] and sum(map(bool, lines[n].cells)) > 1]
    header = lines[worded[-1]].cells if worded else []
    start = next(n for n in numeric if not worded or n > worded[-1])
    body = lines[start : numeric[-1] + 1]
    width = max(len(header), *(len(line.cells) for line in body))
    header, *table = (c + [""] * (width - len(c)) for c in (header, *(b.cells for b in body)))
    used = [n for n in range(width) if any(cells[n] for cells in table)]
    # The first column of words has the rows' labels, wherever it is. Any others are remarks.
    of_words = [n for n in used if _are_words([cells[n] for cells in table])]
    if not all(header[n] for n in used[1:] if n not in of_words):
        header = []  # those words were a title
    used = [n for n in range(width) if n not in of_words and (n in used or (header and header[n]))]
    used = of_words[:1] + used
    if header:
        header = [header[n] for n in used]
    return header, [_Line(b.number, [cells[n] for n in used]) for b, cells in zip(body, table)]


def _without_labels(
    header: list[str], lines: list[_Line]
) -> tuple[list[str], list[str], list[_Line]]:
    """Return the columns' labels, the rows' labels, and the lines without either.

    Labels may be words, or the ranks' numbers. A list of labels is empty if the table has none.
    """

    def counted(cells: Sequence[str]) -> list[str]:
        return [cell for cell in cells if not _TOTAL.fullmatch(cell)]

    def are_ranks(cells: Sequence[str]) -> bool:
        return all(map(str.isdecimal, counted(cells))) and bool(_order(counted(cells)))

    corner, *top = lines[0].cells
    left = [line.cells[0] for line in lines[1:]]
    if left and not _is_number(corner) and are_ranks(top):
        # Under a header of ranks, there are as many rows as the header has ranks.
        if len(counted(left)) == len(counted(top)) and (are_ranks(left) or _are_words(left)):
            header, lines = lines[0].cells, lines[1:]
    elif not header and are_ranks([corner, *top]) and len(left) == len(top) + 1:
        header, lines = lines[0].cells, lines[1:]
    left = [line.cells[0] for line in lines]
    is_wider = len(counted(header or lines[0].cells)) == len(counted(left)) + 1
    if _are_words(left) or (is_wider and are_ranks(left)):
        return header[1:], left, [_Line(line.number, line.cells[1:]) for line in lines]
    return header, [], lines


def _order(labels: Sequence[str]) -> list[int]:
    """Return the index in `labels` of each rank's label, in the order of the ranks.

    Return [] unless the labels hold consecutive numbers that start at 0 or 1, in any order.
    """
    found = [re.fullmatch(r"\D*(\d{1,6})\D*", label) for label in labels]
    ranks = [int(match[1]) for match in found if match]
    if sorted(ranks) not in (list(range(first, first + len(labels))) for first in (0, 1)):
        return []
    return np.argsort(ranks).tolist()


def _numbers(lines: Sequence[_Line], separator: str) -> np.ndarray:
    """Return the value of every cell. Raise InputError if one is not clearly an amount."""
    table = []
    written: dict[str, int] = {}  # the line of each cell that is not 0
    for line in lines:
        table.append([_value(cell, line.number) for cell in line.cells])
        written |= {cell: line.number for cell, value in zip(line.cells, table[-1]) if value}

    def refuse(cell: str, problem: str) -> InputError:
        return InputError(f"line {written[cell]}: {cell!r} {problem}")

    commas, points, percents = ([cell for cell in written if sign in cell] for sign in ",.%")
    if commas and points:
        raise refuse(commas[0], f"has a comma, but {points[0]!r} has a point; use one decimal mark")
    if 0 < len(percents) < len(written):
        raise refuse(percents[0], "is a percentage, but other numbers are not; use one unit")
    # A number such as 1,024 may have a decimal mark or a thousands separator. If every number is
    # written like that, both readings give the same proportions.
    marked = commas or (points if separator == ";" else [])
    if 0 < len(marked) < len(written) and all(map(_IN_THOUSANDS.fullmatch, marked)):
        raise refuse(
            marked[0],
            "may have a decimal mark or a thousands separator; remove the separator, "
            "or give all numbers the same decimals",
        )
    return np.array(table)


def _value(cell: str, line: int) -> float:
    if cell in _NOTHING:
        return 0.0
    digits = cell.rstrip("%").replace(",", ".")
    if not _is_number(cell) or digits.count(".") > 1:
        fix = "write a number with no unit or thousands separator"
        raise InputError(f"line {line}: {cell[:40]!r} is not an amount; {fix}")
    if not 0 <= (value := float(digits)) < np.inf:
        raise InputError(f"line {line}: {cell[:40]!r} must be finite and not negative")
    return abs(value)  # not -0.0, which would change the hash
