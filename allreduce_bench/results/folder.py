"""The run folder: results.csv, samples.csv, run.json and copies of the files that were used."""

import contextlib
import itertools
import json
import secrets
import time
from collections.abc import Iterable, Mapping
from dataclasses import astuple
from pathlib import Path
from typing import Any

from allreduce_bench.errors import InputError
from allreduce_bench.results.csv_file import line, read_rows, read_text
from allreduce_bench.results.row import COLUMNS, FORMAT, Row
from allreduce_bench.results.tuning import Select

RESULTS, SAMPLES, INFO = "results.csv", "samples.csv", "run.json"
SAMPLE_COLUMNS = ("case", "launch", "iteration", "rank", "phase", "time_us")
_CUT_SHORT = "cut_short"  # in run.json: the cases that `--resume` runs again
DEFAULT_PARENT = Path("arb-results")

Sample = tuple[int, int, int, int, str, float]


def new_run() -> str:
    """A run's name: it sorts by time, and differs between jobs that start in one second."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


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
        try:
            info = json.loads(read_text(path / INFO))
        except json.JSONDecodeError as error:
            raise InputError(f"{path / INFO}, line {error.lineno}: {error.msg}") from None
        if not isinstance(info, dict) or not isinstance(info.get("run"), str):
            raise InputError(f"{path / INFO} names no run; name the folder that `arb run` wrote")
        rows = read_rows(path / RESULTS, tell=lambda torn: None)
        folder = cls(path, info, [row for row in rows if row.case not in info.get(_CUT_SHORT, ())])
        finished = {str(row.case) for row in folder.rows}
        samples = read_text(path / SAMPLES).splitlines(True) if (path / SAMPLES).exists() else []
        kept = [s for s in samples if s.endswith("\n") and s.partition(",")[0] in finished]
        folder._replace(SAMPLES, "".join([line(SAMPLE_COLUMNS), *kept]))
        folder._replace(RESULTS, "".join(map(line, [COLUMNS, *map(astuple, folder.rows)])))
        if info.get(_CUT_SHORT):
            folder.describe({_CUT_SHORT: []})
        return folder

    def describe(self, info: Mapping[str, Any]) -> None:
        """Merge `info` into run.json."""
        self.info |= info
        self._replace(INFO, json.dumps(self.info, indent=2, default=str) + "\n")

    def keep(self, file: Path) -> Path:
        """Copy a file that the run used into the folder, under its own name if that is free."""
        content = file.read_bytes()
        for number in itertools.count(1):
            copy = self.path / (file.name if number == 1 else f"{file.stem}-{number}{file.suffix}")
            if not copy.exists():
                copy.write_bytes(content)
                self._made.append(copy)
            if copy.is_file() and copy.read_bytes() == content:
                break
        return copy

    def add(self, row: Row, samples: Iterable[Sample] = (), cut_short: bool = False) -> None:
        """Append a case. The row goes last: it marks the case as done, unless `cut_short`."""
        if cut_short:
            self.describe({_CUT_SHORT: [*self.info.get(_CUT_SHORT, ()), row.case]})
        lines = (f"{c},{n},{i},{r},{phase},{us:.7g}\n" for c, n, i, r, phase, us in samples)
        self._append(SAMPLES, "".join(lines))
        self._append(RESULTS, line(astuple(row)))
        self.rows.append(row)

    def discard_if_empty(self) -> None:
        """Leave nothing behind from a run that gave no row."""
        if not self.rows:
            for path in reversed(self._made):
                with contextlib.suppress(OSError):  # a folder that others have written to stays
                    path.rmdir() if path.is_dir() else path.unlink()

    def _append(self, name: str, text: str) -> None:
        with (self.path / name).open("a", encoding="utf-8", newline="") as stream:
            stream.write(text)

    def _replace(self, name: str, text: str) -> None:
        draft = self.path / f".{name}.new"
        draft.write_text(text, encoding="utf-8", newline="")
        draft.replace(self.path / name)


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
