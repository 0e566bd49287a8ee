"""Measure how long a process was kept from running.

When a call stalls, this distinguishes the rank that was late from the ranks that waited for it.
"""

import threading
import time

from allreduce_bench.runtime import machine

_TICK = 0.05  # seconds; each tick may cost a timed call some microseconds


class Pauses:
    """Measures pauses of this process, with a thread that notes how late it wakes from sleep."""

    def __init__(self) -> None:
        self._lock, self._last, self._longest = threading.Lock(), time.monotonic(), 0.0
        self._queued = machine.queued_seconds()
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while True:
            time.sleep(_TICK)
            self._tick()

    def _tick(self) -> None:
        with self._lock:
            now = time.monotonic()
            self._longest, self._last = max(self._longest, now - self._last - _TICK), now

    def read(self) -> tuple[float, float]:
        """Return two times in seconds: the longest pause, and the total wait for a free core.

        Both cover the period since the last call of this method.
        """
        self._tick()
        longest, self._longest = self._longest, 0.0
        before, self._queued = self._queued, machine.queued_seconds()
        return longest, self._queued - before
