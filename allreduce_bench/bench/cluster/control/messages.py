"""What the coordinator and a worker say to each other. measure/commands.py has the commands."""

from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from allreduce_bench.bench.cluster.gpus import Gpu
from allreduce_bench.bench.cluster.interfaces import Interface
from allreduce_bench.runtime.hosts import View

R = TypeVar("R")
_REPRIEVE = 2.0  # seconds
Address = tuple[str, int]


class Command(Generic[R]):
    """Something for a worker to do, whose outcome is an R."""

    urgent: ClassVar[bool] = False  # done at once, even while another command is stuck

    def apply(self, worker: Any) -> R:
        raise NotImplementedError


@dataclass(frozen=True)
class Pulse(Command[None]):
    urgent = True

    def apply(self, worker: Any) -> None:
        pass


@dataclass(frozen=True)
class Launched:
    """What a process knows that an outside launcher started."""

    local_rank: int
    group: str  # its host, as the launcher counts hosts
    gpus: tuple[Gpu, ...]
    job: tuple[tuple[str, str], ...]  # what all must agree on, by flag; empty if it takes rank 0's
    refusal: str = ""  # what is wrong with its own flags


@dataclass(frozen=True)
class Endpoint:
    """Where a node listens for beacons."""

    interface: Interface
    port: int


@dataclass(frozen=True)
class Hello:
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
    """The coordinator lives. A worker that has had one beat expects more."""

    host: str
    patience: float  # seconds without one, after which the worker ends
    stall: float  # seconds for which a healthy worker may not run
    speaks: bool  # for its host, to say that the coordinator is lost

    @property
    def frozen(self) -> float:
        """Seconds without running, after which the worker is killed.

        A frozen rank 0 must outlast the others' patience. Its death wakes a frozen coordinator with
        SIGHUP, and that would end the job before they have named the host.
        """
        return max(self.patience, self.stall) + _REPRIEVE


@dataclass(frozen=True)
class Leave:
    code: int
    within: float  # seconds that libraries get to shut down


@dataclass(frozen=True)
class Numbered:
    """A message in the course of one command."""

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
    """Answered once `count` workers have asked: a barrier off the measured network."""

    count: int


@dataclass(frozen=True)
class Strike(Numbered):
    """Answered once the faults that are due have struck."""


@dataclass(frozen=True)
class Answer(Numbered):
    value: Any = None


Message = Hello | Closed | Beat | Leave | Numbered
