"""Start processes that cannot outlive the test, even if it fails, times out or is killed."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from functools import partial

_PR_SET_PDEATHSIG = 1
UNFINISHED = set()  # the process ids of the forks that no test has waited for yet


def die_with(parent):
    """Have Linux kill this process when its parent, whose process id is `parent`, ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # it ended before the request was made
        os._exit(1)


def kill_group(leader):
    """Kill whatever is left of the process group that the process `leader` started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def end_unfinished():
    while UNFINISHED:
        pid = UNFINISHED.pop()
        os.kill(pid, signal.SIGKILL)  # it may not have started its process group yet
        kill_group(pid)
        os.waitpid(pid, 0)


@contextlib.contextmanager
def started(command, **options):
    """Give a `Popen` of `command`, and kill its process group unless the block waits for its end.

    What a command leaves behind after it has ended by itself stays, so that a test can find it.
    """
    with subprocess.Popen(
        [str(word) for word in command],
        start_new_session=True,
        preexec_fn=partial(die_with, os.getpid()),
        **options,
    ) as process:
        try:
            yield process
        finally:
            if process.returncode is None:
                kill_group(process.pid)
