"""The run folder: results.csv, samples.csv, run.json and copies of the files that were used."""

import contextlib
import itertools
import json
import os
import secrets
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

from allreduce_bench.bench.results import csv_file
from allreduce_bench.bench.results.csv_file import SAMPLE_COLUMNS, Sample, naming, output
from allreduce_bench.bench.results.details import DETAILS, Detail, Interval
from allreduce_bench.bench.results.row import COLUMNS, HEADERS, Row
from allreduce_bench.bench.results.tuning import Select, tuning_cell
from allreduce_bench.errors import InputError
from allreduce_bench.results_format import FORMAT, RESULTS
from allreduce_bench.tables import HEAD, line, read_text

SAMPLES, INFO = "samples.csv", "run.json"
_CUT_SHORT = "cut_short"  # in run.json: the cases that `--resume` runs again
DEFAULT_PARENT = Path("arb-results")


def new_run() -> str:
    """A run's name: it sorts by time, and differs between jobs that start in one second."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


def read_info(folder: Path) -> dict[str, Any]:
    try:
        info = json.loads(read_text(folder / INFO))
    except json.JSONDecodeError as error:
        raise InputError(f"{folder / INFO}, line {error.lineno}: {error.msg}") from None
    if not isinstance(info, dict) or not isinstance(info.get("run"), str):
        raise InputError(f"{folder / INFO} names no run; name the folder that `arb run` wrote")
    return info


def older_environment(results: Path) -> dict[str, dict[str, str]]:
    """For a file with no `tuning` column, the variables that its run.json recorded, by run."""
    if not (results.is_file() and results.with_name(INFO).is_file()):
        return {}
    with results.open(encoding="utf-8-sig", errors="replace") as stream:
        header = csv_file.find_header(stream.read(HEAD))
    if not header or "tuning" in header[2]:
        return {}
    info = read_info(results.parent)
    if not isinstance(variables := info.get("environment", {}), dict):
        raise InputError(f"{results.with_name(INFO)}: environment is not a table of variables")
    return {info["run"]: {name: str(value) for name, value in variables.items()}}


def stored_details(files: Iterable[Path]) -> Callable[[Row], list[Detail]]:
    """What lies beside these results files for a row."""
    found: dict[tuple[str, int | None], list[Detail]] = defaultdict(list)
    for file in files:
        beside = [k for k in DETAILS if file.name == RESULTS and file.with_name(k.file).is_file()]
        rows = csv_file.read_rows(file, tell=lambda torn: None) if beside else []
        runs = {row.case: row.run for row in rows if (row.run, row.case) not in found}
        for kind in beside:
            for detail in csv_file.read_details(kind, file.with_name(kind.file)):
                if detail.case in runs:
                    found[runs[detail.case], detail.case].append(detail)
    return lambda row: found.get((row.run, row.case), [])


class RunFolder:
    """Everything reaches the disk when it is given, so a killed run keeps its finished cases."""

    def __init__(self, path: Path, info: dict[str, Any], rows: list[Row]) -> None:
        self.path = path
        self.run: str = info["run"]
        self.info = info
        self.rows = rows
        self._made: list[Path] = []  # what `discard_if_empty` may remove, innermost last
        self._drafts: dict[int | None, dict[str, str]] = {}  # by case, its lines in each file
        self._settled: dict[str, int] = {}  # the bytes of each file that come before the drafts

    @classmethod
    def create(cls, out: Path | None = None) -> "RunFolder":
        """Claim `out`, or a new folder inside it if it already holds results."""
        run = new_run()
        path = out or DEFAULT_PARENT / run
        if path.exists() and not path.is_dir():
            raise InputError(f"--out: {path} is a file; name a folder")
        made = [folder for folder in reversed([path, *path.parents]) if not folder.exists()]
        while not _claim(path):
            run = new_run()
            path = (out or DEFAULT_PARENT) / run
            made = [path]
        folder = cls(path, {"format": FORMAT, "run": run}, [])
        folder._made = [*made, path / RESULTS, path / SAMPLES, path / INFO]
        folder._append(RESULTS, line(COLUMNS))
        folder._append(SAMPLES, line(SAMPLE_COLUMNS))
        folder.describe({})
        return folder

    @classmethod
    def reopen(cls, path: Path, select: Select) -> "RunFolder":
        """Go on with an interrupted run, dropping whatever belongs to an unfinished case.

        What a soak saw cannot be measured again, so that stays.
        """
        for name in (INFO, RESULTS):
            if not (path / name).is_file():
                raise InputError(f"{path} has no {name}; name the folder that `arb run` wrote")
        info, rows = read_info(path), csv_file.read_rows(path / RESULTS, tell=lambda torn: None)
        if any(row.case is None for row in rows):
            raise InputError(f"{path / RESULTS}: a row has no case number; restore that column")
        if environment := older_environment(path / RESULTS).get(info["run"]):
            rows = [replace(r, tuning=tuning_cell(select(r.backend, environment))) for r in rows]
        details = stored_details([path / RESULTS])
        soaked = {r.case for r in rows if any(isinstance(d, Interval) for d in details(r))}
        dropped = set(info.get(_CUT_SHORT, ())) - soaked
        folder = cls(path, info, [row for row in rows if row.case not in dropped])
        finished = {str(row.case) for row in folder.rows}
        samples = csv_file.read_sample_lines(path / SAMPLES) if (path / SAMPLES).exists() else ""
        kept = [s for s in samples.splitlines(True) if s.partition(",")[0] in finished]
        for file in (path / RESULTS, path / SAMPLES):
            ours = (*HEADERS, SAMPLE_COLUMNS)
            if file.exists() and not csv_file.has_header(file, *ours):  # it may hold users' cells
                folder._copy(file, file.with_stem(f"{file.stem}-edited"))
        folder._replace(SAMPLES, "".join([line(SAMPLE_COLUMNS), *kept]))
        for kind in (kind for kind in DETAILS if (path / kind.file).exists()):
            own = [astuple(d) for row in folder.rows for d in details(row) if isinstance(d, kind)]
            folder._replace(kind.file, "".join(map(line, [csv_file.columns_of(kind), *own])))
        lines = [COLUMNS, *(row.cells(COLUMNS) for row in folder.rows)]
        folder._replace(RESULTS, "".join(map(line, lines)))
        if info.get(_CUT_SHORT):
            folder.describe({_CUT_SHORT: [case for case in info[_CUT_SHORT] if case in soaked]})
        folder._made = []
        return folder

    def describe(self, info: Mapping[str, Any]) -> None:
        """Merge `info` into run.json."""
        self.info |= info
        self._replace(INFO, json.dumps(self.info, indent=2, default=str) + "\n")

    def keep(self, file: Path) -> Path:
        """Copy a file that the run used into the folder, under its own name if that is free."""
        return self._copy(file, file)

    def add(
        self,
        row: Row,
        samples: Iterable[Sample] = (),
        cut_short: bool = False,
        details: Sequence[Detail] = (),
    ) -> None:
        """Append a case. The row goes last: it marks the case as done, unless `cut_short`."""
        if cut_short:
            self._mark(row, True)
        lines = self._lines(row, samples, details)
        if self._drafts:
            self._drafts.pop(row.case, None)
            self._rewrite(lines)
        else:
            for name, text in lines.items():
                self._append(name, text)
        self._mark(row, cut_short)
        self.rows.append(row)

    def draft(self, cases: Iterable[tuple[Row, Iterable[Sample], Sequence[Detail]]]) -> None:
        """Write cases as they stand so far. Each counts as cut short, until `add` replaces it."""
        for row, samples, details in cases:
            self._mark(row, True)
            self._drafts[row.case] = self._lines(row, samples, details)
        self._rewrite({})
        self._made = []

    def _lines(
        self, row: Row, samples: Iterable[Sample], details: Sequence[Detail]
    ) -> dict[str, str]:
        found = {SAMPLES: csv_file.sample_lines(samples)}
        for kind in DETAILS:
            if own := [astuple(each) for each in details if isinstance(each, kind)]:
                if not (self.path / kind.file).exists():
                    self._replace(kind.file, line(csv_file.columns_of(kind)))
                found[kind.file] = "".join(map(line, own))
        return found | {RESULTS: line(row.cells(COLUMNS))}

    def is_cut_short(self, row: Row) -> bool:
        return row.case in self.info.get(_CUT_SHORT, ())

    def _mark(self, row: Row, cut_short: bool) -> None:
        if cut_short != self.is_cut_short(row):
            others = [case for case in self.info.get(_CUT_SHORT, ()) if case != row.case]
            self.describe({_CUT_SHORT: others + [row.case] * cut_short})

    def _rewrite(self, final: Mapping[str, str]) -> None:
        """Put `final` lines, and then the drafts, in place of the last drafts."""
        names = {*final, *self._settled, *(name for own in self._drafts.values() for name in own)}
        for name in sorted(names, key=lambda name: name == RESULTS):
            kept = self._settled.get(name, (self.path / name).stat().st_size)
            drafts = (own.get(name, "") for own in self._drafts.values())
            self._replace(name, "".join([final.get(name, ""), *drafts]), kept)
            self._settled[name] = kept + len(final.get(name, "").encode())
        if not self._drafts:
            self._settled.clear()

    def discard_if_empty(self) -> None:
        """Leave nothing behind from a run that gave no row."""
        if not self.rows:
            for path in reversed(self._made):
                with contextlib.suppress(OSError):  # a folder that others have written to stays
                    path.rmdir() if path.is_dir() else path.unlink()

    def _copy(self, file: Path, like: Path) -> Path:
        content = file.read_bytes()
        for number in itertools.count(1):
            copy = self.path / (like.name if number == 1 else f"{like.stem}-{number}{like.suffix}")
            if not copy.exists():
                self._made.append(copy)
                with naming(copy):
                    copy.write_bytes(content)
            if copy.is_file() and copy.read_bytes() == content:
                break
        return copy

    def _append(self, name: str, text: str) -> None:
        with output(self.path / name, "a") as stream:
            stream.write(text)

    def _replace(self, name: str, text: str, kept: int = 0) -> None:
        """All at once: the file's first `kept` bytes, and then `text`."""
        draft = self.path / f".{name}.new"
        try:
            with naming(self.path / name):
                if kept:
                    os.truncate(shutil.copyfile(self.path / name, draft), kept)
                with draft.open("ab" if kept else "wb") as stream:
                    stream.write(text.encode())
            draft.replace(self.path / name)
        finally:
            draft.unlink(missing_ok=True)


def _claim(path: Path) -> bool:
    """Create results.csv in `path`. Of several jobs that try at once, one succeeds."""
    path.mkdir(parents=True, exist_ok=True)
    if (path / INFO).exists() or (path / SAMPLES).exists():
        return False
    try:
        (path / RESULTS).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
