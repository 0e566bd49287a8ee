"""This module adds up a program's collective calls, for `ARB_STATS=FILE` and for `arb exec`.

The file is a CSV with a line for each kind and size of call, and the plan that ran the calls.
"""

import csv
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from allreduce_bench.collectives import COLLECTIVES
from allreduce_bench.errors import InputError
from allreduce_bench.runtime.native.binding import Tally
from allreduce_bench.writing import is_stream, output

MEETING = "meeting"  # the name of the plan in which ranks only compare their calls
GLOOS_OWN = "Gloo's own"  # in place of a plan's name, for a call that Gloo ran
_COLUMNS: tuple[str, ...] = (
    "collective",
    "dtype",
    "op",
    "bytes",
    "ranks",
    "calls",
    "time_us",
    "plan",
    "transport",
)
_COLUMNS += ("root", "splits")
UNEVEN = "uneven"  # in the column `splits`


class Line(NamedTuple):
    collective: str
    dtype: str
    op: str
    bytes: int  # of the whole vector; with uneven splits, the mean length of this rank's input
    ranks: int
    plan: str
    transport: str
    root: int  # -1 if the collective has none
    splits: str  # UNEVEN, or empty


Totals = dict[Line, tuple[int, float]]  # the number of calls, and their seconds

_totals: dict[Path, Totals] = {}  # for each file, of all groups that have ended in this process
_writing = threading.Lock()
# Under `arb exec`, this function receives each group's totals, even if `ARB_STATS` is unset.
on_group_end: Callable[[Totals], None] | None = None


@dataclass
class Destination:
    """This class sends one group's statistics to the `ARB_STATS` file, `arb exec`, or both."""

    path: Path | None
    transport: str = ""

    @classmethod
    def from_environment(cls) -> Self | None:
        """Return the destination for a new group, or None if nobody wants its statistics.

        Statistics are wanted if `ARB_STATS` names a file, and under `arb exec`. Raise InputError
        now, rather than after the job, if the file cannot be written.
        """
        if not (name := os.environ.get("ARB_STATS")):
            return cls(None) if on_group_end else None
        path = Path(name).expanduser().absolute()
        try:
            path.open("a").close()
        except OSError as error:
            raise InputError(f"ARB_STATS: cannot write {path}: {error.strerror}") from None
        folder = path.resolve().parent  # the new file is written there, and then renamed
        if not (is_stream(path) or os.access(folder, os.W_OK)):
            raise InputError(f"ARB_STATS: cannot write {path}: the folder {folder} is read-only")
        return cls(path)

    def add(self, tallies: Sequence[Tally], plan_names: Mapping[int, str], ranks: int) -> None:
        """Add a finished group's calls to the `ARB_STATS` file, and report them to `arb exec`.

        `plan_names` maps each plan's number to its name, and `ranks` is the size of the group.
        """
        totals: Totals = {}
        for tally in tallies:
            line = self._line(tally, plan_names[tally.plan_number], ranks)
            _count(totals, line, tally.calls, tally.seconds)
        if on_group_end:
            on_group_end(totals)
        if self.path:
            _write(self.path, totals)

    def _line(self, tally: Tally, plan: str, ranks: int) -> Line:
        called = tally.description
        collective, dtype, op = (n.decode() for n in (called.collective, called.type, called.op))
        count, splits = called.count, ""
        if count < 0:
            count, splits = round(tally.sent_bytes / tally.calls / called.itemsize), UNEVEN
        size = count * called.itemsize
        transport = self.transport
        ran_a_schedule = collective in COLLECTIVES and (plan != MEETING or not called.count)
        if not ran_a_schedule and collective != "barrier":
            plan, transport = GLOOS_OWN, "p2p"
        return Line(collective, dtype, op, size, ranks, plan, transport, called.root, splits)


def _count(totals: Totals, line: Line, calls: int, seconds: float) -> None:
    earlier_calls, earlier_seconds = totals.get(line, (0, 0.0))
    totals[line] = earlier_calls + calls, earlier_seconds + seconds


def _write(path: Path, of_group: Totals) -> None:
    """Rewrite the CSV at `path`, with one group's calls added to this process's earlier calls."""
    with _writing:
        totals = _totals.setdefault(path, {})
        for line, (calls, seconds) in of_group.items():
            _count(totals, line, calls, seconds)
        with output(path) as file:
            writer = csv.DictWriter(file, _COLUMNS)
            writer.writeheader()
            for line, (calls, seconds) in sorted(totals.items()):
                root = line.root if line.root >= 0 else ""
                cells = {"root": root, "calls": calls, "time_us": f"{seconds * 1e6:.1f}"}
                writer.writerow(line._asdict() | cells)
