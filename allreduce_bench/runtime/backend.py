"""The narrow interface that every backend implements."""

from __future__ import annotations

import ctypes
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from allreduce_bench.elements import ITEMSIZE
from allreduce_bench.errors import ArbError, Unsupported
from allreduce_bench.runtime.buffers import Buffer
from allreduce_bench.schedule.lowering import Program
from allreduce_bench.schedule.tape import Tape, assemble
from allreduce_bench.topology.graph import Costs

if TYPE_CHECKING:
    from allreduce_bench.runtime.native.collective import Native

LONGEST = 1 << 30  # bytes in one message: safely within the int that MPI counts in
# What planners assume for messages that Python sends through Gloo, where the user gave no costs.
GLOO_COSTS = Costs(latency=100e-6, overhead=50e-6, reduce_rate=5e9)


class Broken(ArbError):
    """A call could not finish. Its backend is unusable from then on."""


class Store(Protocol):
    """Small values that nodes leave for each other, off the measured network."""

    def put(self, key: str, value: Any) -> None: ...

    def get(self, keys: list[str]) -> list[Any]:
        """Wait until all of `keys` have been put."""


@dataclass(frozen=True)
class Members:
    """The nodes that a backend connects: the ranks first, then any helpers."""

    node: int
    nodes: tuple[int, ...]
    ranks: int
    timeout: float  # seconds that any one wait may last
    oversubscribed: bool = False  # more nodes than cores

    @functools.cached_property
    def index(self) -> dict[int, int]:
        """Each node's number in the library's own group."""
        return {node: index for index, node in enumerate(self.nodes)}

    @property
    def is_helper(self) -> bool:
        return self.index[self.node] >= self.ranks


@dataclass(frozen=True)
class Reduction:
    dtype: str
    op: str
    ranks: int

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def combine(self) -> str:
        """How two values meet. An average is a sum that each rank divides at the end."""
        return "sum" if self.op == "avg" else self.op


class Collective(ABC):
    """An in-place allreduce of one buffer, with nothing left to plan or allocate."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer

    @abstractmethod
    def __call__(self) -> None: ...

    @property
    def awaited(self) -> int | None:
        """The node that a call in progress is waiting for, if known. Any thread may ask."""
        return None

    def time(
        self, samples: int, calls: int, barrier: Callable[[], None] | None, source: Buffer | None
    ) -> list[float]:
        """Seconds per call. Each sample restores `source`, passes `barrier`, then times `calls`."""
        seconds = []
        for _ in range(samples):
            if source:
                self.buffer.copy_from(source)
            self.buffer.settle()
            if barrier:
                barrier()
            seconds.append(self._time_calls(calls))
        return seconds

    def _time_calls(self, calls: int) -> float:
        elapsed = self.buffer.stopwatch()
        for _ in range(calls):
            self()
        return elapsed() / calls


class Direct(Collective):
    """A collective that is one function, as the libraries' own are."""

    def __init__(self, buffer: Buffer, function: Callable[[], None]) -> None:
        super().__init__(buffer)
        self._function = function

    def __call__(self) -> None:
        self._function()


class Backend(ABC):
    """Send, receive and abort among a members, and the library's own allreduce among its ranks."""

    library: str
    longest = LONGEST

    def __init__(self, members: Members) -> None:
        self.members = members
        self.aborted = ctypes.c_int32(0)
        self.abandoned: list[object] = []

    def assemble(self, program: Program, count: int) -> Tape:
        return assemble(program, room=2 * count)

    @abstractmethod
    def bind(self, tape: Tape, buffer: Buffer, scratch: Buffer, reduction: Reduction) -> Collective:
        """A collective that replays `tape`."""

    @abstractmethod
    def vendor(self, buffer: Buffer, reduction: Reduction) -> Collective:
        """The library's own allreduce. Raises Unsupported for a type or operator that it lacks."""

    @abstractmethod
    def barrier(self) -> Callable[[], None]:
        """A barrier among the ranks."""

    @abstractmethod
    def gather(self, value: Any) -> list[Any]:
        """Every node's `value`, which must be fit for JSON."""

    def native(self, buffer: Buffer, reduction: Reduction) -> Native:
        """An empty C collective that can send and receive through this backend."""
        raise Unsupported(f"the C core cannot send through {self.library}; use gloo or mpi")

    def duplicate(self) -> Backend:
        """The same members on connections of its own, so that a stall in one spares the other."""
        raise Unsupported(f"{self.library} cannot run copies side by side; use gloo or mpi")

    def explain(self, code: int) -> str:
        return f"{self.library} returned error {code}"

    def abort(self) -> None:
        """Make calls in progress raise. Any thread may call this."""
        self.aborted.value = 1
