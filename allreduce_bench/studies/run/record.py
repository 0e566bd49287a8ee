"""Write the rows of a real run, and keep track of the cases that are still to be measured."""

import os
import platform
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from allreduce_bench.bench.backends.registry import library_variables
from allreduce_bench.bench.measure.sampling import Result
from allreduce_bench.bench.measure.setting import Setting
from allreduce_bench.bench.results.csv_file import Sample
from allreduce_bench.bench.results.details import Detail
from allreduce_bench.bench.results.folder import FILE_FLAGS, read_info
from allreduce_bench.bench.results.pooling import pool_launches, worst_pool
from allreduce_bench.bench.results.row import CASE, Row
from allreduce_bench.bench.results.statistics import compared
from allreduce_bench.bench.results.tally import Histogram
from allreduce_bench.errors import InputError
from allreduce_bench.plan.registry import VENDOR, is_forced
from allreduce_bench.studies.options import Options
from allreduce_bench.studies.run_writer import RunWriter
from allreduce_bench.studies.tracing import Tracer

RACE = "race"  # the key in run.json under which `arb tune` stores its own state
# The columns that the recorded flags do not fix, so that they can differ when a run is resumed.
_OF_A_LAUNCH = ("backend", "device", "ranks", "hosts", "tuning", "workload", "parameters")


def require_resumable(options: Options, is_race: bool) -> None:
    """Refuse to resume the folder of `arb tune` with `arb run`, or the other way round."""
    if options.resume and (RACE in read_info(options.resume)) != is_race:
        other = "run" if is_race else "tune"
        raise InputError(f"--resume: `arb {other}` wrote {options.resume}; use that command")


class Record:
    """Writes a run's rows, and knows which cases the run folder already has."""

    def __init__(
        self, options: Options, settings: Sequence[Setting], stack: ExitStack, repeats: bool = False
    ) -> None:
        """Create the run folder, or reopen it for `--resume`.

        With `repeats`, a case gets a new row each time that it is added. `arb tune` needs this,
        because it measures a case in several rounds.
        """
        self.tracer = Tracer(options)
        self._writer = RunWriter(options, stack)
        self.folder = self._writer.folder
        if not options.resume:
            self._describe(options, settings)
        self.contended = 0  # new rows during which other programs took CPU time
        # A case that failed with no fault injected is what interrupted the run, so it runs again.
        # The exception is one of the library's own algorithms, which would only fail again.
        ended = (row for row in self.folder.rows if not self.folder.is_cut_short(row))
        done = (r for r in ended if r.status != "failed" or r.fault or is_forced(r.algo))
        self._done = set() if repeats else set(map(_key, done))
        self._drafted: dict[tuple[object, ...], int] = {}  # the numbers of unfinished cases

    @property
    def rows(self) -> list[Row]:
        """Return the folder's rows. If a case has several rows, return only the latest."""
        return list({_key(row): row for row in self.folder.rows}.values())

    def lacks(self, row: Row) -> bool:
        """Return whether the case of this row still has to be measured."""
        return _key(row) not in self._done

    def differences(self, planned: Sequence[Row]) -> list[str]:
        """Return the names of the columns in which a resumed run differs from the stored rows.

        A column such as `ranks` differs if the folder has a value in it that no `planned` row has.
        """

        def values(rows: Sequence[Row], column: str) -> set[object]:
            return {getattr(row, column) for row in rows}

        return [c for c in _OF_A_LAUNCH if values(self.folder.rows, c) - values(planned, c)]

    def _pooled(
        self, launches: Sequence[Result], baseline: Row | None, library: str, caveat: str
    ) -> Row:
        """Merge one case's launches into a row, with the worst status and the combined times."""
        rows = [each.row for each in launches]
        row = pool_launches(rows, [each.times_us for each in launches])
        if tallies := [tally for n in worst_pool(rows) if (tally := launches[n].tally)]:
            row = Histogram(tallies).onto(row)
        row = replace(row, library=library).noted(caveat)
        return compared(row, baseline or (row if row.algo == VENDOR else None))

    def _entry(
        self, row: Row, case: int, launches: Sequence[Result]
    ) -> tuple[Row, Iterator[Sample], list[Detail]]:
        numbered = list(enumerate(launches))
        return (
            replace(row, run=self.folder.run, case=case),
            ((case, n, *line) for n, result in numbered for line in result.samples()),
            [replace(d, case=case, launch=n) for n, result in numbered for d in result.details],
        )

    def add(
        self, launches: Sequence[Result], baseline: Row | None, library: str, caveat: str
    ) -> Row:
        """Merge the launches of one case into a row, and return the row.

        The row is also written, unless the folder already has a finished row for that case.
        """
        row = self._pooled(launches, baseline, library, caveat)
        if self.lacks(row):
            drafted = self._drafted.pop(_key(row), None)
            case = self._writer.next_case() if drafted is None else drafted
            row, samples, details = self._entry(row, case, launches)
            self._writer.add(row, samples, details, launches[-1].cut_short)
            if any(each.contended for each in launches):
                self.contended += 1
        return row

    def draft(self, cases: Iterable[Sequence[Result]], library: str, caveat: str) -> None:
        """Write provisional rows for `cases` that still run, so that a crash loses little."""
        entries, baseline = [], None
        for launches in cases:
            row = self._pooled(launches, baseline, library, caveat)
            baseline = row if row.algo == VENDOR else baseline
            if self.lacks(row):
                if _key(row) not in self._drafted:
                    self._drafted[_key(row)] = self._writer.next_case()
                entries.append(self._entry(row, self._drafted[_key(row)], launches))
        self.folder.draft(entries)

    def finish(self, code: int | None) -> None:
        self._writer.finish(code)

    def _describe(self, options: Options, settings: Sequence[Setting]) -> None:
        """Write the flags, the ranks' hosts and devices, and the environment to run.json.

        `--resume` reads the flags from there.
        """
        copies = self._writer.describe(setting.topology.file for setting in settings)
        if options.replay:
            copies.setdefault(options.replay, str(options.replay.resolve()))
        processes = max((setting.processes for setting in settings), key=len)
        threads = {k: v for k, v in os.environ.items() if k == "OMP_NUM_THREADS"}
        self.folder.describe(
            {
                "flags": {
                    flag: [copies.get(Path(v), v) if flag in FILE_FLAGS else v for v in values]
                    for flag, values in options.flags.items()
                },
                "system": platform.platform(),
                "ranks": [
                    {"rank": rank, "host": process.host.name, "device": process.device}
                    | ({} if process.task is None else {"task": process.task})
                    for rank, process in enumerate(processes)
                ],
                "environment": dict(sorted((library_variables(os.environ) | threads).items())),
            }
        )


def _key(row: Row) -> tuple[object, ...]:
    return (row.label, *(getattr(row, column) for column in CASE))
