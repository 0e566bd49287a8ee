"""A table as plain text cells, and its form on a terminal. `markup.py` has the forms for papers."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from allreduce_bench.render.terminal import spelled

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
    """Text with the facts that some forms of a table need."""

    value: float | None  # to sort by
    strong: bool
    ditto: str  # what it would say, were that not said by the line above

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
    title: Sequence[str]
    columns: Sequence[str]
    numeric: Sequence[bool]
    lines: Sequence[Sequence[str]]
    notes: Sequence[str] = ()
    keys: int = 0  # first columns that each part must repeat, if it may be split by columns

    @property
    def width(self) -> int:
        """On a terminal, with nothing folded."""
        columns = zip(self.columns, *self.lines)
        return sum(max(len(spelled(cell)) for cell in column) + 2 for column in columns) - 2


def sheet(
    title: Sequence[str],
    lines: Sequence[dict[str, str]],
    words: Iterable[str],
    notes: Sequence[str] = (),
) -> Sheet:
    """A sheet without its empty columns. `words` names the columns that hold no numbers."""
    columns = [name for name in (lines[0] if lines else ()) if any(line[name] for line in lines)]
    numeric = [name not in set(words) for name in columns]
    return Sheet(title, columns, numeric, [[line[c] for c in columns] for line in lines], notes)


def printable(text: str) -> str:
    """Users' text on one line, with nothing in it that a terminal would obey."""
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def shown(text: str) -> str:
    return spelled(printable(text))


def wrapped(title: str, width: int) -> list[str]:
    """A title's lines, broken between its parts rather than inside one."""
    lines: list[str] = []
    for part in title.split(" · "):
        if lines and len(lines[-1]) + len(part) + 3 <= width:
            lines[-1] += f" · {part}"
        else:
            lines += folded(part, width)
    return lines


def folded(text: str, width: int) -> list[str]:
    """In lines, broken at spaces, or inside a spec that is too long at its commas."""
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
        if one.lines:
            console.print()
            _print(console, _table(one, console.width))
        if one.notes:
            console.print()
        for note in one.notes:
            _print(console, Text(shown(note), "dim"))


def _table(one: Sheet, width: int) -> Table:
    tight = one.width > width
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1), pad_edge=False)
    for name, numeric in zip(one.columns, one.numeric):
        table.add_column(
            Text(shown(name).replace(" ", "\n") if tight and numeric else shown(name)),
            justify="right" if numeric else "left",
            no_wrap=numeric,
            overflow="fold",
        )
    for line in one.lines:
        table.add_row(*(Text(shown(c), _STYLES.get(style_of(c), "")) for c in line))
    return table


def style_of(cell: str) -> str:
    """The verdict that it is shown as, if any."""
    word = "best" if is_strong(cell) else cell.partition(" ")[0]
    return word if word in _STYLES else ""


def _print(console: Console, content: Text | Table) -> None:
    """Print with no blanks at the ends of lines, so that the output can be pasted."""
    for segments in console.render_lines(content, pad=False):
        text = Text.assemble(*((spelled(part.text), part.style or "") for part in segments))
        text.rstrip()
        console.print(text, soft_wrap=True)
