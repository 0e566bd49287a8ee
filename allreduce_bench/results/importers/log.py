"""What every importer shares: the log's lines without launchers' prefixes, and making a row."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from allreduce_bench.collectives import ALLREDUCE, Kind
from allreduce_bench.errors import InputError
from allreduce_bench.results.row import Row

# Colours, Open MPI's tags and "function(), file:line," marks can land in the middle of a line.
_TAG = re.compile(
    r"\x1b\[[\d;]*m|\[[^\s\[\]]{0,200},\d+\] ?<std(?:out|err)>:|[A-Za-z_]{1,40}\(\), [\w.]+:\d+,"
)
# A CI job's or container's timestamp, then Slurm's "0:" or Hydra's "[0]".
_PREFIX = re.compile(r"\s*(?:\[?\d{4}-\d\d-\d\d[T ][\d:.,]+Z?\]?\s)?\s*(?:\d+:(?!\d)|\[\d+\])?")
_NUMBER = re.compile(r"-?\d{1,19}(?:\.\d*)?(?:[eE][-+]?\d\d?)?")
MAX_LINE = 2000  # no table's line is longer


@dataclass(frozen=True)
class Hints:
    """What the user says about logs, which cannot say it themselves."""

    ranks: int | None = None
    in_place: bool = False
    label: str | None = None
    collectives: tuple[Kind, ...] = ()


@dataclass(frozen=True)
class Log:
    path: Path
    text: str
    hints: Hints
    tell: Callable[[str], object]
    wanted: tuple[Kind, ...] = (ALLREDUCE,)

    def lines(self) -> Iterator[tuple[int, str]]:
        for number, line in enumerate(re.split(r"\r\n?|\n", self.text), 1):
            line = _TAG.sub(" ", line[:MAX_LINE])
            prefix = _PREFIX.match(line)
            yield number, " ".join(line[prefix.end() if prefix else 0 :].split())

    def say(self, message: str, line: int | None = None) -> None:
        self.tell(self._placed(message, line))

    def error(self, message: str, line: int | None = None) -> InputError:
        return InputError(self._placed(message, line))

    def skipped(self, names: Sequence[str]) -> None:
        """Say which other benchmarks' tables were passed over."""
        if names:
            tables = f"{len(names)} table{'s' * (len(names) > 1)}"
            self.say(f"skipped {tables} of other benchmarks: {', '.join(dict.fromkeys(names))}")

    def vector(self, block: int, ranks: int | None, line: int) -> int:
        """The size of the whole vector, from a table that prints a block's."""
        if not ranks:
            cause = "this table gives a block's size, so its vector's needs the rank count"
            raise self.error(f"{cause}; give that with --ranks", line)
        return block * ranks

    def _placed(self, message: str, line: int | None) -> str:
        return f"{self.path}{f', line {line}' if line else ''}: {message}"


def is_number(word: str) -> bool:
    return bool(_NUMBER.fullmatch(word))


def imported(size: int, time_us: float | None, ranks: int | None, **columns: Any) -> Row:
    """A row of one launch, with the bandwidths that its time gives."""
    given: dict[str, Any] = {"source": "imported", "algo": "vendor", "status": "ok", "launches": 1}
    known = {"collective": columns.get("collective", ALLREDUCE.name), "placement": ""}
    row = Row(bytes=size, ranks=ranks, **given | known)
    return replace(
        row.at(time_us) if time_us is not None and 0 <= time_us < math.inf else row, **columns
    )
