"""`ARB_STATS=FILE`: a CSV that says what a program's collectives were, and what ran them."""

import csv
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from allreduce_bench.collectives import COLLECTIVES
from allreduce_bench.errors import InputError
from allreduce_bench.runtime.native.binding import Tally
from allreduce_bench.writing import is_stream, output

MEETING = "meeting"  # the name of the plan in which ranks only compare their calls
_COLUMNS = ("collective", "dtype", "op", "bytes", "ranks", "calls", "time_us", "plan", "transport")


class _Line(NamedTuple):
    collective: str
    dtype: str
    op: str
    bytes: int  # of the whole vector, or -1 where ranks differ
    ranks: int
    plan: str
    transport: str


# For each file, the calls and the seconds of all groups that have ended in this process.
_totals: dict[Path, dict[_Line, tuple[int, float]]] = {}
_writing = threading.Lock()


@dataclass
class Destination:
    """Where one group's statistics go when the group ends."""

    path: Path
    transport: str = ""

    @classmethod
    def from_environment(cls) -> Self | None:
        """Raises an InputError now, and not after the job, if the file cannot be written."""
        if not (name := os.environ.get("ARB_STATS")):
            return None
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
        """Write the file anew, with these calls added to those of earlier groups."""
        with _writing:
            totals = _totals.setdefault(self.path, {})
            for tally in tallies:
                line = self._line(tally, plan_names[tally.plan_number], ranks)
                calls, seconds = totals.get(line, (0, 0.0))
                totals[line] = calls + tally.calls, seconds + tally.seconds
            with output(self.path) as file:
                writer = csv.DictWriter(file, _COLUMNS)
                writer.writeheader()
                for line, (calls, seconds) in sorted(totals.items()):
                    size = line.bytes if line.bytes >= 0 else ""
                    measured = {"bytes": size, "calls": calls, "time_us": f"{seconds * 1e6:.1f}"}
                    writer.writerow(line._asdict() | measured)

    def _line(self, tally: Tally, plan: str, ranks: int) -> _Line:
        called = tally.description
        collective, dtype, op = (n.decode() for n in (called.collective, called.type, called.op))
        size = called.count * called.itemsize if called.count >= 0 else -1
        transport = self.transport
        ran_a_schedule = collective in COLLECTIVES and (plan != MEETING or not size)
        if not ran_a_schedule and collective != "barrier":
            plan, transport = "Gloo's own", "p2p"
        return _Line(collective, dtype, op, size, ranks, plan, transport)
