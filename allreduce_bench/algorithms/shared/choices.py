"""Read stored results into the table in which `auto:from=PATH` looks up its choices.

The benchmark reads the same files into `Row`s, but a user's program that runs `auto` must not load
the benchmark. Both parse a file with `tables.records`, and take its rules from `results_format.py`.
This module only picks the columns and the rows that `auto` needs.
"""

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

from allreduce_bench.collectives import IN_PLACE
from allreduce_bench.elements import ITEMSIZE
from allreduce_bench.errors import InputError
from allreduce_bench.results_format import CORRECT, RESULTS, results_form
from allreduce_bench.tables import read_text, records


@dataclass(frozen=True, kw_only=True)
class StoredTime:
    """This is one algorithm's time at one size. Its fields are columns of the results."""

    algo: str
    time_us: float
    bytes: int = 0
    collective: str = "allreduce"
    ranks: int = 0
    dtype: str = ""
    topo: str = ""
    source: str = ""
    backend: str = ""
    transport: str = ""
    device: str = ""
    mode: str = ""
    placement: str = IN_PLACE
    parameters: str = ""


class Candidate(NamedTuple):
    """A candidate is an algorithm that `auto` may choose, and says how it was timed."""

    algo: str
    size: int  # in bytes, at which it was timed
    source: str  # measured, emulated or simulated


@dataclass(frozen=True)
class Choices:
    """Choices holds the usable timings of one results file."""

    file: Path
    timings: tuple[StoredTime, ...]

    def rank_counts(self, collective: str) -> list[int]:
        return sorted({each.ranks for each in self.timings if each.collective == collective})

    def candidates(
        self, collective: str, ranks: int, size: int, itemsize: int, setting: Mapping[str, str]
    ) -> list[Candidate]:
        """Return the algorithms timed on `ranks` ranks: nearest size first, then fastest first.

        Each column of `setting` in turn narrows the timings, unless that would leave none. One
        column is `parameters`, which holds the root, for example. If no timing matches that column,
        timings with the collective's default parameters are preferred.
        """
        timings = [t for t in self.timings if (t.collective, t.ranks) == (collective, ranks)]
        for column, value in setting.items():
            timings = [t for t in timings if value and getattr(t, column) == value] or timings
        timings = [t for t in timings if not t.parameters] or timings
        timings = [t for t in timings if ITEMSIZE.get(t.dtype) == itemsize] or timings

        times: dict[Candidate, list[float]] = defaultdict(list)
        for timing in timings:
            times[Candidate(timing.algo, timing.bytes, timings[0].source)].append(timing.time_us)

        def preference(candidate: Candidate) -> tuple[float, int, float]:
            distance = abs(math.log(max(candidate.size, 1) / max(size, 1)))
            return distance, candidate.size, statistics.median(times[candidate])

        return sorted(times, key=preference)


_OF_A_TIMING: dict[str, Any] = {field.name: field.type for field in fields(StoredTime)}
_NOT_A_PLAIN_CALL = ("fault", "groups", "workload")
# These are read only so that a thousands separator is not taken for the file's decimal mark.
_OTHER_NUMBERS = ("ci_low_us", "ci_high_us", "min_us", "algbw_gbs", "busbw_gbs", "speedup")
_FORM = results_form(
    _OF_A_TIMING
    | dict.fromkeys(("status", *_NOT_A_PLAIN_CALL), str)
    | dict.fromkeys(_OTHER_NUMBERS, float)
)


def read_choices(path: Path) -> Choices:
    """Read a run folder or a results CSV. A file is read again only when it has changed."""
    file = path / RESULTS if path.is_dir() else path
    if not file.is_file():
        raise InputError(f"auto:from: {file} does not exist; name a run folder or a results CSV")
    return Choices(file, _read_timings(file.resolve(), file.stat().st_mtime_ns))


@functools.lru_cache(maxsize=4)
def _read_timings(file: Path, modified: int) -> tuple[StoredTime, ...]:
    rows = records(read_text(file), file, _FORM, tell=lambda torn: None)
    return tuple(
        StoredTime(**{name: row[name] for name in _OF_A_TIMING if row.get(name)})
        for row in rows
        if _is_usable(row)
    )


def _is_usable(row: Mapping[str, Any]) -> bool:
    """Return whether `auto` may learn from this row of results.

    The row must have a correct result and a time, and nothing in `_NOT_A_PLAIN_CALL`. Imported
    rows, and those of `vendor` and `auto`, name no schedule that `auto` could run.
    """
    return (
        row["status"] in CORRECT
        and bool(row["time_us"])
        and not any(map(row.get, _NOT_A_PLAIN_CALL))
        and row.get("source") != "imported"
        and row["algo"].partition(":")[0].strip().lower() not in ("vendor", "auto")
    )
