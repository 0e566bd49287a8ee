"""A process group's calls, in order, and torch's Work for each.

torch marks many calls as asynchronous and then waits for them at once. So whoever waits for a call
runs it. The queue's thread gets one only if it is left alone, or its future is asked for.
"""

import sys
import threading
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future  # type: ignore[attr-defined]

_GRACE = 0.001  # seconds that the thread leaves a call to its caller
_LINGER = 200  # such spells without a call, after which the thread sleeps
_RELIEF = 0.05  # seconds between a second thread's looks at whether a callback holds the first
_KEEPS_WORK = torch.__version__ >= "2.8"  # before, C++ keeps only its own half of a Work
_WRAPPERS = {"torch.distributed.distributed_c10d", "torch.distributed.c10d_logger"}


def _is_kept() -> bool:
    """Whether the caller will hold Python's half of the Work that is being made."""
    frame, wrapped = sys._getframe(), False
    while frame.f_back and (
        (name := frame.f_globals.get("__name__", "")) in _WRAPPERS or name.startswith(__package__)
    ):
        frame, wrapped = frame.f_back, wrapped or name in _WRAPPERS
    return name != "torch.distributed.algorithms.join" if wrapped else _KEEPS_WORK


class Work(dist.Work):
    def __init__(self, queue: "Queue", call: Callable[[], Any]) -> None:
        super().__init__()
        self._queue = queue
        self._call: Callable[[], Any] | None = call  # until it has ended
        self._result: Any = None
        self._error: BaseException | None = None
        self._future: torch.futures.Future[Any] | None = None
        self.limit: timedelta | float | None = None  # of a wait that gives none

    def wait(self, timeout: timedelta | float | None = None) -> bool:
        if self._call:
            limit = timeout or self.limit
            self._queue.wait(self, limit.total_seconds() if isinstance(limit, timedelta) else limit)
        if self._error:
            raise self._error
        return True

    def get_future(self) -> torch.futures.Future[Any]:
        ended: torch.futures.Future[Any] = torch.futures.Future()
        with self._queue.changed:
            if pending := self._call is not None:
                ended = self._future = self._future or ended
        self._queue.hurry() if pending else ended.set_result(None)
        return ended.then(self._outcome)  # C++ sees only an error that a callback raises

    def _outcome(self, _: object) -> Any:
        self.wait()
        return self._result

    def result(self) -> Any:
        return self._outcome(None)

    def is_completed(self) -> bool:
        return self._call is None

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Any:
        return self._error


class Queue:
    def __init__(self) -> None:
        self._works: deque[Work] = deque()  # the first may be running
        self._turn = threading.Lock()  # held while one runs
        self.changed = threading.Condition()
        self._wanted, self._urgent = threading.Event(), threading.Event()
        self._threads: list[threading.Thread] = []
        self._runner = 0  # the thread that has the turn
        self._calling_back = 0
        self._closed = threading.Event()

    def submit(
        self, call: Callable[[], Any], later: bool, limit: timedelta | None = None
    ) -> dist.Work:
        if self._runner == threading.get_ident():
            raise dist.DistBackendError(
                "arb: a signal handler made a call within another; set a flag there instead"
            )
        work = Work(self, call)
        work.limit = limit
        self._works.append(work)
        # A future's callback may wait for a call of its own, and the thread cannot wait for itself.
        if not later or threading.current_thread() in self._threads:
            work.wait()
        elif not self._wanted.is_set():
            self._wake()
        if (_KEEPS_WORK and not later) or _is_kept():
            return work
        return _create_work_from_future(work.get_future())

    def drain(self) -> None:
        for work in list(self._works):
            self.wait(work)

    def hurry(self) -> None:
        self._urgent.set()
        self._wake()

    def wait(self, work: Work, seconds: float | None = None) -> None:
        while not seconds and work._call and self._step(work):
            pass
        if work._call:
            self.hurry()
            with self.changed:
                if not self.changed.wait_for(work.is_completed, seconds):
                    raise dist.DistBackendError(f"arb: the call has not ended in {seconds:g} s")

    def close(self) -> None:
        """Finish what was asked for, since other ranks may be waiting for it."""
        interrupted = self._runner == threading.get_ident()  # by a signal handler
        if not interrupted:
            self.drain()
        self._closed.set()
        self._wanted.set()
        if not (interrupted or threading.current_thread() in self._threads):
            for thread in self._threads:
                thread.join()

    def _wake(self) -> None:
        with self.changed:
            for job in () if self._threads else (self._serve, self._relieve):
                self._threads.append(threading.Thread(target=job, name="arb", daemon=True))
                self._threads[-1].start()
        self._wanted.set()

    def _step(self, awaited: Work | None = None) -> bool:
        """Run the first call. One who awaits a call does not queue for the turn."""
        if not self._turn.acquire(blocking=awaited is None):
            return False
        try:
            if not self._works or (awaited and not awaited._call):
                return False
            work, self._runner = self._works[0], threading.get_ident()
            try:
                work._result = work._call()  # type: ignore[misc]
            except BaseException as error:
                work._error = error
            with self.changed:
                self._works.popleft()
                work._call, future = None, work._future
                self.changed.notify_all()
        finally:
            self._runner = 0
            self._turn.release()
        if future:
            self._calling_back += 1
            future.set_result(None)
            self._calling_back -= 1
        if work._error and not isinstance(work._error, Exception) and awaited:
            raise work._error  # Ctrl-C, in a call ahead of the awaited one
        return True

    def _serve(self) -> None:
        idle = 0
        while not self._closed.is_set():
            if idle > _LINGER:
                self._wanted.clear()
                if not (self._works or self._closed.is_set()):
                    self._wanted.wait()
                self._wanted.set()
                idle = 0
            seen = self._works[0] if self._works else None
            hurried = self._urgent.wait(_GRACE)
            self._urgent.clear()
            idle = 0 if seen else idle + 1
            if hurried or (seen and not seen.is_completed()):
                while self._step():
                    pass

    def _relieve(self) -> None:
        """A callback may be waiting for the future of a later call."""
        while self._wanted.wait() and not self._closed.wait(_RELIEF):
            while self._calling_back and self._step():
                pass
