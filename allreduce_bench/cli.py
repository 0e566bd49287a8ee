"""The entry point of `arb`. It sets up the streams, handles Ctrl-C and sets the exit code.

This file imports next to nothing, so that Ctrl-C is handled before the slow imports begin.
"""

import os
import signal
import sys

from allreduce_bench.errors import INTERRUPTED, guard
from allreduce_bench.render import terminal


def invoke(arguments: list[str]) -> int:
    """Run one command line and return its exit code."""
    from allreduce_bench.commands.group import run

    return guard(lambda: run(arguments))


def main() -> None:
    interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        sys.unraisablehook = swallowed
        raise KeyboardInterrupt

    def swallowed(lost: "sys.UnraisableHookArgs") -> None:
        """Exit if Ctrl-C arrived in a finalizer, where Python would ignore it and carry on."""
        try:
            if lost.exc_type is KeyboardInterrupt:
                guard(interrupt)
        finally:
            os._exit(INTERRUPTED)

    # One thread per process: ranks must not compete with their own thread pools, and a process
    # with threads can neither fork safely nor enter a user namespace.
    if sys.argv[1:2] != ["exec"]:  # `arb exec` must pass on the user's variables unchanged
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
    try:
        if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # a background job ignores it
            signal.signal(signal.SIGINT, interrupt)
        code = guard(terminal.attach) or guard(lambda: invoke(sys.argv[1:]))
        code = guard(sys.stdout.flush) or code
    except BaseException:
        if not interrupted:  # a library that is loading may turn Ctrl-C into its own error
            raise
        guard(interrupt)
    sys.exit(INTERRUPTED if interrupted else code)
