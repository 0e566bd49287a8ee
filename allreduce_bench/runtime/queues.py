"""A communicator's queue of calls, in two versions: the C core's, and one in plain Python.

Calls run one at a time, and the thread that runs the first call "has the turn". The "server" is the
communicator's background thread. A call "needs Python" if the C core cannot finish it alone, for
example because it has no plan yet. native/queue.h has the details.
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
        """Submit `call` to the queue, which must be empty, and then wait and return like `wait`.

        `source` and `target` are the addresses of the input and the output.
        """

    @abstractmethod
    def wait(self, call: Call) -> int:
        """Wait for `call` to end, and return its outcome, such as OK or FAILED.

        Return PAUSED if the call is still running after about 50 ms. Return NEEDS_PYTHON if the
        caller must continue the call in Python.
        """

    @abstractmethod
    def serve(self) -> Call | None:
        """Wait for a call that Python must continue, and return it for this thread to run.

        Return None once the group has failed.
        """

    @abstractmethod
    def finish(self, call: Call, outcome: int) -> None:
        """End `call`, which this thread has been running, with `outcome`."""

    @abstractmethod
    def watch(self) -> Stall | None:
        """Wait until a call has been at the head of the queue for 50 ms, and describe that call.

        Return None once the group has failed.
        """

    @abstractmethod
    def drain(self) -> int:
        """Wait up to 50 ms for all calls to end.

        Return OK if they have ended, and PAUSED if some are still running. Return ABANDONED if the
        caller of an unfinished call has stopped waiting for it.
        """

    @abstractmethod
    def renumber(self) -> None:
        """Restart the numbering of calls, so that the next call is number 1."""

    @abstractmethod
    def fail(self, reason: str) -> None:
        """Fail the group for `reason`: refuse all further calls, and abort the running call."""

    @property
    @abstractmethod
    def failure(self) -> str | None:
        """The first reason for which the group failed, or None while the group works."""

    @abstractmethod
    def tallies(self) -> list[Tally]:
        """Return the number of calls and their total time, for each distinct call description."""


class NativeQueue(Queue):
    """This queue lives in the C core.

    Each change to the queue is a single call into C, so a Python signal handler never finds a
    change half done.
    """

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
        """Register `job`, the C core's form of plan `number`, for calls of this `kind`.

        The job runs the calls whose block has `least` to `most` bytes. A block is one rank's share
        of a reduce-scatter, an all-gather or an all-to-all. In the other collectives it is the
        whole vector.
        """
        if self._core.arb_add_plan(self.address, kind, least, most, job, number):
            raise MemoryError

    def start(self, call: Call) -> int:
        """Run `call` in the C core until it ends or pauses. Python must have planned it first.

        Return OK if the call has finished, PAUSED if the caller must resume it, or an error code
        from native/status.h.
        """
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
    """This queue replaces the C core's where that is missing. It holds one blocking call at a time.

    Python runs every call. An exception from a signal handler can leave the queue in an
    inconsistent state. That is safe, because the queue's callers then fail the group.
    """

    def __init__(self, control: Control, keeps_tallies: bool) -> None:
        self._control, self._keeps_tallies = control, keeps_tallies
        self._current: Call | None = None
        self._submitted = 0
        self._for_server: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._reasons: list[str] = []
        self._has_failed = threading.Event()
        self._tallies: dict[tuple[bytes, int], Tally] = {}
        self._first_stage = 0.0  # the seconds of an all-to-all's first stage, for its second

    def run(self, call: Call, source: int, target: int) -> int:
        if self._reasons:
            return binding.FAILED
        if self._current is not None:
            return binding.BUSY
        if call.stage != binding.SECOND_STAGE:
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
            self._count(call, time.monotonic() - call.began)
        call.outcome, self._current = outcome, None
        if not call.on_caller:
            self._outcomes.put(outcome)

    def _count(self, call: Call, seconds: float) -> None:
        """Add a finished call to the tallies, as tallies.h does."""
        if call.stage == binding.FIRST_STAGE:
            self._first_stage = seconds
            return
        key = bytes(call.description), call.sent_bytes.bit_length()
        tally = self._tallies.setdefault(key, Tally(call.description))
        tally.calls += 1
        tally.sent_bytes += call.sent_bytes
        tally.seconds += seconds + self._first_stage
        tally.plan_number, self._first_stage = call.plan_number, 0.0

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
