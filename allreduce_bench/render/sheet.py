"""This module defines `Sheet`, a table of text cells, and prints sheets on a terminal.

`markup.py` writes sheets as Markdown and as LaTeX.
"""

import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from allreduce_bench.render.terminal import spelled

_GAP = 2  # characters between two columns
_HEADING = 16  # if a table is too wide, headings of numeric columns wrap at this many characters
_WORDS = 8  # if a table is too wide, a text column may shrink to this many characters

_STYLES = {
    "best": "bold green",
    "tie": "green",
    "faster": "green",
    "masked": "cyan",
    "recovered": "cyan",
    "unsupported": "dim",
    "wrong": "bold red",
    "failed": "bold red",
    "regression": "bold red",
}


class Cell(str):
    """A cell is a string that also carries a number to sort by, and whether to print it bold."""

    value: float | None  # to sort by
    strong: bool
    ditto: str  # the text of a cell that is left blank because it repeats the one above

    def __new__(
        cls, text: str, value: float | None = None, strong: bool = False, ditto: str = ""
    ) -> Self:
        cell = super().__new__(cls, text)
        cell.value, cell.strong, cell.ditto = value, strong, ditto
        return cell


def is_strong(cell: str) -> bool:
    return isinstance(cell, Cell) and cell.strong


@dataclass(frozen=True)
class Sheet:
    """A table with its title and footnotes, which can be printed or exported in any format."""

    title: Sequence[str]
    columns: Sequence[str]
    numeric: Sequence[bool]
    lines: Sequence[Sequence[str]]
    notes: Sequence[str] = ()
    keys: int = 0  # how many leading columns are repeated in each part, if the table is split

    @property
    def width(self) -> int:
        """Return the table's width on a terminal, if no cell is wrapped."""
        columns = zip(self.columns, *self.lines)
        return sum(max(map(_width, column)) + _GAP for column in columns) - _GAP


def sheet(
    title: Sequence[str],
    lines: Sequence[dict[str, str]],
    words: Iterable[str],
    notes: Sequence[str] = (),
) -> Sheet:
    """Build a `Sheet` from lines that are dicts from column name to text.

    Columns that are empty in every line are left out. `words` names the columns that hold text,
    which are aligned left. All other columns are aligned right, as numbers.
    """
    names = list(lines[0]) if lines else []
    columns = [name for name in names if any(line[name] for line in lines)]
    numeric = [name not in set(words) for name in columns]
    return Sheet(title, columns, numeric, [[line[c] for c in columns] for line in lines], notes)


def printable(text: str) -> str:
    """Return `text` with newlines and other unprintable characters replaced by spaces.

    This keeps escape sequences in a user's label from controlling the terminal.
    """
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def shown(text: str) -> str:
    """Return `text` without control characters, and in ASCII if the terminal lacks Unicode."""
    return spelled(printable(text))


def wrapped(title: str, width: int) -> list[str]:
    """Wrap a title into lines of `width` characters, breaking at its " · " where possible."""
    lines: list[str] = []
    for part in title.split(" · "):
        if lines and len(lines[-1]) + len(part) + 3 <= width:
            lines[-1] += f" · {part}"
        else:
            lines += folded(part, width)
    return lines


def folded(text: str, width: int) -> list[str]:
    """Wrap text into lines of `width` characters, breaking at spaces and after commas."""
    lines = [""]
    for word in re.split(r"(?<=[ ,])(?! )", text):
        if len((lines[-1] + word).rstrip()) > width:
            lines.append("")
        lines[-1] += word
    return [part for line in lines for part in textwrap.wrap(line, max(width, 1))]


def print_sheets(sheets: Iterable[Sheet], notes: Sequence[str] = ()) -> None:
    console = Console()
    for note in notes:
        _print(console, Text(shown(note)))
    for index, one in enumerate(sheets):
        if index or notes:
            console.print()
        for number, text in enumerate(one.title):
            for line in wrapped(printable(text), console.width):
                _print(console, Text(spelled(line), "" if number else "bold"))
        for part in _parts(one, console.width):
            console.print()
            width = max(console.width, _least_width(part))  # overflow rather than cut a cell
            _print(console, _table(part, width), width)
        if one.notes:
            console.print()
        for note in one.notes:
            _print(console, Text(shown(note), "dim"))


def _parts(one: Sheet, width: int) -> list[Sheet]:
    """Split a sheet by columns into parts that fit `width`, so that no number is ever cut."""
    if not one.lines:
        return []
    if _least_width(one) <= width:
        return [one]
    # Each part repeats the columns that identify a line: by default, up to the first text column.
    first_words = next((n for n, numeric in enumerate(one.numeric[:3]) if not numeric), 0)
    keys = list(range(one.keys or first_words + 1))
    parts = [keys.copy()]
    for column in range(len(keys), len(one.columns)):
        if parts[-1] != keys and _least_width(_with_columns(one, [*parts[-1], column])) > width:
            parts.append(keys.copy())
        parts[-1].append(column)
    return [_with_columns(one, columns) for columns in parts]


def _with_columns(one: Sheet, columns: Sequence[int]) -> Sheet:
    return replace(
        one,
        columns=[one.columns[n] for n in columns],
        numeric=[one.numeric[n] for n in columns],
        lines=[[line[n] for n in columns] for line in one.lines],
    )


def _least_width(one: Sheet) -> int:
    """Return the width that a sheet needs if its headings and its text columns are wrapped."""
    total = -_GAP
    for numeric, (name, *cells) in zip(one.numeric, zip(one.columns, *one.lines)):
        if numeric:
            total += _GAP + max(map(_width, [*_stacked(name), *cells]))
        else:
            total += _GAP + min(_WORDS, max(map(_width, [name, *cells])))
    return total


def _stacked(heading: str) -> list[str]:
    """Break a column's heading into short lines, for a table that would be too wide otherwise."""
    return [line for word in shown(heading).split(" ") for line in folded(word, _HEADING)]


def _width(text: str) -> int:
    return cell_len(shown(text))


def _table(one: Sheet, width: int) -> Table:
    tight = one.width > width
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1), pad_edge=False)
    for name, numeric in zip(one.columns, one.numeric):
        table.add_column(
            Text("\n".join(_stacked(name)) if tight and numeric else shown(name)),
            justify="right" if numeric else "left",
            no_wrap=numeric,
            overflow="fold",
        )
    for line in one.lines:
        table.add_row(*(Text(shown(c), _STYLES.get(style_of(c), "")) for c in line))
    return table


def style_of(cell: str) -> str:
    """Return the key in `_STYLES` that colours this cell, such as "best" or "wrong".

    Return the empty string for a cell that gets no colour.
    """
    word = "best" if is_strong(cell) else cell.partition(" ")[0]
    return word if word in _STYLES else ""


def _print(console: Console, content: Text | Table, width: int | None = None) -> None:
    """Print with no blanks at the ends of lines, so that the output can be pasted."""
    options = console.options.update_width(width or console.width)
    for segments in console.render_lines(content, options, pad=False):
        text = Text.assemble(*((spelled(part.text), part.style or "") for part in segments))
        text.rstrip()
        console.print(text, soft_wrap=True)
