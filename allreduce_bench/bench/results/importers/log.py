"""All importers share this code, which cleans up a log's lines and builds imported rows."""

import html
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

from allreduce_bench.bench.results.row import Row
from allreduce_bench.collectives import ALLREDUCE, Kind
from allreduce_bench.errors import InputError
from allreduce_bench.units import format_count

# Colours, Open MPI's tags and "function(), file:line," marks can land in the middle of a line.
_TAG = re.compile(
    r"\x1b\[[\d;]*m|\[[^\s\[\]]{0,200},\d+\] ?<std(?:out|err)>:|[A-Za-z_]{1,40}\(\), [\w.]+:\d+,"
)
# This captures the prefix before a comment's `#`, or before a heading that has lost its `#`.
_LEAD = re.compile(
    r"((?:[^#]|#\d){0,200}?)"
    r"(?:#(?:[\s#-]|$|bytes)|OSU MPI|Size Avg|Using devices|Rank \d+ (?:Group|Pid))"
)
_MOST_PREFIXES = 8
_DOCKER = re.compile(r'^\{"log": ?("(?:[^"\\\n]|\\["\\/bfnrt]|\\u[\da-fA-F]{4})*+")', re.MULTILINE)
_NUMBER = re.compile(r"-?\d{1,19}(?:\.\d*)?(?:[eE][-+]?\d\d?)?")
# What MPI libraries, launchers and benchmarks print when a run dies.
NOT_VALIDATED = "not validated"  # the note of a row whose result the tool did not check
CRASH = re.compile(
    r"(?:Application error code|BAD TERMINATION|MPI_ABORT was invoked|Fatal error in|Abort\(\d+\)"
    r"|An error occurred in|exited on signal|Signal: \w|Segmentation fault|Bus error"
    r"|DUE TO TIME LIMIT).{0,200}"
)
MAX_LINE = 2000  # no table's line is longer


@dataclass(frozen=True)
class Hints:
    """These are the facts and choices that the user gives on the command line for reading logs."""

    ranks: int | None = None
    in_place: bool = False
    label: str | None = None
    collectives: tuple[Kind, ...] = ()


@dataclass(frozen=True)
class Log:
    """This is the text of one log, with what its importers need.

    `tell` is the function that shows a message to the user. `wanted` lists the collectives to
    import.
    """

    path: Path
    text: str
    hints: Hints
    tell: Callable[[str], object]
    wanted: tuple[Kind, ...] = (ALLREDUCE,)

    @cached_property
    def lines(self) -> list[tuple[int, str]]:
        """Return (line number, text) for each line, cleaned for parsing.

        Colour codes, mpirun's tags, prefixes such as timestamps, and a leading `#` are removed. The
        `#` is removed because a log that was pasted through Markdown has lost it, and must read the
        same.
        """
        lines = [" ".join(_TAG.sub(" ", line[:MAX_LINE]).split()) for line in _split(self.text)]
        shapes = (re.escape(shape) for shape in _prefixes(lines))
        either = "|".join(shape.replace("0", r"\d+").replace(r"\ ", " ?") for shape in shapes)
        prefix = re.compile(f"^(?:{either})?[# ]*")
        return [(number, prefix.sub("", line)) for number, line in enumerate(lines, 1)]

    @property
    def unrepeated(self) -> list[tuple[int, str]]:
        """Return `lines` without consecutive duplicates, which some loggers write."""
        return [next(same) for _, same in groupby(self.lines, lambda line: line[1])]

    def originals(self) -> Iterator[tuple[str, "Log"]]:
        """Yield (message, repaired log) for each repair that changes the log's text.

        The repairs undo line wrapping by a terminal, escaping for HTML, and Docker's JSON log
        format. The message tells the user which repair was made.
        """
        for happened, undo in _UNDOING.items():
            if (text := undo(self.text)) and text != self.text:
                yield happened, replace(self, text=text)

    def stray(self, text: str, columns: int, line: int) -> None:
        """Warn if `text`, a line that was not read as a table row, ends like a row.

        It does if its last `columns` words start with a size and include a time.
        """
        size, *figures = text.split()[-columns:] or [""]
        if size.isdecimal() and len(figures) == columns - 1 and any(map(is_time, figures)):
            self.say(
                "skipped a line that may be a row, because its prefix differs from the other lines",
                line,
            )

    def broken(self, what: str, line: int) -> None:
        """Tell the user that `what` was skipped because the log is damaged at this line."""
        self.say(
            f"skipped {what}; was the log cut short, wrapped or mixed with other output?", line
        )

    def cut_short(self, crash: str, line: int | None = None) -> None:
        """Warn that a run died midway. Its rows are valid, but later sizes may be missing."""
        self.say(f"this run may have been cut short: {crash}", line)

    def say(self, message: str, line: int | None = None) -> None:
        self.tell(self._placed(message, line))

    def error(self, message: str, line: int | None = None) -> InputError:
        return InputError(self._placed(message, line))

    def skipped(self, tables: Sequence[tuple[str, Kind | None]]) -> None:
        """Tell the user which `tables` were not imported, because they are not wanted.

        Each table is a pair: the name of its benchmark, and its collective, or None if arb lacks
        that collective.
        """
        unwanted = [(name, kind) for name, kind in tables if kind not in self.wanted]
        if unwanted:
            names = ", ".join(dict.fromkeys(name for name, _ in unwanted))
            message = f"skipped {format_count(len(unwanted), 'table')} of other benchmarks: {names}"
            if readable := dict.fromkeys(kind.name for _, kind in unwanted if kind):
                message += f"; to read more, give --collective {','.join(readable)}, or all"
            self.say(message)

    def vector(self, block: int, ranks: int | None, line: int) -> int:
        """Return the size of the whole vector, given the size of one rank's `block`.

        Raise InputError, which cites `line`, if the number of ranks is unknown.
        """
        if not ranks:
            cause = (
                "this table gives the size of one rank's block, "
                "so the vector's size needs the rank count"
            )
            raise self.error(f"{cause}; give that with --ranks", line)
        return block * ranks

    def _placed(self, message: str, line: int | None) -> str:
        return f"{self.path}{f', line {line}' if line else ''}: {message}"


def _prefixes(lines: Sequence[str]) -> list[str]:
    """Return the prefixes that a launcher or a logger put before the lines, longest first.

    A prefix counts if it is the most common text before comments, or if it comes before two
    comments in a row. Each number in a prefix is replaced by 0, because times and ranks vary from
    line to line.
    """
    leads = [match and re.sub(r"\d+", "0", match[1].strip()) for match in map(_LEAD.match, lines)]
    usual = Counter(lead for lead in leads if lead is not None).most_common(1)
    # A bare number is not taken as a prefix, because it could be the size in a table's row.
    others = Counter(a for a, b in pairwise(leads) if a and a == b and a.split()[0] != "0")
    return sorted({lead for lead, _ in usual + others.most_common(_MOST_PREFIXES)}, key=len)[::-1]


def _split(text: str) -> list[str]:
    return re.split(r"\r\n?|\n", text)


def _unwrapped(text: str) -> str:
    """Join the lines that a terminal wrapped, taking the longest line as the terminal's width."""
    lines = _split(text)
    width = max(map(len, lines))
    if sum(len(line) == width for line in lines) < 2:
        return text
    return "".join(line if len(line) == width else line + "\n" for line in lines)


def _from_docker(text: str) -> str:
    """Return the messages in Docker's log file, which has a JSON object on each line."""
    messages = "".join(json.loads(message, strict=False) for message in _DOCKER.findall(text))
    return messages.encode(errors="replace").decode()  # JSON can hold half a character


def _from_html(text: str) -> str:
    return re.sub(r"&#?\w{1,8};", lambda escape: html.unescape(escape[0]), text)


_UNDOING: dict[str, Callable[[str], str]] = {
    "its lines were wrapped, and are joined again": _unwrapped,
    "it was escaped for HTML, and the escapes were undone": _from_html,
    "it is Docker's log file, whose messages are read": _from_docker,
}


def is_time(word: str) -> bool:
    """Return whether `word` is a number with two or more decimals, as OSU and IMB print times.

    A number with fewer decimals was cut short.
    """
    return bool(re.fullmatch(r"\d{1,19}\.\d{2,}", word))


def is_number(word: str) -> bool:
    return bool(_NUMBER.fullmatch(word))


def imported(size: int | None, time_us: float | None, ranks: int | None, **columns: Any) -> Row:
    """Return a result row for one measurement in a log. `columns` sets further fields.

    The bandwidths are computed from the time, unless `columns` gives them.
    """
    given: dict[str, Any] = {"source": "imported", "algo": "vendor", "status": "ok", "launches": 1}
    known = {"collective": columns.get("collective", ALLREDUCE.name), "placement": ""}
    row = Row(bytes=size, ranks=ranks, **given | known)
    if time_us is not None and 0 <= time_us < math.inf:
        row = row.at(time_us)
    return replace(row, **columns)


def marked_wrong(row: Row, why: str) -> Row:
    """Return `row` with the status `wrong`, and with `why` in its note.

    This is for a failed validation that the log reports outside its table.
    """
    notes = [note for note in row.note.split("; ") if note != NOT_VALIDATED]
    return replace(row, status="wrong", max_error=None, note="").noted(why, *notes)
