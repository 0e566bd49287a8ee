"""This module runs the benchmark in a child process, on behalf of `allreduce_bench.run`.

The benchmark forks its ranks, enters network namespaces that it cannot leave, and handles signals.
None of that is possible or safe in a program that has threads, as Jupyter and torch do. The child
process never imports the user's script, so the script needs no `__main__` guard.
"""

import contextlib
import os
import pickle
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from allreduce_bench.bench.cluster import launchers
from allreduce_bench.bench.launch.allocation import interruptible
from allreduce_bench.bench.launch.local import Local
from allreduce_bench.bench.results.row import Row
from allreduce_bench.errors import ArbError, Unsupported, as_public
from allreduce_bench.frames.notes import tell_folder
from allreduce_bench.render import terminal
from allreduce_bench.render.details import interval_line
from allreduce_bench.render.run import announce
from allreduce_bench.render.tracing import print_critical_paths, save_trace
from allreduce_bench.runtime import machine
from allreduce_bench.studies.options import Options
from allreduce_bench.studies.run import job

_JOB, _OUTCOME = "job.pickle", "outcome.pickle"  # files in the temporary folder `scratch`
_SECONDS_TO_STOP = 30


@dataclass
class RowsOrError:
    rows: list[Row] = field(default_factory=list)  # after an error, the rows finished so far
    error: ArbError | None = None


def run_in_new_process(options: Options, scratch: Path) -> RowsOrError:
    """Run the benchmark in a child process, and return its rows and any error.

    The child's output is copied to stderr. On Ctrl-C, the child is stopped before the interrupt is
    passed on.
    """
    launcher = launchers.detect()
    if launcher and launcher.size > 1:
        raise Unsupported(
            f"allreduce_bench.run starts its own ranks, but {launcher.name} started this program "
            f"{launcher.size} times; start `arb run` with {launcher.name}, then use read_results"
        )
    (scratch / _JOB).write_bytes(pickle.dumps(options))
    command = [sys.executable, "-m", "allreduce_bench.frames", str(scratch), str(os.getpid())]
    with subprocess.Popen(
        command,
        env=_environment(),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,  # so that only this process decides what Ctrl-C does to it
    ) as process:
        try:
            for line in process.stdout or ():
                print(line, end="", file=sys.stderr, flush=True)
            process.wait()
        except BaseException:
            _stop(process)
            raise
    if not (scratch / _OUTCOME).exists():
        raise ArbError(f"the process that ran the ranks ended with status {process.returncode}")
    outcome: RowsOrError = pickle.loads((scratch / _OUTCOME).read_bytes())
    return outcome


def _environment() -> dict[str, str]:
    env = launchers.outside_any_job(os.environ)
    # An algorithm may import whatever the user's program can.
    env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    env["PYTHONIOENCODING"] = "utf-8"
    # Limit each process to one compute thread, as the `arb` command does.
    env.setdefault("OMP_NUM_THREADS", "1")
    env["OPENBLAS_NUM_THREADS"] = "1"
    return env


def _stop(process: subprocess.Popen[str]) -> None:
    """Send SIGTERM to the child process, so that it can stop its ranks and save its rows.

    If the child does not end within `_SECONDS_TO_STOP`, or the user presses Ctrl-C again, kill its
    whole process group.
    """
    try:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            last_output, _ = process.communicate(timeout=_SECONDS_TO_STOP)
            print(last_output, end="", file=sys.stderr, flush=True)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


# The rest runs in the new process.


def serve(scratch: Path, parent: int) -> None:
    """Run the benchmark in the child process, with the options that are pickled in `scratch`.

    The rows and any error are pickled into the same folder, for the process `parent` to read.
    """
    outcome = RowsOrError()
    try:
        with interruptible():
            machine.signal_at_parents_death(signal.SIGTERM)
            if os.getppid() == parent:
                options = pickle.loads((scratch / _JOB).read_bytes())
                job.run(options, Local(), lambda run: _watching(run, outcome, scratch))
    except (ArbError, OSError) as error:
        outcome.error = as_public(error)
    if os.getppid() == parent:
        (scratch / _OUTCOME).write_bytes(pickle.dumps(outcome))
    else:  # the user's program was killed, and cannot clean up
        shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def _watching(run: job.Run, outcome: RowsOrError, scratch: Path) -> Iterator[job.Observer]:
    """Print the run's size and notes. When it ends, for any reason, put its rows into `outcome`."""
    announce(run)
    for note in run.notes:
        terminal.tell(note)
    try:
        yield job.Observer(
            interval_ended=lambda row, interval: terminal.tell(interval_line(row, interval))
        )
    finally:
        outcome.rows = run.record.rows
        save_trace(run.record.tracer)
        if outcome.rows:
            print_critical_paths(run.record.tracer, to_stderr=True)
            tell_folder(run.record.folder.path, scratch)
