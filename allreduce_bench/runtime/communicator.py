"""The communicator, which holds a group's transports, plans, queue of calls and failure state.

`Allreduce`, the torch backend and the benchmark's worker all make their calls through a
communicator.

Each call has a number and a description. Its messages carry a hash of both, called the stamp. A
rank accepts only messages with its own stamp. It also hears from every peer that it sends to,
directly or through other ranks. So if the ranks make different calls, at least one rank stalls in
each of these calls, and the `Watch` finds out why. In most collectives all ranks stall. In a
broadcast or a reduce, a rank may finish if its own peers made the same call as it did. That rank
then has the right data, and fails in a later call.
"""

import ctypes
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from allreduce_bench.errors import ArbError, one_line
from allreduce_bench.runtime import stats
from allreduce_bench.runtime.buffers import Buffer
from allreduce_bench.runtime.collective import Broken, Collective
from allreduce_bench.runtime.descriptions import in_words
from allreduce_bench.runtime.exits import at_forked_exit
from allreduce_bench.runtime.heartbeats import Heartbeats
from allreduce_bench.runtime.native import binding
from allreduce_bench.runtime.native.binding import Call, Description, Stall
from allreduce_bench.runtime.native.collective import Native
from allreduce_bench.runtime.queues import NativeQueue, PlainQueue, Queue
from allreduce_bench.runtime.side_channels import Failure, SideChannel
from allreduce_bench.runtime.transports.base import Transport
from allreduce_bench.runtime.watch import Watch

# Runs a call that has no job in the C core: it plans the call, or runs it on a GPU.
InPython = Callable[[Call], None]
CLOSED = "it has been closed"
_HEARTBEAT_LOOK = 0.2  # seconds between the heartbeat thread's checks that the group still works
_FORKED = (
    "this group belongs to the parent of this process, so a forked child cannot use it; "
    "make a new one in the child"
)


@dataclass(eq=False)
class BoundPlan:
    """A plan that is ready to run on this rank."""

    number: int  # calls refer to the plan by this number
    name: str
    collective: object  # a Collective, or an object that the plan's maker runs, such as an OnGpu


class Communicator:
    """A communicator runs one rank's calls in order. All ranks must make the same calls.

    A new communicator runs calls on the caller's thread, and lets their errors propagate. That
    suits a benchmark run, where the coordinator diagnoses errors. In a user's program, `supervise`
    is called next, so that an error fails the group on all ranks.
    """

    def __init__(
        self, transport: Transport, is_native: bool, stats_to: stats.Destination | None = None
    ) -> None:
        """Make a communicator over `transport`. `is_native` says whether to use the C core."""
        self.transport = transport  # carries data in host memory, and control messages
        self.transports = [transport]  # all transports, including those for other devices
        self.is_native = is_native
        kind = NativeQueue if is_native else PlainQueue
        self.queue: Queue = kind(transport.control, stats_to is not None)
        self.plans: dict[Hashable, BoundPlan] = {}  # kept alive until the group ends
        self.in_python: InPython | None = None
        self._by_number = weakref.WeakValueDictionary[int, BoundPlan]()
        self._numbers = itertools.count(1)
        self._stats_to = stats_to
        self._plan_names: dict[int, str] = {}  # for the statistics, which outlive the plans
        self._pid = os.getpid()
        self._watch: Watch | None = None
        self._server: threading.Thread | None = None
        self._watcher: threading.Thread | None = None
        self._serving: Call | None = None
        self._refusal: ArbError | None = None
        self._unreleased = threading.Lock()  # the thread that frees the resources keeps this lock
        self._at_release: list[Callable[[], object]] = []

    def supervise(self, channel: SideChannel, with_threads: bool) -> None:
        """Make any later error in a call fail the group on all ranks, and close the group at exit.

        If `with_threads` is true, two threads start. The server thread runs the Python parts of
        calls, such as planning, where no signal handler can interrupt them. The watcher thread
        checks stalled calls. Over MPI, which may forbid other threads, the calling thread does both
        jobs.
        """
        self._watch = Watch(self.queue, self.transports, channel)
        self._at_release.append(weakref.finalize(self, self.close).detach)
        if self._stats_to:  # this hook must not close the group, as other threads may still use it
            self._at_release.append(at_forked_exit(self._report_stats))
        if not with_threads:
            self.transport.while_waiting = self._look_at_own_call
            return
        self._server = started(self._serve_until_failure)
        self._watcher = started(self._watch_until_failure)

    def fail_on_dark_links(self, heartbeats: Heartbeats) -> None:
        """Start a thread that fails the group when a peer's host stops answering keep-alives."""

        def listen() -> None:
            while self.queue.failure is None and not heartbeats.dark:
                heartbeats.look(_HEARTBEAT_LOOK)
            if self.queue.failure is None:
                peer, seconds = min(heartbeats.dark), heartbeats.seconds
                self.abort(f"has not heard from the host of rank {peer} for {seconds} s")

        started(listen)

    @property
    def has_threads(self) -> bool:
        return self._server is not None

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._pid

    # Plans

    def register(self, name: str, collective: object) -> BoundPlan:
        """Give `collective` a plan number, and return it as a `BoundPlan`.

        The communicator holds only a weak reference, so the caller must keep the result while calls
        use it.
        """
        plan = BoundPlan(next(self._numbers), name, collective)
        self._by_number[plan.number] = plan
        if self._stats_to:
            self._plan_names[plan.number] = name
        return plan

    def new_call(self, description: Description, on_caller: bool = False) -> Call:
        """Return a new `Call` for the queue. The same `Call` can be run many times."""
        on_caller = on_caller or not self.has_threads
        return Call(self.queue.address, description, on_caller=on_caller)

    def assign(self, call: Call, plan: BoundPlan) -> None:
        """Make `plan` run `call` from now on, directly in the C core if the plan allows that."""
        call.plan_number = plan.number
        if isinstance(plan.collective, Native):
            call.job = ctypes.addressof(plan.collective.job)

    # Calls

    def run(self, call: Call, source: int, target: int, in_python: InPython | None = None) -> None:
        """Run `call` and wait for it. `source` and `target` are the input and output addresses.

        `in_python` is called if the C core cannot run the call by itself, for example to plan it.
        """
        if self.is_forked:
            raise Broken(_FORKED)
        self.in_python = in_python
        try:
            self.complete(call, self.queue.run(call, source, target))
        finally:
            if call.outcome != binding.PAUSED:  # the server thread may still need `in_python`
                self.in_python = None

    def complete(self, call: Call, status: int) -> None:
        """Wait until `call` has ended, and raise an error if it failed.

        `status` is what the queue last returned for the call. If the call needs Python on the
        caller's thread, this method runs that part too.
        """
        while status == binding.PAUSED:  # Python runs its signal handlers here
            status = self.queue.wait(call)
        if status == binding.NEEDS_PYTHON:
            status = self._serve(call)
        if status != binding.OK:
            raise self._error(status)

    def execute(self, call: Call, collective: object) -> None:
        """Run `call` with `collective`. An `in_python` callback uses this once it has the plan."""
        if isinstance(collective, Native):
            assert isinstance(self.queue, NativeQueue)
            collective.finish(self.queue.start(call))
        else:
            assert isinstance(collective, Collective)
            collective.carry(call.stamp)
            collective()

    def _serve(self, call: Call) -> int:
        """Run the Python part of `call`, which is first in the queue, and return its outcome."""
        outcome, self._serving = binding.FAILED, call
        try:
            self._go_on_with(call)
            outcome = binding.OK
        except BaseException as error:
            if call.is_new and isinstance(error, ArbError) and not isinstance(error, Broken):
                outcome, self._refusal = binding.REFUSED, error
            elif self._watch is None:
                raise
            else:
                self._watch.fail(Failure(self.queue.failure or self._blame(call, error)))
                if call.on_caller and not isinstance(error, ArbError | RuntimeError):
                    raise  # such as a signal handler's
        finally:
            self._serving = None
            self.queue.finish(call, outcome)
        return outcome

    def _go_on_with(self, call: Call) -> None:
        plan = self._by_number.get(call.plan_number)
        if plan and call.job_status != binding.UNPLANNED:
            assert isinstance(plan.collective, Native)
            plan.collective.finish(call.job_status)
        elif self.in_python:
            self.in_python(call)
        else:
            assert plan
            self.execute(call, plan.collective)

    def _blame(self, call: Call, error: BaseException) -> str:
        if isinstance(error, ArbError) and not isinstance(error, Broken):
            return str(error)  # a refusal, which all ranks have agreed on
        what = f"call {call.number}, {in_words(call.description)},"
        return f"{what} failed on rank {self.transport.members.node}: {one_line(error)}"

    def _error(self, status: int) -> ArbError:
        if status == binding.REFUSED:
            refusal, self._refusal = self._refusal, None
            assert refusal
            return refusal
        if status == binding.FORKED:
            return Broken(_FORKED)
        if status == binding.BUSY:
            self.abort("began a call within another, as a signal handler might")
        return Broken(self.queue.failure)

    # The communicator's own threads

    def _serve_until_failure(self) -> None:
        while (call := self.queue.serve()) is not None:
            self._serve(call)

    def _watch_until_failure(self) -> None:
        assert self._watch
        while (stall := self.queue.watch()) is not None:
            self._watch.look(stall)
        if self.queue.failure != CLOSED:
            self._end()

    def _look_at_own_call(self, awaited: int) -> None:
        if self._watch and (call := self._serving) is not None:
            self._watch.look(Stall(call.description, call.number, call.is_new, awaited))

    # The end of the group

    def set_timeout(self, seconds: float) -> None:
        """Change how long any one wait may last."""
        for transport in self.transports:
            transport.set_timeout(seconds)

    def abort(self, deed: str = "aborted the group") -> None:
        """Fail the group on all ranks, which ends every wait. Any thread may call this.

        The error message is "rank N" followed by `deed`. Over MPI, the other ranks are told only
        when `close` is called.
        """
        if self.is_forked:
            return
        self.queue.fail(f"rank {self.transport.members.node} {deed}")
        if self.has_threads:  # otherwise this thread may not call MPI, and `close` tells them
            self._tell_others()

    def at_release(self, action: Callable[[], object]) -> None:
        """Have `action` run once the group has ended, by a failure or by `close`."""
        self._at_release.append(action)

    def close(self) -> None:
        """Wait for the queued calls, which other ranks may depend on, and then free all resources.

        If a caller has stopped waiting for an unfinished call, the group fails instead.
        """
        if self.is_forked:  # Gloo's destructor would wait for threads that only the parent has
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            return
        if self._serving is not None and not self.has_threads:  # a signal handler, within a call
            self.abort("closed the group within a call")
            return
        status = binding.PAUSED
        try:
            while status == binding.PAUSED and self.queue.failure is None:
                status = self.queue.drain()
        finally:
            if status == binding.OK:
                self.queue.fail(CLOSED)
            else:
                self.abort("closed the group while a call was under way")
            self._end()
            if self._watcher and self._watcher is not threading.current_thread():
                self._watcher.join(1)  # longer only if the store's host is frozen

    def forget_plans(self) -> None:
        """Free the plans, shared memory and sockets without calling the library, such as MPI.

        The communicator refuses all calls afterwards.
        """
        self.queue.fail(CLOSED)
        self.plans.clear()
        self.transport.leave_shared_memory()
        self.transport.drop_sockets()

    def _tell_others(self) -> None:
        """Tell the other ranks of this rank's failure, if any, and close the connections.

        Any thread may call this, and more than once.
        """
        reason = self.queue.failure
        if self._watch and reason and reason != CLOSED and not self._unreleased.locked():
            self._watch.fail(Failure(reason))

    def _end(self) -> None:
        """Wait until no call uses the plans, and then free all resources.

        The queue must already have failed or been closed. The watcher thread calls this after a
        failure, and so does each thread that closes the group. Only the first caller frees the
        resources.
        """
        self._tell_others()
        if threading.current_thread() is self._server:  # the server dropped the last reference
            started(self._end)
            return
        if self._server:
            self._server.join()
        if self._unreleased.acquire(blocking=False):
            self._release()

    def _release(self) -> None:
        for transport in self.transports:
            transport.close()  # which may have to keep plans that have messages under way
        self.in_python = None
        self.plans.clear()
        if self._watch:
            self._watch.channel.close()
        self._report_stats()
        while self._at_release:
            self._at_release.pop()()

    def _report_stats(self) -> None:
        """Report the calls so far to `ARB_STATS` and `arb exec`, unless that has been done."""
        destination, self._stats_to = self._stats_to, None
        if destination:
            destination.add(self.queue.tallies(), self._plan_names, self.transport.members.ranks)


class Queued(Collective):
    """This wrapper sends every call of the collective `inner` through a communicator's queue."""

    def __init__(
        self, communicator: Communicator, inner: Collective, description: Description
    ) -> None:
        super().__init__(inner.operands)
        self._communicator, self._inner = communicator, inner
        self._plan = communicator.register("", inner)
        self._call = communicator.new_call(description)
        communicator.assign(self._call, self._plan)
        self._addresses = self.operands.input.address, self.buffer.address

    def __call__(self) -> None:
        self._communicator.run(self._call, *self._addresses)

    @property
    def awaited(self) -> int | None:
        return self._inner.awaited

    @property
    def parts(self) -> Sequence[Collective]:
        return [self._inner]

    def time(
        self, samples: int, calls: int, barrier: Callable[[], None] | None, source: Buffer | None
    ) -> list[float]:
        inner = self._inner
        if not (isinstance(inner, Native) and inner.can_time(barrier)):
            return super().time(samples, calls, barrier, source)
        seconds = inner.time(samples, calls, barrier, source, self._call)
        self.began = inner.began
        return seconds

    def _time_calls(self, calls: int) -> float:
        if isinstance(self._inner, Native) and self._inner.can_time(None):
            return self._inner.time(1, calls, None, None, self._call)[0]
        return super()._time_calls(calls)


def started(job: Callable[[], None]) -> threading.Thread:
    """Return a new thread that runs `job`, and that does not keep the process alive."""
    thread = threading.Thread(target=job, name="arb", daemon=True)
    thread.start()
    return thread
