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
    """A backend is a communication library as `arb run` uses it: Gloo, MPI or NCCL.

    An instance stands for one connected group of nodes. Its `transport` carries the messages of
    arb's own algorithms, and its `calls` run the library's built-in collectives.

    To add a choice for `--backend`, put a subclass with a `name` in a new file in this folder. That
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
        """Wrap a connected transport. All nodes of the group must do this at the same time."""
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
        """Return the `Library` object that lists, forces and tunes the built-in algorithms.

        `environment` holds the ranks' environment variables, which can change what the library
        offers.
        """
        return Library(cls.name, environment, "it has one for each collective")

    @classmethod
    def traits(cls) -> Traits:
        """Return the properties of this backend's transport that the planning of schedules needs.

        The coordinator process calls this method. The ranks do not.
        """
        return cls.transport_type.traits()

    @classmethod
    def fabric_obstacle(cls) -> str:
        """Return why this backend cannot run on the emulated fabric, or "" if it can."""
        return ""

    @classmethod  # noqa: B027
    def preload(cls) -> None:
        """Import the library in the parent process, so that forked workers need not import it."""

    # On each rank

    @classmethod  # noqa: B027
    def prefer(cls, usual: list[Interface]) -> None:
        """Tell the library which network interfaces to use. This is called before `join`.

        `usual` lists the interfaces that are known to reach the other hosts.
        """

    @classmethod
    def carriers(cls, interfaces: list[Interface], address: str) -> list[Interface]:
        """Return those of this host's `interfaces` on which the library may send data.

        `address` is the address at which the other nodes reach this node.
        """
        return interfaces

    @classmethod
    @abstractmethod
    def join(cls, members: Members, needs: Needs, store: Store, address: str) -> "Backend":
        """Form a new group. `address` is the address at which the other nodes reach this node."""

    @classmethod  # noqa: B027
    def finish(cls) -> None:
        """Shut the library down, if this process has started it."""

    def duplicate(self) -> "Backend":
        """Return a second backend for the same nodes, with its own connections.

        Redundant copies of a collective each run on their own backend, so that a stall in one copy
        does not block the others.
        """
        library = self.transport.library
        raise Unsupported(f"{library} cannot run copies side by side; use another backend")

    def split(self, groups: Sequence[Sequence[int]]) -> "Backend":
        """Split the nodes into `groups`, and return a backend for the group that has this node.

        The new backend is used for the library's built-in collectives. All nodes must call this
        method together.
        """
        raise Unsupported(f"{self.transport.library} cannot form groups; use another backend")

    def abort(self) -> None:
        """Make the calls in progress raise an error, including the library's built-in calls.

        Any thread may call this method.
        """
        self.transport.abort()
        self.calls.abort()

    def play_dead(self) -> None:
        """Make this node look dead to the other nodes, to imitate a crash without exiting."""
        self.abort()
