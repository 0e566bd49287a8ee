"""This module holds a watchdog: a kernel timer that kills this process if it hangs.

The timer fires even if the process is stopped, or if Python is stuck.
"""

import ctypes
import math
import signal
import sys


class Watchdog:
    """This kills the process unless `allow` is called again in time. It works only on Linux."""

    def __init__(self) -> None:
        self._timer = ctypes.c_void_p()
        self._library = ctypes.CDLL("librt.so.1") if sys.platform == "linux" else None
        event = (ctypes.c_int * 16)()  # struct sigevent: a pointer, then the signal
        event[ctypes.sizeof(self._timer) // ctypes.sizeof(ctypes.c_int)] = signal.SIGKILL
        monotonic_clock = 1
        if self._library and self._library.timer_create(
            monotonic_clock, event, ctypes.byref(self._timer)
        ):
            self._library = None

    def allow(self, seconds: float) -> None:
        """Set the timer to kill the process `seconds` from now, in place of any earlier time."""
        if self._library:
            once = (ctypes.c_long * 4)(0, 0, math.ceil(seconds), 0)
            self._library.timer_settime(self._timer, 0, once, None)
