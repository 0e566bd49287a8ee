"""This module runs the trial commands of `arb doctor`.

Each command has a time limit, and runs in a temporary folder that is removed afterwards.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from allreduce_bench.bench.cluster import launchers
from allreduce_bench.bench.results.csv_file import find_header, parse_rows
from allreduce_bench.bench.results.row import Row
from allreduce_bench.errors import InputError
from allreduce_bench.runtime import machine

CHILD = [sys.executable, "-m", f"{__package__}.child"]
ARB = ["-m", "allreduce_bench"]
BRIEF_RUN = ["run", "--algo", "ring", "--sizes", "64K", "--iters", "2", "--csv", "-"]


class Checkup(NamedTuple):
    """This is the verdict of one check of `arb doctor`, with advice on how to fix a problem.

    Only the status `failed` counts as a failure. It means that something is installed but broken.
    """

    status: Literal["ok", "absent", "warning", "failed"]
    text: str
    fix: str = ""


class Ending(NamedTuple):
    """This records how a trial command ended, and what it printed."""

    code: int | None  # None if it ran out of time
    out: str
    reason: str  # the line that best says what went wrong; only ever shown

    @property
    def answers(self) -> list[dict[str, Any]]:
        """Return the JSON objects in the command's output. Each run of child.py prints one."""
        return [json.loads(line) for line in re.findall(r'^\{".*\}$', self.out, re.MULTILINE)]

    @property
    def rows(self) -> list[Row]:
        """Return the rows of `arb run --csv -`, skipping what a launcher or a library printed."""
        lines, rows = self.out.splitlines(), []
        header = next(filter(find_header, lines), "")
        for line in lines:
            with contextlib.suppress(InputError):
                rows += parse_rows(f"{header}\n{line}\n", Path("stdout"))
        return rows


@dataclass(frozen=True)
class Trials:
    """This runs the commands that the checks of `arb doctor` try, each for at most `seconds`."""

    seconds: float
    are_named: bool = False  # the user asked for these checks by name
    cancelled: threading.Event = field(default_factory=threading.Event)

    def run(
        self, command: Sequence[str], env: Mapping[str, str] = {}, under: str | None = None
    ) -> Ending:
        """Run `command` in a new temporary folder, and return how it ended.

        `env` holds extra environment variables. `under` is the parent of the temporary folder; by
        default it is the system's folder for temporary files.
        """
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="arb-", dir=under))
            out, err = (
                stack.enter_context(Path(folder, name).open("w+", errors="replace"))
                for name in ("stdout", "stderr")
            )
            own = launchers.outside_any_job(os.environ)
            own |= dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], machine.loopback())
            try:
                process = subprocess.Popen(
                    command,
                    cwd=folder,
                    env={**own, **env, "TMPDIR": os.path.abspath(folder)},
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=err,
                    start_new_session=True,
                )
            except OSError as error:
                return Ending(127, "", f"{command[0]} does not start: {error.strerror}")
            code = self._wait(process)
            out.seek(0)
            err.seek(0)
            late = f"no answer within {self.seconds:g} s (--timeout allows more)"
            return Ending(code, out.read(), late if code is None else _reason(err.read(), code))

    def _wait(self, process: subprocess.Popen[bytes]) -> int | None:
        """Wait for the process to exit, and then kill what is left of its process group.

        Return the exit code, or None if the time ran out or the checks were cancelled.
        """
        deadline = time.monotonic() + self.seconds
        while process.poll() is None and time.monotonic() < deadline:
            if self.cancelled.wait(0.02):
                break
        code = process.returncode
        for number in (signal.SIGTERM, signal.SIGKILL):  # launchers end their ranks on the first
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(6)
        return code


def _reason(stderr: str, code: int) -> str:
    """Return the part of stderr that best says what went wrong."""
    lines = [line.strip() for line in stderr.splitlines() if re.search(r"\w", line)]
    for pattern in (r"arb: (.*)", r"(\w*Error: .*)"):
        if found := [match[1] for line in lines if (match := re.match(pattern, line))]:
            return found[0][:500]
    return " ".join(lines)[:240] or f"it ended with status {code}"


def judge(ending: Ending, success: str, fix: str) -> Checkup:
    """Return the verdict on a short `arb run` that a check has started.

    The verdict is `ok`, with the text `success`, if the run exited with 0 and printed rows that all
    have the status `ok`. Otherwise it is `failed`, with the advice `fix`.
    """
    rows = ending.rows
    if bad := [row for row in rows if row.status != "ok"]:
        return Checkup("failed", f"{bad[0].algo} is {bad[0].status}: {bad[0].note}", fix)
    if ending.code != 0:
        return Checkup("failed", ending.reason, fix)
    if not rows:
        return Checkup("failed", "it ended without running an allreduce", fix)
    return Checkup("ok", f"{success}, {rows[0].library}")
