"""What every benchmark section shares: running `arb` and reporting a figure."""

import csv
import io
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
LIMIT = 600  # seconds for one command, so that a hang shows as a failure


@dataclass(frozen=True)
class Figure:
    case: str
    source: str  # measured, emulated, simulated or proved
    value: str
    target: str
    met: bool


class Unavailable(Exception):
    """This machine cannot run the section."""


@dataclass(frozen=True)
class Finished:
    code: int
    out: str
    err: str
    seconds: float
    peak_bytes: int  # of the largest process


def arb(
    *arguments: object, python: Path | str = sys.executable, limit: float = LIMIT, **env: str
) -> Finished:
    """Run `arb` in a scratch folder."""
    command = [str(python), "-m", "allreduce_bench", *map(str, arguments)]
    with tempfile.TemporaryDirectory() as folder:
        out, err = Path(folder, "out"), Path(folder, "err")
        with out.open("w") as stdout, err.open("w") as stderr:
            began = time.perf_counter()
            process = subprocess.Popen(
                command, cwd=folder, env=os.environ | env, stdout=stdout, stderr=stderr
            )
            (watchdog := threading.Timer(limit, process.terminate)).start()
            _, status, usage = os.wait4(process.pid, 0)
            watchdog.cancel()
            seconds = time.perf_counter() - began
        process.returncode = os.waitstatus_to_exitcode(status)
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Finished(process.returncode, out.read_text(), err.read_text(), seconds, peak)


def table(done: Finished) -> list[dict[str, str]]:
    """The rows that `--csv -` printed."""
    return list(csv.DictReader(io.StringIO(done.out)))


def rows(*arguments: object, python: Path | str = sys.executable, **env: str) -> list[dict]:
    """The rows of a command that must succeed."""
    done = arb(*arguments, "--csv", "-", python=python, **env)
    if done.code:
        raise Unavailable(done.err.strip().splitlines()[-1])
    return table(done)


def times(*arguments: object, **how: Any) -> dict[int, dict[str, float]]:
    """For each size of a run, each algorithm's median in µs."""
    found: dict[int, dict[str, float]] = {}
    for row in rows("run", *arguments, **how):
        if row["status"] == "ok":
            found.setdefault(int(row["bytes"]), {})[row["algo"]] = float(row["time_us"])
    return found


def spread_of(errors: dict[str, float]) -> tuple[float, str]:
    """The median of the cases' relative errors, and a figure that also names the worst."""
    median, worst = statistics.median(errors.values()), max(errors, key=errors.__getitem__)
    return median, f"median error {median:.1%}; worst {errors[worst]:.0%} ({worst})"


def best_custom(each: dict[str, float]) -> float:
    return min(time for algo, time in each.items() if algo != "vendor")
