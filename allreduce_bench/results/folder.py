"""The run folder: results.csv, samples.csv, run.json and copies of the files that were used."""

import contextlib
import itertools
import json
import secrets
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from allreduce_bench.errors import InputError
from allreduce_bench.results import csv_file
from allreduce_bench.results.csv_file import SAMPLE_COLUMNS, Sample, line, naming, output, read_text
from allreduce_bench.results.row import COLUMNS, FIRST_COLUMNS, FORMAT, Row
from allreduce_bench.results.tuning import Select, tuning_cell

RESULTS, SAMPLES, INFO = "results.csv", "samples.csv", "run.json"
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
        header = csv_file.find_header(stream.read(csv_file.HEAD))
    if not header or "tuning" in header[2]:
        return {}
    info = read_info(results.parent)
    if not isinstance(variables := info.get("environment", {}), dict):
        raise InputError(f"{results.with_name(INFO)}: environment is not a table of variables")
    return {info["run"]: {name: str(value) for name, value in variables.items()}}


class RunFolder:
    """Everything reaches the disk when it is given, so a killed run keeps its finished cases."""

    def __init__(self, path: Path, info: dict[str, Any], rows: list[Row]) -> None:
        self.path = path
        self.run: str = info["run"]
        self.info = info
        self.rows = rows
        self._made: list[Path] = []  # what `discard_if_empty` may remove, innermost last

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
        """Go on with an interrupted run, dropping whatever belongs to an unfinished case."""
        for name in (INFO, RESULTS):
            if not (path / name).is_file():
                raise InputError(f"{path} has no {name}; name the folder that `arb run` wrote")
        info, rows = read_info(path), csv_file.read_rows(path / RESULTS, tell=lambda torn: None)
        if any(row.case is None for row in rows):
            raise InputError(f"{path / RESULTS}: a row has no case number; restore that column")
        if environment := older_environment(path / RESULTS).get(info["run"]):
            rows = [replace(r, tuning=tuning_cell(select(r.backend, environment))) for r in rows]
        folder = cls(path, info, [row for row in rows if row.case not in info.get(_CUT_SHORT, ())])
        finished = {str(row.case) for row in folder.rows}
        samples = csv_file.read_sample_lines(path / SAMPLES) if (path / SAMPLES).exists() else ""
        kept = [s for s in samples.splitlines(True) if s.partition(",")[0] in finished]
        for file in (path / RESULTS, path / SAMPLES):
            ours = (COLUMNS, FIRST_COLUMNS, SAMPLE_COLUMNS)
            if file.exists() and not csv_file.has_header(file, *ours):  # it may hold users' cells
                folder._copy(file, file.with_stem(f"{file.stem}-edited"))
        folder._replace(SAMPLES, "".join([line(SAMPLE_COLUMNS), *kept]))
        lines = [COLUMNS, *(row.cells(COLUMNS) for row in folder.rows)]
        folder._replace(RESULTS, "".join(map(line, lines)))
        if info.get(_CUT_SHORT):
            folder.describe({_CUT_SHORT: []})
        folder._made = []
        return folder

    def describe(self, info: Mapping[str, Any]) -> None:
        """Merge `info` into run.json."""
        self.info |= info
        self._replace(INFO, json.dumps(self.info, indent=2, default=str) + "\n")

    def keep(self, file: Path) -> Path:
        """Copy a file that the run used into the folder, under its own name if that is free."""
        return self._copy(file, file)

    def add(self, row: Row, samples: Iterable[Sample] = (), cut_short: bool = False) -> None:
        """Append a case. The row goes last: it marks the case as done, unless `cut_short`."""
        if cut_short:
            self.describe({_CUT_SHORT: [*self.info.get(_CUT_SHORT, ()), row.case]})
        self._append(SAMPLES, csv_file.sample_lines(samples))
        self._append(RESULTS, line(row.cells(COLUMNS)))
        self.rows.append(row)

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

    def _replace(self, name: str, text: str) -> None:
        draft = self.path / f".{name}.new"
        try:
            with naming(self.path / name):
                draft.write_text(text, encoding="utf-8", newline="")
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
