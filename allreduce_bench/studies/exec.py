"""This module runs the command of `arb exec`, whose torch processes get arb in place of Gloo."""

import contextlib
import errno
import os
import shutil
import sysconfig
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from allreduce_bench.bench.cluster import launchers
from allreduce_bench.bench.launch.foreground import run_in_foreground
from allreduce_bench.errors import ArbError, InputError
from allreduce_bench.runtime.api import exec_reports, startup
from allreduce_bench.runtime.api.exec_summary import Report

# These commands may start their processes on other hosts.
_REMOTE_LAUNCHERS = {"srun", "salloc", "sbatch", "mpirun", "mpiexec", "ssh", "pdsh", "deepspeed"}


class CannotStart(ArbError):
    """This error says why the user's command did not start, and suggests a remedy.

    As in a shell, its exit code is 127 if the command was not found, and otherwise 126.
    """

    def __init__(self, name: str, error: OSError) -> None:
        is_missing = isinstance(error, FileNotFoundError)
        message = f"cannot run {name!r}: {error.strerror}"
        if is_missing and shutil.which(name):
            message += (
                "; the file exists, so check the interpreter on its #! line, and its line ends"
            )
        elif is_missing and "=" in name.partition(" ")[0]:
            message += "; put variables before arb exec"
        elif is_missing and " " in name:
            message += "; do not put the whole command in quotes"
        elif name.endswith(".py"):
            message += "; put python or torchrun before it"
        elif error.errno == errno.ENOEXEC:
            message += "; if it is a script, give it a #! line or put sh before it"
        super().__init__(message)
        self.exit_code = 127 if is_missing else 126


@dataclass(frozen=True)
class Execution:
    """This class holds a finished command's exit code and duration, and its processes' reports."""

    code: int
    seconds: float
    reports: Sequence[Report]  # from the processes of this host
    names_remote_launcher: bool  # whether a word of the command is srun, ssh or the like
    is_later_task: bool  # whether a launcher started arb exec itself, as a task other than 0


def execute(command: Sequence[str]) -> Execution:
    """Run `command` to its end, and return its exit code and the reports of its processes.

    The command's PYTHONPATH gets arb's `sitecustomize` module, which replaces Gloo in torch.
    """
    with exec_reports.open_inbox() as inbox:
        env = os.environ | {"PYTHONPATH": _python_path(), exec_reports.VARIABLE: inbox.address}
        began = time.monotonic()
        try:
            code = run_in_foreground([_program(command[0]), *command[1:]], env)
        except OSError as error:
            raise CannotStart(command[0], error) from None
        seconds = time.monotonic() - began
        is_remote = any(os.path.basename(word) in _REMOTE_LAUNCHERS for word in command)
        return Execution(code, seconds, inbox.read(), is_remote, _is_later_task())


def _python_path() -> str:
    """Return the user's PYTHONPATH, with the folder of our `sitecustomize` before it."""
    folder = str(Path(startup.__file__).absolute().parent)
    if os.pathsep in folder:
        raise InputError(f"PYTHONPATH cannot hold {folder}; install arb under a path with no colon")
    users = os.environ.get("PYTHONPATH")
    return f"{folder}{os.pathsep}{users}" if users else folder


def _program(name: str) -> str:
    """Return the program to start for `name`.

    If PATH lacks `name`, look among the scripts of arb's own Python, where torchrun usually is.
    """
    if shutil.which(name):
        return name
    return shutil.which(name, path=sysconfig.get_path("scripts")) or name


def _is_later_task() -> bool:
    with contextlib.suppress(InputError):  # the variables are the command's business
        launcher = launchers.detect()
        return launcher is not None and launcher.rank > 0
    return False
