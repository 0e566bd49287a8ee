"""This module runs a user's command so that it behaves as if it had been started directly."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

from allreduce_bench.runtime import machine

_PASSED_ON = {
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU),
}
_AWAITED = {*_PASSED_ON, signal.SIGCHLD}
_FROM_KEYS = {signal.SIGINT, signal.SIGQUIT}  # a terminal sends these to the command as well
_SENT_BY_KERNEL = 0x80  # SI_KERNEL in Linux


def run_in_foreground(command: Sequence[str], env: Mapping[str, str]) -> int:
    """Run `command`, pass signals on to it, and return its exit code as a shell would.

    The command shares this process's terminal, process group and open files. This process must have
    one thread. Raises an OSError if the command cannot be started.
    """
    parent = os.getpid()
    on_child = signal.signal(signal.SIGCHLD, lambda *_: None)  # an ignored SIGCHLD is lost
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)

    def prepare_child() -> None:
        # The signal is not SIGKILL, so that a launcher can still end its ranks.
        machine.signal_at_parents_death(signal.SIGTERM)
        if os.getppid() != parent:
            os._exit(1)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    try:
        child = subprocess.Popen(command, env=env, close_fds=False, preexec_fn=prepare_child)
        while (code := child.poll()) is None:
            number, is_from_keys = _next_signal()
            if number in _PASSED_ON and not is_from_keys:
                child.send_signal(number)
    finally:
        for number in signal.sigpending() & _AWAITED:  # drop those that came too late to pass on
            signal.sigwait({number})
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        signal.signal(signal.SIGCHLD, on_child)
    return code if code >= 0 else 128 - code


def _next_signal() -> tuple[int, bool]:
    """Wait for a signal. Return its number, and whether a key such as Ctrl-C sent it."""
    if sys.platform != "linux":  # other systems do not tell who sent a signal
        number = signal.sigwait(_AWAITED)
        return number, number in _FROM_KEYS and os.isatty(0)
    info = signal.sigwaitinfo(_AWAITED)
    return info.si_signo, info.si_signo in _FROM_KEYS and info.si_code == _SENT_BY_KERNEL
