"""Ctrl-C during a wait that Python's signal handlers cannot enter, as Gloo's are."""

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable

_aborts: list[Callable[[], None]] = []  # of the call that the main thread is in
_others: list[int] = []  # where the signals' numbers would have gone


@functools.cache
def _pipe(pid: int) -> int:
    """Python writes each signal's number here at once, and a thread reads it."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)

    def watch() -> None:
        while numbers := os.read(reader, 64):
            for descriptor in _others:  # such as an event loop's
                with contextlib.suppress(OSError):
                    os.write(descriptor, numbers)
            # A handler of the user's own may want the call to go on.
            stops = signal.getsignal(signal.SIGINT) is signal.default_int_handler
            for abort in _aborts[:] if stops and signal.SIGINT in numbers else ():
                abort()

    threading.Thread(target=watch, daemon=True).start()
    return writer


def abortable(call: Callable[[], None], abort: Callable[[], None]) -> None:
    """Make `call`. Ctrl-C runs `abort`, which must end it, and KeyboardInterrupt follows."""
    if threading.current_thread() is not threading.main_thread():
        return call()
    _aborts[:] = [abort]
    before = signal.set_wakeup_fd(_pipe(os.getpid()))
    try:
        _others[:] = [before] * (before >= 0)
        call()
    finally:
        signal.set_wakeup_fd(before)
        _aborts.clear()
