"""What the coordinator can ask of a worker, and what comes back."""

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
    """The library's own call."""

    forced: Forced | None = None


@dataclass(frozen=True)
class Exchange:
    """A probe: disjoint pairs send a message out and back, or a burst out and one back."""

    pairs: tuple[Link, ...]
    burst: bool = False


@dataclass(frozen=True)
class Meeting:
    """A probe: each rank only waits until all have arrived."""


Call = Choice | Vendor | Exchange | Meeting


@dataclass(frozen=True)
class Work:
    """What calls that take turns have in common."""

    count: int
    dtype: str
    op: str
    ranks: int  # in a group, at the start
    seed: int
    collective: Kind = ALLREDUCE
    in_place: bool = True
    groups: tuple[tuple[int, ...], ...] = ()
    size_classes: bool = False

    @property
    def planned_dtype(self) -> str:
        """The type whose elements the plans' spans count."""
        return planned_dtype(self.collective, self.dtype) if self.size_classes else self.dtype

    def live(self, ranks: Sequence[int]) -> list[tuple[int, ...]]:
        """What is left of each group, or of all ranks if there are none."""
        left = set(ranks)
        return [tuple(r for r in group if r in left) for group in self.groups or [ranks]]


@dataclass(frozen=True)
class Join(Command[str]):
    """Form a new group. Gives the library's name."""

    backend: str
    members: Members
    needs: Needs
    address: str  # the node's own
    gpu: int | None
    plugins: tuple[Plugin, ...]  # for workers that have none of their own

    def apply(self, worker: Worker) -> str:
        return worker.join(self)


@dataclass(frozen=True)
class Program:
    digest: int = 0
    refusal: str = ""


@dataclass(frozen=True)
class Compile(Command[tuple[Program, ...]]):
    """Make the buffers of one size, and this node's tapes for each call. It waits for no one."""

    calls: tuple[Call, ...]
    network: Network
    work: Work
    restores: bool  # keep the input, to restore it before each sample
    shared: tuple[int, ...] | None  # the nodes that share memory with this one
    injection: Injection
    slot: int = 0  # a replay has one for each of its sizes. Slot 0 drops all others

    def apply(self, worker: Worker) -> tuple[Program, ...]:
        return worker.compile(self)


@dataclass(frozen=True)
class Bind(Command[tuple[str, ...]]):
    """Make these calls ready, with all other nodes. Gives for each why it cannot be, if so."""

    numbers: tuple[int, ...]
    barrier: Literal["library", "control", "shared"]
    graphs: bool
    patience: float | None  # with a redundant copy that is late, if one may be dropped
    slot: int = 0

    def apply(self, worker: Worker) -> tuple[str, ...]:
        return worker.bind(self)


@dataclass(frozen=True)
class Force(Command[str]):
    """`Bind` for one of the library's own algorithms: by itself, since it may crash or hang."""

    number: int
    graphs: bool
    slot: int = 0

    def apply(self, worker: Worker) -> str:
        return worker.force(self)


@dataclass(frozen=True)
class Fill(Command[None]):
    """Set the input of the calls to come, and poison all other memory."""

    pattern: str | None  # None for zeros, which cannot overflow
    slot: int = 0

    def apply(self, worker: Worker) -> None:
        return worker.workspaces[self.slot].fill(self.pattern)


@dataclass(frozen=True)
class LoadBatch(Command[None]):
    """Make inputs for one call in each of `slots`. `Time` then makes these calls, back to back.

    With no slots, it drops the batch.
    """

    number: int
    slots: tuple[int, ...]

    def apply(self, worker: Worker) -> None:
        return worker.load_batch(self)


@dataclass(frozen=True)
class Arrange(Command[None]):
    order: tuple[int, ...]  # of the slots, in a replay

    def apply(self, worker: Worker) -> None:
        worker.order = self.order


@dataclass(frozen=True)
class Times:
    seconds: tuple[float, ...]  # of a call, in each sample
    cpu: float  # seconds that the process ran, in all
    stalled: bool  # a redundant copy has stopped arriving
    shares: tuple[float, ...] = ()  # of a replay: the seconds of each slot, in an average sample
    pauses: tuple[float, float] = (0.0, 0.0)  # as Pauses.read gives them


@dataclass(frozen=True)
class Time(Command[Times]):
    number: int
    samples: int
    calls: int  # in each
    slot: int | None = 0  # None for all, in the order that they were arranged in
    watch: bool = False  # for pauses

    def apply(self, worker: Worker) -> Times:
        return worker.time(self)


@dataclass(frozen=True)
class Spans:
    spans: tuple[tuple[Any, ...], ...]  # each a Span; first that of the whole call
    whole: bool  # or else they had no room
    queued: bool  # for a GPU


@dataclass(frozen=True)
class Trace(Command[Spans]):
    """Make some calls, each after the barrier, and note what this node does in the last."""

    number: int
    calls: int
    room: int  # for spans
    slot: int = 0

    def apply(self, worker: Worker) -> Spans:
        return worker.trace(self)


@dataclass(frozen=True)
class ReadClock(Command[float]):
    urgent = True

    def apply(self, worker: Worker) -> float:
        return time.monotonic()


@dataclass(frozen=True)
class Inspect(Command[Finding]):
    """Check this rank's share of its result against the reference, or the `whole` of it."""

    whole: bool
    slot: int = 0
    in_batch: int | None = None  # which call of the batch, if it is not the last single call

    def apply(self, worker: Worker) -> Finding:
        if worker.batch and self.in_batch is not None:
            return worker.batch.inspect(self.in_batch, self.whole)
        return worker.workspaces[self.slot].inspect(self.whole)


@dataclass(frozen=True)
class Usage:
    """Seconds so far."""

    own: float  # that the process has run
    queued: float  # that its threads have waited for a core
    busy: tuple[tuple[int, float], ...]  # that each core it may use has been at work


@dataclass(frozen=True)
class ReadUsage(Command[Usage]):
    def apply(self, worker: Worker) -> Usage:
        return worker.usage()


@dataclass(frozen=True)
class State:
    heard: frozenset[tuple[int, str]]  # whom, and on which of its interfaces
    carriers: tuple[str, ...]  # those that the data may take
    busy: bool
    awaited: int | None


@dataclass(frozen=True)
class Examine(Command[State | None]):
    """Exchange beacons with `peers`, and say what this node is waiting for."""

    node: int
    peers: tuple[tuple[int, tuple[Endpoint, ...]], ...]
    round: int
    backend: str
    address: str  # the node's own

    urgent = True

    def apply(self, worker: Worker) -> State | None:
        return worker.examine(self)


@dataclass(frozen=True)
class Abort(Command[None]):
    urgent = True
    lost: frozenset[str] = frozenset()  # addresses of hosts that the library must give up

    def apply(self, worker: Worker) -> None:
        return worker.abort(self.lost)
