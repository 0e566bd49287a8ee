"""The narrow interface by which a tape's messages travel, and the nodes that it connects."""

import ctypes
import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.plan.planner import Traits
from allreduce_bench.runtime import codec
from allreduce_bench.runtime.buffers import Buffer
from allreduce_bench.runtime.collective import Broken
from allreduce_bench.runtime.native.binding import Wire
from allreduce_bench.topology.graph import Costs

T = TypeVar("T")


@dataclass(frozen=True)
class Members:
    """The nodes that a transport connects: the ranks first, then any helpers."""

    node: int
    nodes: tuple[int, ...]
    ranks: int
    timeout: float  # seconds that any one wait may last
    oversubscribed: bool = False  # more nodes than cores

    @classmethod
    def of_group(cls, rank: int, size: int, timeout: float) -> Self:
        return cls(rank, tuple(range(size)), size, timeout)

    @functools.cached_property
    def index(self) -> dict[int, int]:
        """Each node's number in the library's own group."""
        return {node: index for index, node in enumerate(self.nodes)}

    @property
    def is_helper(self) -> bool:
        return self.index[self.node] >= self.ranks

    def among(self, groups: Sequence[Sequence[int]]) -> tuple[int, "Members"]:
        """The number of this node's group, and its members. Helpers form one after the last."""
        number = next((n for n, group in enumerate(groups) if self.node in group), len(groups))
        nodes = tuple([*groups, self.nodes[self.ranks :]][number])
        return number, replace(self, nodes=nodes, ranks=len(nodes))


class Transport(ABC):
    """Sends, receives, waits and aborts among members, through one library.

    A subclass imports its library only on use.
    """

    name: ClassVar[str]
    devices: ClassVar[tuple[str, ...]] = ("cpu", "cuda")  # the first is the default
    sends_from: ClassVar[tuple[str, ...]] = ("cpu",)  # other devices' buffers go through the host
    transports: ClassVar[tuple[str, ...]] = ("p2p", "shm")  # the values of `transport=` it allows
    costs: ClassVar[Costs] = Costs()  # what planners assume for p2p, where the user gave none
    tags: ClassVar[bool] = True  # without them, each step's messages start as one batch

    library: str  # its name and version, for people
    longest = 1 << 30  # bytes in one message: safely within the int that MPI counts in
    largest_tag = (1 << 31) - 1

    def __init__(self, members: Members) -> None:
        self.members = members
        self.aborted = ctypes.c_int32(0)
        self.abandoned: list[object] = []  # memory that unfinished messages may still land in

    @classmethod
    def traits(cls) -> Traits:
        """Return what the planner needs to know of it."""
        return Traits(cls.name, cls.costs, cls.costs, cls.tags)

    # In a user's program

    @classmethod
    def serves(cls, group: Any) -> tuple[str, ...]:
        """The devices whose data it can reduce over a user's `group`."""
        return ()

    @classmethod
    def adopt(cls, group: Any, timeout: float) -> "Transport":
        """Connect the members of a group that it `serves`."""
        raise NotImplementedError

    def thread_guard(self) -> Any:
        """A lock to hold during each call, if the library restricts threads."""
        return None

    def close(self) -> None:  # noqa: B027
        """Free what `adopt` made."""

    # Moving data

    @abstractmethod
    def start(self, outgoing: bool, memory: Buffer, peer: int, tag: int) -> Any:
        """Begin a send or a receive; `peer` is numbered as in the library's group."""

    @abstractmethod
    def wait(self, request: Any) -> None: ...

    def progress(self) -> bool:
        """Move what the library still owes its peers. False if it needs no such calls."""
        return False

    def wire(self) -> Wire | None:
        """Functions by which the C core can send and receive without `start` and `wait`."""
        return None

    @abstractmethod
    def allgather(self, mine: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
        """Every node's bytes, of which all have as many."""

    def gather(self, value: T) -> list[T]:
        """Every node's `value`, which must be fit for the codec."""
        text = codec.encode(value)
        lengths = self.allgather(np.array([len(text)], np.int64).view(np.uint8))
        padded = bytearray(text.ljust(max(int(each.view(np.int64)[0]) for each in lengths)))
        return [codec.decode(each.tobytes()) for each in self.allgather(np.asarray(padded))]

    def poll(self, done: Callable[[], bool], memory: object, pause: float = 50e-6) -> None:
        """Wait for an operation on `memory`, within the timeout and open to signals."""
        deadline = time.monotonic() + self.members.timeout
        self.abandoned.append(memory)
        while not done():
            if self.aborted.value:
                raise Broken("aborted")
            if time.monotonic() > deadline:
                raise Broken(f"not all ranks answered in {self.members.timeout:g} s")
            time.sleep(pause)
        self.abandoned.pop()

    def explain(self, code: int) -> str:
        return f"{self.library} returned error {code}"

    def abort(self) -> None:
        """Make calls in progress raise. Any thread may call this."""
        self.aborted.value = 1
