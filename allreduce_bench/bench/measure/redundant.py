"""Run several schedules of the same call side by side, and take the first result.

Each schedule is called a copy. The copies use different links, so one can finish if another stalls.
"""

import queue
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from allreduce_bench.runtime.buffers import Buffer, Operands
from allreduce_bench.runtime.collective import Collective
from allreduce_bench.runtime.recording import Recording

GRACE = 0.02  # seconds that a lower-numbered copy may trail the first to arrive
BACKLOG = 3  # a copy that is this many calls behind is waited for, or else is dropped


class _Copy:
    """One of the redundant schedules, with its own thread, buffers and backend."""

    def __init__(self, collective: Collective, changed: threading.Condition) -> None:
        self.collective, self._changed = collective, changed
        size, device = collective.operands.input.size, collective.buffer.device
        # A late copy must still run every call, since other ranks may be counting on it.
        self.inputs = [Buffer.allocate(size, device) for _ in range(BACKLOG)]
        self.calls: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self.fed = self.finished = 0
        self.error: Exception | None = None
        threading.Thread(target=self._run, daemon=True).start()

    def feed(self, source: Buffer, call: int) -> None:
        """Queue call number `call` with the input `source`, unless this copy is too far behind."""
        if self.fed == call - 1 and self.fed - self.finished < BACKLOG:
            self.inputs[call % BACKLOG].copy_from(source)
            self.fed = call
            self.calls.put(call)

    def _run(self) -> None:
        while not self.error and (call := self.calls.get()) is not None:
            try:
                self.collective.operands.input.copy_from(self.inputs[call % BACKLOG])
                self.collective()
                self.finished = call
            except Exception as error:
                self.error = error
            with self._changed:
                self._changed.notify_all()


class Redundant(Collective):
    """A collective that runs all `alternatives` (the copies) at once, and takes the first result.

    If `patience` is None, a copy that falls behind is always waited for. Otherwise the collective
    waits about `patience` seconds and then goes on without that copy, so that a dead link does not
    stop the call.
    """

    def __init__(
        self, operands: Operands, alternatives: Sequence[Collective], patience: float | None
    ) -> None:
        super().__init__(operands)
        self._changed, self._patience = threading.Condition(), patience
        self._copies = [_Copy(alternative, self._changed) for alternative in alternatives]
        self._call = 0

    def __del__(self) -> None:
        for copy in self._copies:
            copy.calls.put(None)

    @property
    def awaited(self) -> int | None:
        return self._copies[0].collective.awaited

    @property
    def stalled(self) -> bool:
        """Return whether some copy has failed or fallen more than one call behind."""
        return any(copy.error or copy.finished < self._call - 1 for copy in self._copies)

    @contextmanager
    def recording(self, into: Recording) -> Iterator[None]:
        """Return a context in which the sends, waits and reductions of all copies are traced.

        If `patience` is set, nothing is traced, because a late copy may still be running after the
        context has ended.
        """
        copies = self._copies if self._patience is None else []
        own = [Recording(into.room // len(copies)) for _ in copies]
        with ExitStack() as stack:
            for copy, recording in zip(copies, own):
                stack.enter_context(copy.collective.recording(recording))
            yield
        into.room = min((each.room for each in own), default=into.room)
        into.spans += (s._replace(copy=n) for n, each in enumerate(own) for s in each.spans)

    def _time_calls(self, calls: int) -> float:
        """Return the mean seconds of `calls` calls, and wait for the slower copies to finish.

        The wait keeps those copies from disturbing the next sample. It is included in the time if
        there are several calls, but not if there is one.
        """
        elapsed = self.buffer.stopwatch()
        first = super()._time_calls(calls)
        self._await(0, (self._patience or 0) + 2 * first)
        return first if calls == 1 else elapsed() / calls

    def _await(self, behind: int, grace: float) -> None:
        """Wait until no copy is more than `behind` calls late.

        If `patience` is set, wait at most `grace` seconds. Otherwise raise the error of any failed
        copy.
        """

        def ready() -> bool:
            return all(c.error or c.finished >= self._call - behind for c in self._copies)

        with self._changed:
            if self._patience is not None:
                self._changed.wait_for(lambda: self.stalled or ready(), grace)
                return
            self._changed.wait_for(ready)
        for copy in self._copies:
            if copy.error:
                raise copy.error

    def __call__(self) -> None:
        self._await(BACKLOG - 1, 0)
        self._call = call = self._call + 1
        punctual = [copy for copy in self._copies if copy.finished == call - 1]
        for copy in self._copies:
            copy.feed(self.operands.input, call)
        fed = [copy for copy in self._copies if copy.fed == call]
        with self._changed:
            self._changed.wait_for(
                lambda: any(copy.finished == call for copy in fed) or all(c.error for c in fed)
            )
            if punctual:
                self._changed.wait_for(lambda: punctual[0].finished == call, GRACE)
        for copy in fed:
            if copy.finished == call:
                self.buffer.copy_from(copy.collective.buffer)
                return
        raise next(copy.error for copy in self._copies if copy.error)
