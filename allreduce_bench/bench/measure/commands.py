"""The commands that the coordinator sends to workers, and the workers' replies.

A worker keeps the buffers and prepared calls of one size in a workspace, and a `slot` is the index
of a workspace. A replay has one slot for each of its distinct calls, and any other case uses only
slot 0. A `number` is the index of a prepared call in its workspace.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from allreduce_bench.bench.backends.base import Needs
from allreduce_bench.bench.cluster.control.messages import Command, Endpoint
from allreduce_bench.bench.faults.wrapper import Injection
from allreduce_bench.bench.measure.validation import Finding
from allreduce_bench.bench.vendors.library import Forced
from allreduce_bench.collectives import ALLREDUCE, Kind
from allreduce_bench.plan.plugins import Plugin
from allreduce_bench.plan.program import Choice, Network
from allreduce_bench.plan.size_classes import planned_dtype
from allreduce_bench.runtime.transports.base import Members
from allreduce_bench.topology.graph import Link

if TYPE_CHECKING:
    from allreduce_bench.bench.measure.worker import Worker


@dataclass(frozen=True)
class Vendor:
    """A call of the library's own collective, optionally forced to one of its algorithms."""

    forced: Forced | None = None


@dataclass(frozen=True)
class Exchange:
    """A probe in which disjoint pairs of nodes exchange messages.

    The first node of a pair sends one message, or a burst of them, and gets one message back.
    """

    pairs: tuple[Link, ...]
    burst: bool = False


@dataclass(frozen=True)
class Meeting:
    """A probe that is only a barrier. Its time on each rank shows which ranks arrive late."""


Call = Choice | Vendor | Exchange | Meeting


@dataclass(frozen=True)
class Work:
    """The size, type and collective that all algorithms in one comparison share."""

    count: int
    dtype: str
    op: str
    ranks: int  # how many ranks a group had before any fault
    seed: int
    collective: Kind = ALLREDUCE
    in_place: bool = True
    groups: tuple[tuple[int, ...], ...] = ()
    size_classes: bool = False

    @property
    def planned_dtype(self) -> str:
        """Return the type in whose elements the plans count offsets and lengths.

        This is `dtype`, except that with size classes an all-gather is planned in bytes.
        """
        return planned_dtype(self.collective, self.dtype) if self.size_classes else self.dtype

    def live(self, ranks: Sequence[int]) -> list[tuple[int, ...]]:
        """Return, for each group, its members that are among the live `ranks`.

        Without `--groups`, all `ranks` form one group.
        """
        left = set(ranks)
        return [tuple(r for r in group if r in left) for group in self.groups or [ranks]]


@dataclass(frozen=True)
class Join(Command[str]):
    """The command to form a new process group. The reply names the communication library."""

    backend: str
    members: Members
    needs: Needs
    address: str  # the node's own
    gpu: int | None
    plugins: tuple[Plugin, ...]  # used by workers that were started without plugins
    spans_hosts: bool = False
    emulated: bool = False

    def apply(self, worker: Worker) -> str:
        return worker.join(self)


@dataclass(frozen=True)
class Program:
    """The outcome of compiling one call: a hash of its schedule, or why it is unsupported."""

    digest: int = 0
    refusal: str = ""


@dataclass(frozen=True)
class Compile(Command[tuple[Program, ...]]):
    """The command to allocate the buffers of one size, and build this node's tapes for each call.

    This needs no communication with other nodes.
    """

    calls: tuple[Call, ...]
    network: Network
    work: Work
    restores: bool  # keep the input, to restore it before each sample
    shared: tuple[int, ...] | None  # the nodes that share memory with this one
    injection: Injection
    slot: int = 0  # compiling slot 0 frees all earlier workspaces
    on_sockets: bool = False  # the other nodes are reached through our own sockets

    def apply(self, worker: Worker) -> tuple[Program, ...]:
        return worker.compile(self)


@dataclass(frozen=True)
class Bind(Command[tuple[str, ...]]):
    """The command to make the compiled calls `numbers` ready to run. All nodes do so together.

    The reply holds, for each call, the reason why it cannot run, or an empty string.
    """

    numbers: tuple[int, ...]
    barrier: Literal["library", "control", "shared"]
    graphs: bool
    patience: float | None  # seconds to wait for a late redundant copy; None never drops one
    slot: int = 0

    def apply(self, worker: Worker) -> tuple[str, ...]:
        return worker.bind(self)


@dataclass(frozen=True)
class Force(Command[str]):
    """The command to bind a call that forces the library to use one of its own algorithms.

    Each such call has a command of its own, so that a crash or a hang can be blamed on one
    algorithm. The reply says why the library refuses the algorithm, or is empty.
    """

    number: int
    graphs: bool
    slot: int = 0

    def apply(self, worker: Worker) -> str:
        return worker.force(self)


@dataclass(frozen=True)
class Fill(Command[None]):
    """The command to write the input of the next calls.

    Scratch and output memory get garbage, so that a result cannot be right thanks to stale data.
    """

    pattern: str | None  # None for zeros, which cannot overflow
    slot: int = 0

    def apply(self, worker: Worker) -> None:
        return worker.workspaces[self.slot].fill(self.pattern)


@dataclass(frozen=True)
class LoadBatch(Command[None]):
    """The command to set up a batch for validation: one call in each of `slots`, on new inputs.

    The next `Time` command runs these calls back to back. With no slots, the worker drops the
    batch.
    """

    number: int
    slots: tuple[int, ...]

    def apply(self, worker: Worker) -> None:
        return worker.load_batch(self)


@dataclass(frozen=True)
class Arrange(Command[None]):
    """The command that sets the order of a replay's calls, as a sequence of slots."""

    order: tuple[int, ...]  # of the slots, in a replay

    def apply(self, worker: Worker) -> None:
        worker.order = self.order


@dataclass(frozen=True)
class Times:
    """One node's reply to `Time`."""

    seconds: tuple[float, ...]  # the time of one call, for each sample
    cpu: float  # seconds that the process ran, in all
    stalled: bool  # a redundant copy has stopped arriving
    shares: tuple[float, ...] = ()  # of a replay: the seconds of each slot, in an average sample
    pauses: tuple[float, float] = (0.0, 0.0)  # as Pauses.read gives them


@dataclass(frozen=True)
class Time(Command[Times]):
    """The command to run the prepared call `number` and take `samples` timings of it."""

    number: int
    samples: int
    calls: int  # in each sample
    slot: int | None = 0  # None runs all slots, in the order that `Arrange` set
    watch: bool = False  # whether to report how long the process was paused

    def apply(self, worker: Worker) -> Times:
        return worker.time(self)


@dataclass(frozen=True)
class EnterLate(Command[float]):
    """The command to run the prepared barrier `number` once, with the ranks `late` entering late.

    The reply is the seconds from the command's start until this node left the barrier.
    """

    number: int
    slot: int
    late: tuple[int, ...]
    sleep: float  # seconds that a late rank sleeps, once all ranks have started the command

    def apply(self, worker: Worker) -> float:
        return worker.enter_late(self)


@dataclass(frozen=True)
class Spans:
    """One node's reply to `Trace`."""

    spans: tuple[tuple[Any, ...], ...]  # each is a Span; the first covers the whole call
    whole: bool  # False if there was no room for all spans
    queued: bool  # the spans show when work was queued for a GPU, not when it ran


@dataclass(frozen=True)
class Trace(Command[Spans]):
    """The command to run a prepared call `calls` times, and record a timeline of the last run."""

    number: int
    calls: int
    room: int  # the most spans to record
    slot: int = 0

    def apply(self, worker: Worker) -> Spans:
        return worker.trace(self)


@dataclass(frozen=True)
class ReadClock(Command[float]):
    """Read the node's monotonic clock."""

    urgent = True

    def apply(self, worker: Worker) -> float:
        return time.monotonic()


@dataclass(frozen=True)
class Inspect(Command[Finding]):
    """The command to check this rank's result against the expected values.

    Unless `whole` is set, the rank checks only its own part of a result that all ranks receive.
    """

    whole: bool
    slot: int = 0
    in_batch: int | None = None  # the batch's call to check; None checks the last single call

    def apply(self, worker: Worker) -> Finding:
        if worker.batch and self.in_batch is not None:
            return worker.batch.inspect(self.in_batch, self.whole)
        return worker.workspaces[self.slot].inspect(self.whole)


@dataclass(frozen=True)
class Usage:
    """A process's CPU counters, in seconds."""

    own: float  # how long the process has run
    queued: float  # how long its threads have waited for a core
    busy: tuple[tuple[int, float], ...]  # how long each core that it may use has been busy


@dataclass(frozen=True)
class ReadUsage(Command[Usage]):
    """Read the node's CPU counters."""

    def apply(self, worker: Worker) -> Usage:
        return worker.usage()


@dataclass(frozen=True)
class State:
    """One node's reply to `Examine`."""

    heard: frozenset[tuple[int, str]]  # (peer, own interface) for each beacon that arrived
    carriers: tuple[str, ...]  # the interfaces that the library's data may use
    busy: bool
    awaited: int | None  # the peer that the running call waits for, if that is known


@dataclass(frozen=True)
class Examine(Command[State | None]):
    """The command to report this node's state, for the diagnosis of a failure.

    The node exchanges beacons (UDP probes) with `peers`. It replies with the beacons that it heard,
    and with the peer that its running call waits for.
    """

    node: int
    peers: tuple[tuple[int, tuple[Endpoint, ...]], ...]
    token: (
        str  # marks the beacons of this exchange, and cannot be guessed by anyone outside the job
    )
    backend: str
    address: str  # the node's own

    urgent = True

    def apply(self, worker: Worker) -> State | None:
        return worker.examine(self)


@dataclass(frozen=True)
class Abort(Command[None]):
    """The command to abandon the current call and the current process group."""

    urgent = True
    lost: frozenset[str] = frozenset()  # addresses of hosts that the library must give up

    def apply(self, worker: Worker) -> None:
        return worker.abort(self.lost)
