"""The communicator: a group's transports, its plans, its queue of calls and its failure.

`Allreduce`, the torch backend and the benchmark's worker all make their calls through one.

Each call has a number and a description, and its messages carry a hash of both, the stamp. A rank
takes only data with its own stamp, and needs data from every rank. So a call ends only if all ranks
made the same one; otherwise all stall, and the `Watch` finds out why.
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
_HEARTBEAT_LOOK = 0.2  # seconds for which the thread that listens to heartbeats outlives the group
_FORKED = (
    "this group belongs to the parent of this process, so a forked child cannot use it; "
    "make a new one in the child"
)


@dataclass(eq=False)
class BoundPlan:
    """A plan that is ready to run on this rank."""

    number: int  # by which calls name it
    name: str
    collective: object  # a Collective, or whatever else the one who made the plan runs it with


class Communicator:
    """All ranks of a group must make the same calls on theirs, in the same order.

    As constructed, it runs calls on the caller's thread and lets their errors pass, which suits a
    benchmark run, whose coordinator diagnoses them. A user's program goes on to `supervise` it.
    """

    def __init__(
        self, transport: Transport, is_native: bool, stats_to: stats.Destination | None = None
    ) -> None:
        """Unless `is_native`, no rank uses the C core."""
        self.transport = transport  # which carries host memory, and what ranks tell each other
        self.transports = [transport]  # and any for other devices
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
        self._unreleased = threading.Lock()  # taken for good by the thread that releases all
        self._at_release: list[Callable[[], object]] = []

    def supervise(self, channel: SideChannel, with_threads: bool) -> None:
        """From now on, any error fails the group on all ranks, and the group closes at exit.

        With threads, a server runs whatever needs Python, since signal handlers never run there,
        and a watcher looks at stalled calls. Without them, as MPI demands, the caller does both.
        """
        self._watch = Watch(self.queue, self.transports, channel)
        self._at_release.append(weakref.finalize(self, self.close).detach)
        if not with_threads:
            self.transport.while_waiting = self._look_at_own_call
            return
        self._server = started(self._serve_until_failure)
        self._watcher = started(self._watch_until_failure)

    def fail_on_dark_links(self, heartbeats: Heartbeats) -> None:
        """From now on, fail the group as soon as `heartbeats` finds a link dark."""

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
        """Give a bound plan its number. The caller must keep the result while calls use it."""
        plan = BoundPlan(next(self._numbers), name, collective)
        self._by_number[plan.number] = plan
        if self._stats_to:
            self._plan_names[plan.number] = name
        return plan

    def new_call(self, description: Description, on_caller: bool = False) -> Call:
        """Return an entry for the queue, which can be run again and again."""
        on_caller = on_caller or not self.has_threads
        return Call(self.queue.address, description, on_caller=on_caller)

    def assign(self, call: Call, plan: BoundPlan) -> None:
        """Have `plan` run the call from now on: in the C core, if it can."""
        call.plan_number = plan.number
        if isinstance(plan.collective, Native):
            call.job = ctypes.addressof(plan.collective.job)

    # Calls

    def run(self, call: Call, source: int, target: int, in_python: InPython | None = None) -> None:
        """Make a blocking call, from the memory at one address to that at another."""
        if self.is_forked:
            raise Broken(_FORKED)
        self.in_python = in_python
        try:
            self.complete(call, self.queue.run(call, source, target))
        finally:
            if call.outcome != binding.PAUSED:  # or else a server may still need it
                self.in_python = None

    def complete(self, call: Call, status: int) -> None:
        """Go on with a call for which the queue has returned `status`, until it has ended."""
        while status == binding.PAUSED:  # Python runs its signal handlers here
            status = self.queue.wait(call)
        if status == binding.NEEDS_PYTHON:
            status = self._serve(call)
        if status != binding.OK:
            raise self._error(status)

    def execute(self, call: Call, collective: object) -> None:
        """From within `in_python`: run the call, whose plan is now known."""
        if isinstance(collective, Native):
            assert isinstance(self.queue, NativeQueue)
            collective.finish(self.queue.start(call))
        else:
            assert isinstance(collective, Collective)
            collective.carry(call.stamp)
            collective()

    def _serve(self, call: Call) -> int:
        """Finish the call for which this thread has the turn, and return its outcome."""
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
        """Fail the group on all ranks, which ends every wait. Any thread may call this."""
        if self.is_forked:
            return
        self.queue.fail(f"rank {self.transport.members.node} {deed}")
        if self.has_threads:  # or else only a caller may use the library, so `close` does this
            self._tell_others()

    def at_release(self, action: Callable[[], object]) -> None:
        """Have `action` run once the group has ended, by a failure or by `close`."""
        self._at_release.append(action)

    def close(self) -> None:
        """Finish the calls that other ranks may be waiting for, and give everything back.

        If someone has stopped waiting for one of those calls, the group fails instead.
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
        """Give back the plans' memory with no call of the library. No call may follow."""
        self.queue.fail(CLOSED)
        self.plans.clear()
        self.transport.leave_shared_memory()
        self.transport.drop_sockets()

    def _tell_others(self) -> None:
        """Announce a failure and close the connections. Any thread may call this, and again."""
        reason = self.queue.failure
        if self._watch and reason and reason != CLOSED and not self._unreleased.locked():
            self._watch.fail(Failure(reason))

    def _end(self) -> None:
        """After the queue has failed: wait until no call uses the plans, and release everything.

        The watcher comes here after a failure, and so does each thread that closes the group. The
        first of them releases.
        """
        self._tell_others()
        if threading.current_thread() is self._server:  # it has freed the group's last reference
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
        if self._stats_to:
            ranks = self.transport.members.ranks
            self._stats_to.add(self.queue.tallies(), self._plan_names, ranks)
        while self._at_release:
            self._at_release.pop()()


class Queued(Collective):
    """A collective on fixed operands whose every call goes through a communicator's queue."""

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
