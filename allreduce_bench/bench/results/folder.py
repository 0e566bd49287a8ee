"""A run folder holds results.csv, samples.csv, run.json and copies of the run's input files."""

import contextlib
import itertools
import json
import secrets
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

from allreduce_bench.bench.results import csv_file
from allreduce_bench.bench.results.csv_file import SAMPLE_COLUMNS, Sample
from allreduce_bench.bench.results.details import DETAILS, Detail, Interval
from allreduce_bench.bench.results.lock import LOCK, FolderLock
from allreduce_bench.bench.results.row import COLUMNS, HEADERS, Row
from allreduce_bench.bench.results.tuning import Select, tuning_cell
from allreduce_bench.errors import InputError
from allreduce_bench.results_format import FORMAT, RESULTS
from allreduce_bench.tables import HEAD, line, read_text
from allreduce_bench.writing import append, replacing, write_file

SAMPLES = "samples.csv"
INFO = "run.json"
CURVE = "reliability.csv"
ENV = "tuning.env"
OWN_FILES = (RESULTS, SAMPLES, INFO, CURVE, ENV, LOCK, *(kind.file for kind in DETAILS))
FILE_FLAGS = ("topo", "plugin", "replay", "matrix")  # their files are copied into the folder
DEFAULT_PARENT = Path("arb-results")

# Keys of run.json
_CUT_SHORT = "cut_short"  # the cases that `--resume` runs again
_COPIES = "copies"  # the names of the files that were copied into the folder


def new_run() -> str:
    """Return a name for a new run: the date and time, and a random suffix.

    The suffix keeps apart jobs that start in the same second.
    """
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


def read_info(folder: Path) -> dict[str, Any]:
    """Return the content of the folder's run.json."""
    try:
        info = json.loads(read_text(folder / INFO))
    except json.JSONDecodeError as error:
        raise InputError(f"{folder / INFO}, line {error.lineno}: {error.msg}") from None
    if not isinstance(info, dict) or not isinstance(info.get("run"), str):
        raise InputError(f"{folder / INFO} names no run; name the folder that `arb run` wrote")
    return info


def unfinished_runs_inside(folder: Path) -> list[Path]:
    """Return the subfolders of `folder` that hold an unfinished run which can be resumed.

    A run goes to such a subfolder if its `--out` folder already holds results.
    """
    unfinished = []
    for file in sorted(folder.glob(f"*/{INFO}")):
        with contextlib.suppress(InputError, OSError):  # a damaged run cannot be resumed
            info = read_info(file.parent)
            is_resumable = "flags" in info  # a simulation stores no flags
            is_unfinished = "exit_code" in info and info["exit_code"] is None
            if is_resumable and is_unfinished:
                unfinished.append(file.parent)
    return unfinished


def files_of_run(folder: Path) -> set[str]:
    """Return the names of the files that belong to the run in `folder`, if it holds a run."""
    if sum((folder / name).is_file() for name in (RESULTS, SAMPLES, INFO)) < 2:
        return set()
    names = set(OWN_FILES)
    with contextlib.suppress(InputError, OSError, TypeError, AttributeError):  # a damaged run.json
        info = read_info(folder)
        names.update(info.get(_COPIES, ()))
        for flag in FILE_FLAGS:  # older folders have no list of copies
            names.update(info.get("flags", {}).get(flag, ()))
    return names


def older_environment(results: Path) -> dict[str, dict[str, str]]:
    """Return `{run name: environment variables}` for an old results file.

    Files from before the `tuning` column have these variables only in the run.json beside them. For
    any other file the result is empty.
    """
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
    """Return a function that gives a row's lines from soak.csv, stalls.csv and replay.csv.

    Those tables are read from the folders of the given results files.
    """
    found: dict[tuple[str, int | None], list[Detail]] = defaultdict(list)
    for file in files:
        beside = [kind for kind in DETAILS if file.with_name(kind.file).is_file()]
        if file.name != RESULTS or not beside:
            continue
        rows = csv_file.read_rows(file, tell=lambda torn: None)
        runs = {row.case: row.run for row in rows if (row.run, row.case) not in found}
        for kind in beside:
            for detail in csv_file.read_details(kind, file.with_name(kind.file)):
                if detail.case in runs:
                    found[runs[detail.case], detail.case].append(detail)
    return lambda row: found.get((row.run, row.case), [])


class RunFolder:
    """This is a run folder that this process is writing. It stays locked until `close`.

    Each case is written as soon as it finishes, so a killed run keeps its finished cases. A soak (a
    `--duration` run) also writes *drafts*: provisional lines for the cases that are still running,
    at the end of each file.
    """

    def __init__(self, path: Path, info: dict[str, Any], lock: FolderLock) -> None:
        self.path = path
        self.run: str = info["run"]
        self.info = info
        self.rows: list[Row] = []
        self._lock = lock
        self._made: list[Path] = []  # what to remove if the run gives no row, innermost last
        self._drafts: dict[int | None, dict[str, str]] = {}  # by case, its lines in each file
        self._final_bytes: dict[str, int] = {}  # how much of each file comes before the drafts

    @classmethod
    def create(cls, out: Path | None = None) -> "RunFolder":
        """Start a run in `out`, or in a new folder inside `out` if `out` already holds results."""
        run = new_run()
        path = out or DEFAULT_PARENT / run
        if path.exists() and not path.is_dir():
            raise InputError(f"--out: {path} is a file; name a folder")
        made = [folder for folder in reversed([path, *path.parents]) if not folder.exists()]
        while not _claim(path):
            run = new_run()
            path = (out or DEFAULT_PARENT) / run
            made = [path]
        folder = cls(path, {"format": FORMAT, "run": run}, FolderLock(path))
        folder._made = [*made, path / RESULTS, path / SAMPLES, path / INFO]
        write_file(path / RESULTS, line(COLUMNS))
        write_file(path / SAMPLES, line(SAMPLE_COLUMNS))
        folder.describe({})
        return folder

    @classmethod
    def reopen(cls, path: Path, select: Select) -> "RunFolder":
        """Open the folder of an interrupted run to resume it. Refuse if the run is still going."""
        for name in (INFO, RESULTS):
            if not (path / name).is_file():
                raise InputError(f"{path} has no {name}; name the folder that `arb run` wrote")
        lock = FolderLock(path)
        try:
            folder = cls(path, read_info(path), lock)
            folder._drop_unfinished_cases(select)
        except BaseException:
            lock.release()
            raise
        return folder

    def close(self) -> None:
        """Release the lock. If this is a new run that wrote no row, remove what it created."""
        self._lock.release()
        if not self.rows:
            for path in reversed(self._made):
                with contextlib.suppress(OSError):  # a folder that others have written to stays
                    if path.is_dir():
                        path.rmdir()
                    else:
                        path.unlink()

    def describe(self, info: Mapping[str, Any]) -> None:
        """Merge `info` into run.json."""
        self.info |= info
        write_file(self.path / INFO, json.dumps(self.info, indent=2, default=str) + "\n")

    def keep(self, file: Path) -> Path:
        """Copy an input file into the folder, and return the path of the copy.

        The copy keeps the file's name, with a number added if a different file has that name.
        """
        copy = self._copy(file, file)
        self.describe({_COPIES: [*dict.fromkeys([*self.info.get(_COPIES, ()), copy.name])]})
        return copy

    def add(
        self,
        row: Row,
        samples: Iterable[Sample] = (),
        cut_short: bool = False,
        details: Sequence[Detail] = (),
    ) -> None:
        """Append a case's samples, details and row to the files.

        The row is written last, because a row marks its case as finished. If `cut_short` is set,
        run.json lists the case as unfinished.
        """
        if cut_short:
            self._mark(row, cut_short=True)
        lines = self._lines(row, samples, details)
        if self._drafts:
            self._drafts.pop(row.case, None)
            self._rewrite_drafts(lines)
        else:
            for name, text in lines.items():
                append(self.path / name, text)
        self._mark(row, cut_short)
        self.rows.append(row)

    def draft(self, cases: Iterable[tuple[Row, Iterable[Sample], Sequence[Detail]]]) -> None:
        """Write provisional results for cases that are still running, replacing earlier drafts.

        run.json lists each of these cases as unfinished, until `add` writes its final result.
        """
        for row, samples, details in cases:
            self._mark(row, cut_short=True)
            self._drafts[row.case] = self._lines(row, samples, details)
        self._rewrite_drafts({})
        self._made = []

    def is_cut_short(self, row: Row) -> bool:
        return row.case in self.info.get(_CUT_SHORT, ())

    def _drop_unfinished_cases(self, select: Select) -> None:
        """Rewrite the files without the unfinished cases, so that `--resume` runs them again.

        The cases of a soak (a `--duration` run) are kept, because the events that a soak recorded
        cannot be measured again.
        """
        results, samples = self.path / RESULTS, self.path / SAMPLES
        rows = csv_file.read_rows(results, tell=lambda torn: None)
        if any(row.case is None for row in rows):
            raise InputError(f"{results}: a row has no case number; restore that column")
        if environment := older_environment(results).get(self.run):
            rows = [replace(r, tuning=tuning_cell(select(r.backend, environment))) for r in rows]
        details = stored_details([results])
        soaks = {row.case for row in rows if any(isinstance(d, Interval) for d in details(row))}
        self.rows = [row for row in rows if row.case in soaks or not self.is_cut_short(row)]

        finished = {str(row.case) for row in self.rows}
        sample_lines = csv_file.read_sample_lines(samples) if samples.exists() else ""
        kept = [s for s in sample_lines.splitlines(True) if s.partition(",")[0] in finished]
        for file in (results, samples):
            if file.exists() and not csv_file.has_header(file, *HEADERS, SAMPLE_COLUMNS):
                self._copy(file, file.with_stem(f"{file.stem}-edited"))  # keep the user's own edits
        self._made = []

        write_file(samples, "".join([line(SAMPLE_COLUMNS), *kept]))
        for kind in DETAILS:
            if (file := self.path / kind.file).exists():
                own = [astuple(d) for row in self.rows for d in details(row) if isinstance(d, kind)]
                write_file(file, "".join(map(line, [csv_file.columns_of(kind), *own])))
        write_file(results, "".join(map(line, [COLUMNS, *(r.cells(COLUMNS) for r in self.rows)])))
        if cut_short := self.info.get(_CUT_SHORT):
            self.describe({_CUT_SHORT: [case for case in cut_short if case in soaks]})

    def _lines(
        self, row: Row, samples: Iterable[Sample], details: Sequence[Detail]
    ) -> dict[str, str]:
        """Return the text to append for one case, by file name, with results.csv last.

        If the case needs soak.csv, stalls.csv or replay.csv and that file is missing, create it.
        """
        lines = {SAMPLES: csv_file.sample_lines(samples)}
        for kind in DETAILS:
            if own := [astuple(each) for each in details if isinstance(each, kind)]:
                if not (self.path / kind.file).exists():
                    write_file(self.path / kind.file, line(csv_file.columns_of(kind)))
                lines[kind.file] = "".join(map(line, own))
        return lines | {RESULTS: line(row.cells(COLUMNS))}

    def _mark(self, row: Row, cut_short: bool) -> None:
        """Record in run.json whether the row's case was cut short."""
        if cut_short != self.is_cut_short(row):
            cases = [case for case in self.info.get(_CUT_SHORT, ()) if case != row.case]
            self.describe({_CUT_SHORT: [*cases, row.case] if cut_short else cases})

    def _rewrite_drafts(self, final: Mapping[str, str]) -> None:
        """Replace the provisional lines (drafts) at the end of each file.

        `final` maps a file's name to the lines of a case that has just finished. Those lines are
        written first, and the current drafts of the running cases follow them.
        """
        names = {*final, *self._final_bytes}
        names.update(name for lines in self._drafts.values() for name in lines)
        for name in sorted(names, key=lambda name: name == RESULTS):
            path, new = self.path / name, final.get(name, "").encode()
            # Note the size before writing. Otherwise a signal that came just after the write
            # would make the drafts count as final lines.
            kept = self._final_bytes.setdefault(name, path.stat().st_size)
            drafts = "".join(lines.get(name, "") for lines in self._drafts.values())
            with path.open("rb") as old, replacing(path) as file:
                shutil.copyfileobj(old, file)
                file.truncate(kept)
                file.seek(kept)
                file.write(new + drafts.encode())
            self._final_bytes[name] = kept + len(new)
        if not self._drafts:
            self._final_bytes.clear()

    def _copy(self, file: Path, like: Path) -> Path:
        """Copy `file` into the folder under the name of `like`, numbered if that name is taken."""
        content = file.read_bytes()
        for number in itertools.count(1):
            copy = self.path / (like.name if number == 1 else f"{like.stem}-{number}{like.suffix}")
            if copy.name in OWN_FILES:  # for example, the input is itself named replay.csv
                continue
            if not copy.exists():
                self._made.append(copy)
                write_file(copy, content)
            if copy.is_file() and copy.read_bytes() == content:
                break
        return copy


def _claim(path: Path) -> bool:
    """Try to reserve `path` for this run by creating results.csv, and return whether that worked.

    Of several jobs that try at once, only one succeeds. A folder is already taken if it holds one
    of a run's files, such as samples.csv or run.json. A tuning.env or a lock file does not count.
    """
    path.mkdir(parents=True, exist_ok=True)
    if any((path / name).exists() for name in OWN_FILES if name not in (ENV, LOCK)):
        return False
    try:
        (path / RESULTS).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
