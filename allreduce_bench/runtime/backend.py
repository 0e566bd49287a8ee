"""What a backend declares about itself, and the narrow interface that it implements."""

import ctypes
import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.bench.cluster.interfaces import Interface
from allreduce_bench.bench.cluster.launchers import Launcher
from allreduce_bench.bench.vendors.library import Forced, Library
from allreduce_bench.collectives import Kind
from allreduce_bench.errors import Unsupported
from allreduce_bench.plan.planner import Traits
from allreduce_bench.runtime import codec
from allreduce_bench.runtime.buffers import Buffer, Operands
from allreduce_bench.runtime.collective import Broken, Collective, Reduction
from allreduce_bench.runtime.native.binding import Wire
from allreduce_bench.topology.graph import Costs

T = TypeVar("T")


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


@dataclass(frozen=True)
class Needs:
    """What a run asks of a backend."""

    device: str = "cpu"
    processes: int = 1  # that were started
    gpus: int = 0  # that they have between them
    launcher: Launcher | None = None
    recover: bool = False
    threads: bool = False  # several will call the library at once
    ended: bool = False  # some of the processes have, or are lost for good


class Backend(ABC):
    """Send, receive and abort among members, and the library's own collectives among the ranks.

    A subclass with a `name`, in a file of its own in backends/, is a choice for `--backend`. That
    file must import its library only on use.
    """

    name: ClassVar[str]
    preference: ClassVar[int] = 0  # of the backends that fit, the highest is taken
    vendor_names: ClassVar[Mapping[Kind, str]] = {}
    copies_first: ClassVar[bool] = False  # its own allreduce works only in place
    devices: ClassVar[tuple[str, ...]] = ("cpu", "cuda")  # the first is the default
    sends_from: ClassVar[tuple[str, ...]] = ("cpu",)  # other devices' buffers go through the host
    transports: ClassVar[tuple[str, ...]] = ("p2p", "shm")
    costs: ClassVar[Costs] = Costs()  # what planners assume for p2p, where the user gave none
    tags: ClassVar[bool] = True  # without them, each step's messages start as one batch
    spins: ClassVar[bool] = False  # its waits poll: they keep a core busy, and an abort ends them
    notices: ClassVar[bool] = False  # a send waits until the receiver has said that it is ready
    graphs: ClassVar[bool] = False  # its calls can replay from a CUDA graph
    averages: ClassVar[bool] = False  # its own allreduce has an average
    mpi_job: ClassVar[bool] = False  # mpiexec starts its processes
    variables: ClassVar[str] = "$^"  # a pattern for the names of those that tune it
    bookkeeping: ClassVar[str] = "$^"  # and for those among them that tune nothing

    library: str  # its name and version, for people
    longest = 1 << 30  # bytes in one message: safely within the int that MPI counts in
    largest_tag = (1 << 31) - 1

    def __init__(self, members: Members) -> None:
        self.members = members
        self.aborted = ctypes.c_int32(0)
        self.abandoned: list[object] = []  # memory that unfinished messages may still land in

    # In a run

    @classmethod
    def is_default(cls, launcher: Launcher | None, gpu_each: bool) -> bool:
        return False

    @classmethod  # noqa: B027
    def require(cls, needs: Needs) -> None:
        """Raise an InputError, before any rank starts, if `needs` cannot be met here."""

    @classmethod
    def own(cls, environment: Mapping[str, str]) -> Library:
        """The library's own algorithms, as ranks with this environment would find them."""
        return Library(cls.name, environment, "it has one for each collective")

    @classmethod
    def local_costs(cls) -> Costs:
        """`costs` on one host."""
        return cls.costs

    @classmethod
    def traits(cls) -> Traits:
        """Return what the planner needs to know of it."""
        return Traits(cls.name, cls.costs, cls.local_costs(), cls.tags)

    @classmethod
    def fabric_obstacle(cls) -> str:
        """Why the emulated fabric cannot carry it; empty if it can."""
        return ""

    @classmethod  # noqa: B027
    def preload(cls) -> None:
        """Import what workers will need, before they are forked."""

    @classmethod  # noqa: B027
    def prefer(cls, usual: list[Interface]) -> None:
        """Before it joins: these interfaces are known to reach the other hosts."""

    @classmethod
    def carriers(cls, interfaces: list[Interface], address: str) -> list[Interface]:
        """Those of the host's `interfaces` that its data may take, given the node's `address`."""
        return interfaces

    @classmethod
    @abstractmethod
    def join(cls, members: Members, needs: Needs, store: Store, address: str) -> "Backend":
        """Form a new group. `address` is this node's own, by which the others reach it."""

    @classmethod  # noqa: B027
    def finish(cls) -> None:
        """Shut the library down, if this process has started it."""

    # In a user's program

    @classmethod
    def serves(cls, group: Any) -> tuple[str, ...]:
        """The devices whose data it can reduce over a user's `group`."""
        return ()

    @classmethod
    def adopt(cls, group: Any, timeout: float) -> "Backend":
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
    def vendor(self, operands: Operands, reduction: Reduction) -> Collective:
        """The library's own call. Raises Unsupported for a type or operator that it lacks."""

    def forced(self, forced: Forced, operands: Operands, reduction: Reduction) -> Collective:
        """`vendor` by one of its `own` algorithms. The ranks make it together, and may call it."""
        raise NotImplementedError

    @abstractmethod
    def barrier(self) -> Callable[[], None]:
        """A barrier among the ranks."""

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

    def duplicate(self) -> "Backend":
        """The same members on connections of their own, so that a stall in one spares the other."""
        raise Unsupported(f"{self.library} cannot run copies side by side; use another backend")

    def split(self, groups: Sequence[Sequence[int]]) -> "Backend":
        """For the library's own calls in this node's group. Every node must call this."""
        raise Unsupported(f"{self.library} cannot form groups; use another backend")

    def explain(self, code: int) -> str:
        return f"{self.library} returned error {code}"

    def abort(self) -> None:
        """Make calls in progress raise. Any thread may call this."""
        self.aborted.value = 1

    def play_dead(self) -> None:
        """Look to the other nodes as a process does that has died."""
        self.abort()
