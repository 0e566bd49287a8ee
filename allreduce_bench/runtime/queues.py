"""A communicator's queue of calls: the C core's, and a stand-in for machines without the core.

native/queue.h explains the queue's words: the turn, servers, and calls that need Python.
"""

import ctypes
import hashlib
import queue
import threading
import time
import weakref
from abc import ABC, abstractmethod

from allreduce_bench.runtime.native import binding
from allreduce_bench.runtime.native.binding import Call, Control, Job, PlanKind, Stall, Tally

_SLICE = 0.05  # seconds, as in queue.c


class Queue(ABC):
    address = 0  # of the C core's structure

    @abstractmethod
    def run(self, call: Call, source: int, target: int) -> int:
        """Submit a call to the empty queue, and return what `wait` would."""

    @abstractmethod
    def wait(self, call: Call) -> int:
        """Return the call's outcome, or NEEDS_PYTHON, or PAUSED after about 50 ms."""

    @abstractmethod
    def serve(self) -> Call | None:
        """Wait for a call that needs Python, and take the turn. Returns None after a failure."""

    @abstractmethod
    def finish(self, call: Call, outcome: int) -> None:
        """End the call for which this thread has the turn."""

    @abstractmethod
    def watch(self) -> Stall | None:
        """Wait until one call has been first for 50 ms. Returns None after a failure."""

    @abstractmethod
    def drain(self) -> int:
        """Wait a little for all calls to end, and return OK, PAUSED or ABANDONED."""

    @abstractmethod
    def renumber(self) -> None:
        """Number the next call 1 again."""

    @abstractmethod
    def fail(self, reason: str) -> None:
        """Refuse all further calls, and abort the waits of the one that runs."""

    @property
    @abstractmethod
    def failure(self) -> str | None:
        """The first reason for which the group failed."""

    @abstractmethod
    def tallies(self) -> list[Tally]:
        """Return the count and the time of the calls of each description."""


class NativeQueue(Queue):
    """Each method is one call into the C core, so no signal handler can find it half done."""

    def __init__(self, control: Control, keeps_tallies: bool) -> None:
        self._core, self._control = binding.core(), control
        self.address = self._core.arb_new_queue(keeps_tallies)
        if not self.address:
            raise MemoryError
        weakref.finalize(self, self._core.arb_release, self.address).atexit = False

    def run(self, call: Call, source: int, target: int) -> int:
        return self._core.arb_run(call, source, target)

    def wait(self, call: Call) -> int:
        return self._core.arb_wait(call)

    def serve(self) -> Call | None:
        found = self._core.arb_serve(self.address)
        return found.contents if found else None

    def add_plan(self, kind: PlanKind, least: int, most: int, job: Job, number: int) -> None:
        """Have `job` run the calls of this kind whose blocks have `least` to `most` bytes."""
        if self._core.arb_add_plan(self.address, kind, least, most, job, number):
            raise MemoryError

    def start(self, call: Call) -> int:
        """Start the job of a call that had none when its turn came. Returns the job's status."""
        return self._core.arb_start_call(call)

    def finish(self, call: Call, outcome: int) -> None:
        self._core.arb_finish(call, outcome)

    def watch(self) -> Stall | None:
        stall = Stall()
        return None if self._core.arb_watch(self.address, stall) else stall

    def drain(self) -> int:
        return self._core.arb_drain(self.address)

    def renumber(self) -> None:
        self._core.arb_renumber(self.address)

    def fail(self, reason: str) -> None:
        self._core.arb_fail(self.address, self._control, reason.encode(errors="replace"))

    @property
    def failure(self) -> str | None:
        reason = self._core.arb_failure(self.address)
        return None if reason is None else reason.decode(errors="replace")

    def tallies(self) -> list[Tally]:
        count = self._core.arb_tallies(self.address, None, 0)
        found = (Tally * count)()
        self._core.arb_tallies(self.address, ctypes.addressof(found), count)
        return list(found)


class PlainQueue(Queue):
    """It holds one blocking call at a time, and every call needs Python.

    A signal can leave it in any state. That is safe, since its callers then fail the group.
    """

    def __init__(self, control: Control, keeps_tallies: bool) -> None:
        self._control, self._keeps_tallies = control, keeps_tallies
        self._current: Call | None = None
        self._submitted = 0
        self._for_server: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._reasons: list[str] = []
        self._has_failed = threading.Event()
        self._tallies: dict[bytes, Tally] = {}

    def run(self, call: Call, source: int, target: int) -> int:
        if self._reasons:
            return binding.FAILED
        if self._current is not None:
            return binding.BUSY
        call.number = self._submitted = self._submitted + 1
        identity = bytes(call.description) + call.number.to_bytes(8)
        call.stamp = int.from_bytes(hashlib.blake2b(identity, digest_size=8).digest())
        call.job_status, call.began = binding.UNPLANNED, time.monotonic()
        call.outcome, self._current = binding.PAUSED, call
        if call.on_caller:
            return binding.NEEDS_PYTHON
        self._for_server.put(call)
        return self.wait(call)

    def wait(self, call: Call) -> int:
        try:
            return self._outcomes.get(timeout=_SLICE)
        except queue.Empty:
            return binding.FAILED if self._reasons else binding.PAUSED

    def serve(self) -> Call | None:
        return self._for_server.get()

    def finish(self, call: Call, outcome: int) -> None:
        if self._keeps_tallies and outcome == binding.OK:
            tally = self._tallies.setdefault(bytes(call.description), Tally(call.description))
            tally.calls += 1
            tally.seconds += time.monotonic() - call.began
            tally.plan_number = call.plan_number
        call.outcome, self._current = outcome, None
        if not call.on_caller:
            self._outcomes.put(outcome)

    def watch(self) -> Stall | None:
        while True:
            seen = self._submitted
            if self._has_failed.wait(_SLICE):
                return None
            if (call := self._current) is not None and call.number == seen:
                return Stall(call.description, call.number, call.is_new, -1)

    def drain(self) -> int:
        return binding.OK if self._current is None else binding.ABANDONED

    def renumber(self) -> None:
        self._submitted = 0

    def fail(self, reason: str) -> None:
        self._reasons.append(reason)
        self._control.aborted = 1
        self._for_server.put(None)
        self._has_failed.set()

    @property
    def failure(self) -> str | None:
        return self._reasons[0] if self._reasons else None

    def tallies(self) -> list[Tally]:
        return list(self._tallies.values())
