"""What a run needs of a library: how its ranks are started and joined, and how they regroup."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from allreduce_bench.bench.cluster.interfaces import Interface
from allreduce_bench.bench.cluster.launchers import Launcher
from allreduce_bench.bench.vendors.calls import VendorCalls
from allreduce_bench.bench.vendors.library import Library
from allreduce_bench.errors import Unsupported
from allreduce_bench.plan.planner import Traits
from allreduce_bench.runtime.transports.base import Members, Transport


class Store(Protocol):
    """Small values that nodes leave for each other, off the measured network."""

    def put(self, key: str, value: Any) -> None: ...

    def get(self, keys: list[str]) -> list[Any]:
        """Wait until all of `keys` have been put."""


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
    """A library as `arb run` uses it. Once joined, it holds a transport and the library's calls.

    A subclass with a `name`, in a file of its own in this folder, is a choice for `--backend`.
    That file must import its library only on use.
    """

    name: ClassVar[str]
    transport_type: ClassVar[type[Transport]]  # what moves the messages of our schedules
    calls_type: ClassVar[type[VendorCalls]]  # the library's own collectives
    preference: ClassVar[int] = 0  # of the backends that fit a run, the highest is the default
    spins: ClassVar[bool] = False  # its waits poll: they keep a core busy, and an abort ends them
    notices: ClassVar[bool] = False  # a send waits until the receiver has said that it is ready
    graphs: ClassVar[bool] = False  # its calls can replay from a CUDA graph
    mpi_job: ClassVar[bool] = False  # mpiexec starts its processes
    variables: ClassVar[str] = "$^"  # a pattern for the names of those that tune it
    bookkeeping: ClassVar[str] = "$^"  # and for those among them that tune nothing

    def __init__(self, transport: Transport) -> None:
        """All members must construct theirs together."""
        self.transport = transport
        self.calls = self.calls_type(transport)

    @property
    def members(self) -> Members:
        return self.transport.members

    # Before the ranks start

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
    def traits(cls) -> Traits:
        """Return what the planner needs to know. The coordinator asks, which may be no rank."""
        return cls.transport_type.traits()

    @classmethod
    def fabric_obstacle(cls) -> str:
        """Why the emulated fabric cannot carry it; empty if it can."""
        return ""

    @classmethod  # noqa: B027
    def preload(cls) -> None:
        """Import what workers will need, before they are forked."""

    # On each rank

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

    def duplicate(self) -> "Backend":
        """The same members on connections of their own, so that a stall in one spares the other."""
        library = self.transport.library
        raise Unsupported(f"{library} cannot run copies side by side; use another backend")

    def split(self, groups: Sequence[Sequence[int]]) -> "Backend":
        """For the library's own calls in this node's group. Every node must call this."""
        raise Unsupported(f"{self.transport.library} cannot form groups; use another backend")

    def abort(self) -> None:
        """Make calls in progress raise, the library's own too. Any thread may call this."""
        self.transport.abort()
        self.calls.abort()

    def play_dead(self) -> None:
        """Look to the other nodes as a process does that has died."""
        self.abort()
