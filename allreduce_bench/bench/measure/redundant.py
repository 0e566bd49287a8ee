"""Redundancy by copies: run a plan's alternatives side by side, and take the first to arrive."""

import queue
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from allreduce_bench.runtime.buffers import Buffer, Operands
from allreduce_bench.runtime.collective import Collective
from allreduce_bench.runtime.recording import Recording

GRACE = 0.02  # seconds that a lower-numbered copy may trail the first to arrive
BACKLOG = 3  # calls that a copy may miss before it is waited for, or no longer fed


class _Copy:
    """One alternative schedule, which runs on its own thread with its own buffer and backend."""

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
        """Queue call number `call` on `source`, unless this copy has fallen too far behind."""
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
    """A collective that runs all `alternatives` at once, and returns the first result.

    If `patience` is None, a copy that falls behind is waited for and never dropped. Otherwise, to
    mask faults, the collective waits for `patience` seconds and then goes on without the copy.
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
        """Record the spans of all copies, unless copies may be dropped.

        A copy that may be dropped can outlast the call, so its tape is left alone.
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
        """Time the calls, and then let slower copies finish so that the next sample is clean.

        That wait counts towards the time of a batch, but not towards the time of a single call.
        """
        elapsed = self.buffer.stopwatch()
        first = super()._time_calls(calls)
        self._await(0, (self._patience or 0) + 2 * first)
        return first if calls == 1 else elapsed() / calls

    def _await(self, behind: int, grace: float) -> None:
        """Wait until no copy is more than `behind` calls late.

        If copies may be dropped, wait for at most `grace` seconds.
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
