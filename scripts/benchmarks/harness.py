"""This module has what all sections share: running `arb` and reporting a figure."""

import csv
import io
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

ROOT = Path(__file__).resolve().parents[2]
LIMIT = 600  # seconds for one command, so that a hang shows as a failure
THOROUGH = "ARB_BENCH_THOROUGH"  # the variable that tells every section of `--thorough`
T = TypeVar("T")


@dataclass(frozen=True)
class Figure:
    """This is one row of a section's table."""

    case: str
    source: str  # measured, emulated, simulated or proved
    value: str
    target: str  # empty if the figure has no target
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


def is_thorough() -> bool:
    return bool(os.environ.get(THOROUGH))


def effort(usual: T, thorough: T) -> T:
    """Return `usual`, or `thorough` under `--thorough`."""
    return thorough if is_thorough() else usual


def require_thorough(reason: str) -> None:
    """Leave the calling section out, unless the run is thorough."""
    if not is_thorough():
        raise Unavailable(f"{reason}, and so it needs --thorough")


def arb(
    *arguments: object,
    python: Path | str = sys.executable,
    start: Sequence[str] = ("-m", "allreduce_bench"),
    limit: float = LIMIT,
    **env: str,
) -> Finished:
    """Run `arb` in a scratch folder. `start` holds the words that make Python start `arb`."""
    return finish([str(python), *start, *map(str, arguments)], limit, **env)


def finish(command: Sequence[str], limit: float = LIMIT, **env: str) -> Finished:
    """Run a command in a scratch folder, and end it if it takes more than `limit` seconds."""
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


@contextmanager
def busy_processes(prefixes: Sequence[Sequence[str]]) -> Iterator[None]:
    """Run an endless loop for each of `prefixes`, which are commands such as `taskset -c 0`."""
    loop = [sys.executable, "-c", "while True: pass"]
    spinning = [subprocess.Popen([*prefix, *loop]) for prefix in prefixes]
    try:
        yield
    finally:
        for process in spinning:
            process.kill()
            process.wait()


def table(done: Finished) -> list[dict[str, str]]:
    """Return the rows that `--csv -` printed."""
    return list(csv.DictReader(io.StringIO(done.out)))


def succeeded(done: Finished) -> Finished:
    """Return `done` if its command exited 0. arb exits 2 if it refuses to run on this machine."""
    if done.code == 2 and done.err.strip():
        raise Unavailable(done.err.strip().splitlines()[-1])
    if done.code:
        raise RuntimeError(f"exit code {done.code} after {done.seconds:.0f} s:\n{done.err}")
    return done


def rows(*arguments: object, **how: Any) -> list[dict]:
    """Return the rows of an `arb` command that must succeed."""
    return table(succeeded(arb(*arguments, "--csv", "-", **how)))


def times(*arguments: object, **how: Any) -> dict[int, dict[str, float]]:
    """Return each algorithm's median in µs, for each size of a run."""
    return next(iter(times_by_collective(*arguments, **how).values()), {})


def times_by_collective(*arguments: object, **how: Any) -> dict[str, dict[int, dict[str, float]]]:
    """Return the median time in µs of each case of a run, by collective, size and algorithm."""
    found: dict[str, dict[int, dict[str, float]]] = {}
    for row in rows("run", *arguments, **how):
        if row["status"] == "ok":
            by_size = found.setdefault(row["collective"], {})
            by_size.setdefault(int(row["bytes"]), {})[row["algo"]] = float(row["time_us"])
    return found


def spread_of(errors: dict[str, float]) -> tuple[float, str]:
    """Return the median of the cases' relative errors, and a figure that also names the worst."""
    median, worst = statistics.median(errors.values()), max(errors, key=errors.__getitem__)
    return median, f"median error {median:.1%}; worst {errors[worst]:.0%} ({worst})"


def best_custom(each: dict[str, float]) -> float:
    return min(time for algo, time in each.items() if algo != "vendor")
