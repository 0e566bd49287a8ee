"""The coordinator and its workers exchange these messages. measure/commands.py has the commands."""

from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from allreduce_bench.bench.cluster.gpus import Gpu
from allreduce_bench.bench.cluster.interfaces import Interface
from allreduce_bench.runtime.hosts import View

R = TypeVar("R")
_REPRIEVE = 2.0  # seconds
Address = tuple[str, int]


class Command(Generic[R]):
    """A command is something for a worker to do. Its result has the type R."""

    urgent: ClassVar[bool] = False  # done at once, even while another command is stuck

    def apply(self, worker: Any) -> R:
        raise NotImplementedError


@dataclass(frozen=True)
class Pulse(Command[None]):
    """This command does nothing. Its reply shows that the worker is still responsive."""

    urgent = True

    def apply(self, worker: Any) -> None:
        pass


@dataclass(frozen=True)
class Launched:
    """These are the facts that a worker reports if an outside launcher started it."""

    local_rank: int
    group: str  # its host, as the launcher counts hosts
    gpus: tuple[Gpu, ...]
    job: tuple[tuple[str, str], ...]  # what all must agree on, by flag; empty if it takes rank 0's
    refusal: str = ""  # what is wrong with its own flags


@dataclass(frozen=True)
class Endpoint:
    """This is an interface and a port where a node listens for beacons."""

    interface: Interface
    port: int


@dataclass(frozen=True)
class Hello:
    """This is a worker's first message, in which it introduces itself."""

    rank: int
    pid: int
    address: str  # its own: on the fabric, or else the one by which it reached the coordinator
    beacons: tuple[Endpoint, ...]
    view: View
    launched: Launched | None = None


@dataclass(frozen=True)
class Closed:
    """The worker plays dead, and its connection counts as closed."""


@dataclass(frozen=True)
class Beat:
    """This heartbeat says that the coordinator is alive. After one beat, a worker expects more."""

    host: str
    patience: float  # seconds without a beat, after which the worker ends
    stall: float  # seconds for which a healthy worker may not run
    speaks: bool  # whether this worker reports a lost coordinator on behalf of its host

    @property
    def frozen(self) -> float:
        """Return for how many seconds a worker may be frozen before its watchdog kills it.

        A frozen rank 0 must live longer than the other workers' `patience`. Its death wakes a
        frozen coordinator with SIGHUP, which would end the job before the other workers have
        reported the lost host.
        """
        return max(self.patience, self.stall) + _REPRIEVE


@dataclass(frozen=True)
class Leave:
    """This tells a worker to exit with `code`."""

    code: int
    within: float  # seconds that libraries get to shut down


@dataclass(frozen=True)
class Numbered:
    """This message belongs to the command with the number `serial`."""

    serial: int


@dataclass(frozen=True)
class Do(Numbered):
    command: Command[Any]


@dataclass(frozen=True)
class Done(Numbered):
    value: Any


@dataclass(frozen=True)
class Failed(Numbered):
    reason: str


@dataclass(frozen=True)
class Put(Numbered):
    key: str
    value: Any


@dataclass(frozen=True)
class Get(Numbered):
    keys: tuple[str, ...]


@dataclass(frozen=True)
class Meet(Numbered):
    """The coordinator answers this once `count` workers have sent it, which makes a barrier."""

    count: int


@dataclass(frozen=True)
class Strike(Numbered):
    """The coordinator answers this once it has injected the faults that are due."""


@dataclass(frozen=True)
class Answer(Numbered):
    value: Any = None


Message = Hello | Closed | Beat | Leave | Numbered
