"""A backend says how a library's ranks are started, form a group, and regroup after a fault."""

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
    """A store passes small values between nodes, without using the network that is measured."""

    def put(self, key: str, value: Any) -> None: ...

    def get(self, keys: list[str]) -> list[Any]:
        """Wait until all of `keys` have been put, and return their values."""


@dataclass(frozen=True)
class Needs:
    """These are the things that a run requires of a backend."""

    device: str = "cpu"
    processes: int = 1  # how many processes were started
    gpus: int = 0  # how many GPUs those processes have in total
    launcher: Launcher | None = None
    recover: bool = False
    threads: bool = False  # several threads will call the library at once
    ended: bool = False  # some of the processes have ended, or are lost for good


class Backend(ABC):
    """This is a library as `arb run` uses it. An instance holds a transport and the vendor calls.

    A subclass with a `name`, in a file of its own in this folder, is a choice for `--backend`. That
    file must not import its library until the library is used.
    """

    name: ClassVar[str]
    transport_type: ClassVar[type[Transport]]  # what moves the messages of our schedules
    calls_type: ClassVar[type[VendorCalls]]  # the library's own collectives
    preference: ClassVar[int] = 0  # of the backends that fit a run, the highest is the default
    spins: ClassVar[bool] = False  # its waits poll: they keep a core busy, and an abort ends them
    notices: ClassVar[bool] = False  # a send waits until the receiver has said that it is ready
    graphs: ClassVar[bool] = False  # its calls can replay from a CUDA graph
    mpi_job: ClassVar[bool] = False  # mpiexec starts its processes
    variables: ClassVar[str] = "$^"  # a pattern for the library's environment variables
    bookkeeping: ClassVar[str] = "$^"  # a pattern for those variables that do not affect speed

    def __init__(self, transport: Transport) -> None:
        """All members of the group must construct their backends at the same time."""
        self.transport = transport
        self.calls = self.calls_type(transport)

    @property
    def members(self) -> Members:
        return self.transport.members

    # Before the ranks start

    @classmethod
    def is_default(cls, launcher: Launcher | None, gpu_each: bool) -> bool:
        """Return whether this backend may be the default. `gpu_each` says each rank has a GPU."""
        return False

    @classmethod  # noqa: B027
    def require(cls, needs: Needs) -> None:
        """Raise an InputError, before any rank starts, if `needs` cannot be met here."""

    @classmethod
    def own(cls, environment: Mapping[str, str]) -> Library:
        """Return the library's built-in algorithms, as ranks with this environment see them."""
        return Library(cls.name, environment, "it has one for each collective")

    @classmethod
    def traits(cls) -> Traits:
        """Return what the planner needs to know. The caller is the coordinator, not a rank."""
        return cls.transport_type.traits()

    @classmethod
    def fabric_obstacle(cls) -> str:
        """Return why this backend cannot run on the emulated fabric, or "" if it can."""
        return ""

    @classmethod  # noqa: B027
    def preload(cls) -> None:
        """Import what workers will need, before they are forked."""

    # On each rank

    @classmethod  # noqa: B027
    def prefer(cls, usual: list[Interface]) -> None:
        """Tell the library, before `join`, which interfaces are known to reach the other hosts."""

    @classmethod
    def carriers(cls, interfaces: list[Interface], address: str) -> list[Interface]:
        """Return the `interfaces` that the library may send data on. `address` is the node's."""
        return interfaces

    @classmethod
    @abstractmethod
    def join(cls, members: Members, needs: Needs, store: Store, address: str) -> "Backend":
        """Form a new group. `address` is the address at which the other nodes reach this node."""

    @classmethod  # noqa: B027
    def finish(cls) -> None:
        """Shut the library down, if this process has started it."""

    def duplicate(self) -> "Backend":
        """Return the same group on new connections, so a stall in one copy spares the other."""
        library = self.transport.library
        raise Unsupported(f"{library} cannot run copies side by side; use another backend")

    def split(self, groups: Sequence[Sequence[int]]) -> "Backend":
        """Return a backend for vendor calls within this node's group. All nodes must call this."""
        raise Unsupported(f"{self.transport.library} cannot form groups; use another backend")

    def abort(self) -> None:
        """Make calls in progress raise, the library's own too. Any thread may call this."""
        self.transport.abort()
        self.calls.abort()

    def play_dead(self) -> None:
        """Behave, as the other nodes see it, like a process that has died."""
        self.abort()
