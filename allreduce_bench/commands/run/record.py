"""What a run leaves behind: its folder, its CSV and the description that `--resume` reads."""

import importlib.metadata
import itertools
import os
import platform
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from allreduce_bench import __version__
from allreduce_bench.bench.backends.registry import library_variables, tuning_variables
from allreduce_bench.bench.measure.sampling import Result
from allreduce_bench.bench.measure.setting import Setting
from allreduce_bench.bench.results.csv_file import RowWriter, Sample, output
from allreduce_bench.bench.results.details import Detail
from allreduce_bench.bench.results.folder import RunFolder, read_info
from allreduce_bench.bench.results.pooling import pool_launches, worst_pool
from allreduce_bench.bench.results.row import CASE, Row
from allreduce_bench.bench.results.statistics import compared
from allreduce_bench.bench.results.tally import Tally
from allreduce_bench.commands.options import Options
from allreduce_bench.commands.tracing import Tracer
from allreduce_bench.errors import InputError
from allreduce_bench.plan.registry import VENDOR, is_forced

RACE = "race"  # in the run.json of `arb tune`: what it needs beside the flags
# What the recorded flags leave to the launch.
_OF_A_LAUNCH = ("backend", "device", "ranks", "hosts", "tuning", "workload")
_FILES = ("topo", "plugin", "replay")
_LARGEST_COPY = 16 << 20  # bytes of a replayed file


def require_resumable(options: Options, is_race: bool) -> None:
    if options.resume and (RACE in read_info(options.resume)) != is_race:
        other = "run" if is_race else "tune"
        raise InputError(f"--resume: `arb {other}` wrote {options.resume}; use that command")


class Record:
    def __init__(
        self, options: Options, settings: Sequence[Setting], stack: ExitStack, repeats: bool = False
    ) -> None:
        """If it `repeats`, a case gets a row for each time that it is added."""
        self.tracer = Tracer(options)
        if options.resume:
            self.folder = RunFolder.reopen(options.resume, tuning_variables)
        else:
            self.folder = RunFolder.create(options.out)
            stack.callback(self.folder.discard_if_empty)
            self._describe(options, settings)
        self.finish(None)
        self.contended = 0  # new rows during which other programs took CPU time
        # A case that failed with no fault injected is what interrupted the run, unless the
        # library's own algorithm did that, and would again.
        ended = (row for row in self.folder.rows if not self.folder.is_cut_short(row))
        done = (r for r in ended if r.status != "failed" or r.fault or is_forced(r.algo))
        self._done = set() if repeats else set(map(_key, done))
        last = max((row.case or 0 for row in self.folder.rows), default=-1)
        self._numbers = itertools.count(last + 1)
        self._drafted: dict[tuple[object, ...], int] = {}  # the numbers of unfinished cases
        self._writer = RowWriter(stack.enter_context(output(options.csv))) if options.csv else None
        for row in self.folder.rows if self._writer else ():
            self._writer.add(row)  # type: ignore[union-attr]

    @property
    def rows(self) -> list[Row]:
        """The last row of each case."""
        return list({_key(row): row for row in self.folder.rows}.values())

    def lacks(self, row: Row) -> bool:
        return _key(row) not in self._done

    def differences(self, planned: Sequence[Row]) -> list[str]:
        """The columns in which a row of the folder is like none of the `planned`."""

        def values(rows: Sequence[Row], column: str) -> set[object]:
            return {getattr(row, column) for row in rows}

        return [c for c in _OF_A_LAUNCH if values(self.folder.rows, c) - values(planned, c)]

    def _pooled(
        self, launches: Sequence[Result], baseline: Row | None, library: str, caveat: str
    ) -> Row:
        """One case's launches as a row: the worst outcome, with the times of all."""
        rows = [each.row for each in launches]
        row = pool_launches(rows, [each.times_us for each in launches])
        if tallies := [tally for n in worst_pool(rows) if (tally := launches[n].tally)]:
            row = Tally(tallies).onto(row)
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
        row = self._pooled(launches, baseline, library, caveat)
        if self.lacks(row):
            drafted = self._drafted.pop(_key(row), None)
            case = next(self._numbers) if drafted is None else drafted
            row, samples, details = self._entry(row, case, launches)
            self.folder.add(row, samples, launches[-1].cut_short, details)
            self.contended += any(each.contended for each in launches)
            if self._writer:
                self._writer.add(row)
        return row

    def draft(self, cases: Iterable[Sequence[Result]], library: str, caveat: str) -> None:
        """Put cases that are still running on the disk, each with its launches so far."""
        entries, baseline = [], None
        for launches in cases:
            row = self._pooled(launches, baseline, library, caveat)
            baseline = row if row.algo == VENDOR else baseline
            if self.lacks(row):
                if _key(row) not in self._drafted:
                    self._drafted[_key(row)] = next(self._numbers)
                entries.append(self._entry(row, self._drafted[_key(row)], launches))
        self.folder.draft(entries)

    def finish(self, code: int | None) -> None:
        """Keep the exit code, which a launcher may replace by that of a rank that was killed."""
        self.folder.describe({"exit_code": code})

    def _describe(self, options: Options, settings: Sequence[Setting]) -> None:
        files = [options.config, *options.plugin, *(s.topology.file for s in settings)]
        if options.replay and options.replay.stat().st_size <= _LARGEST_COPY:
            files.append(options.replay)
        copies = {file: self.folder.keep(file).name for file in filter(None, files)}
        if options.replay:
            copies.setdefault(options.replay, str(options.replay.resolve()))
        versions = {"arb": __version__, "python": platform.python_version()}
        for name in ("torch", "mpi4py", "numpy"):
            found = next(iter(importlib.metadata.distributions(name=name)), None)
            versions |= {name: found.version} if found else {}
        processes = max((setting.processes for setting in settings), key=len)
        threads = {k: v for k, v in os.environ.items() if k == "OMP_NUM_THREADS"}
        self.folder.describe(
            {
                "command": ["arb", *sys.argv[1:]],
                "flags": {
                    flag: [copies.get(Path(v), v) if flag in _FILES else v for v in values]
                    for flag, values in options.flags.items()
                },
                "versions": versions,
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
