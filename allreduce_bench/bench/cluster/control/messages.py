"""This module defines the messages between the coordinator and its workers.

Except for `Pulse`, the commands that a `Do` message carries are in bench/measure/commands.py.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from allreduce_bench.bench.cluster.gpus import Gpu
from allreduce_bench.bench.cluster.interfaces import Interface
from allreduce_bench.runtime.hosts import HostView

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
    """A worker adds these facts to its `Hello` if torchrun, mpirun or srun started it."""

    local_rank: int
    group: str  # its host, as the launcher counts hosts
    gpus: tuple[Gpu, ...]
    job: tuple[tuple[str, str], ...]  # flags that all ranks must share; empty to use rank 0's
    refusal: str = ""  # what is wrong with its own flags


@dataclass(frozen=True)
class Endpoint:
    """This is an interface and a port where a node listens for beacons.

    Beacons are small UDP packets that show whether one node can still reach another.
    """

    interface: Interface
    port: int


@dataclass(frozen=True)
class Hello:
    """This is a worker's first message, in which it introduces itself."""

    rank: int
    pid: int
    address: str  # its own: on the fabric, or else the one by which it reached the coordinator
    beacons: tuple[Endpoint, ...]
    view: HostView
    launched: Launched | None = None


@dataclass(frozen=True)
class Closed:
    """A worker sends this to imitate a crash. The coordinator treats its connection as closed."""


@dataclass(frozen=True)
class Beat:
    """The coordinator sends this heartbeat to show a worker that it is still alive.

    A worker that has received a heartbeat exits if it then hears nothing for `patience` seconds.
    """

    host: str
    patience: float  # seconds without a beat, after which the worker ends
    stall: float  # seconds for which a healthy worker may not run
    speaks: bool  # whether this worker reports a lost coordinator on behalf of its host

    @property
    def frozen(self) -> float:
        """Return for how many seconds a worker may be frozen before its watchdog timer kills it.

        This is longer than `patience`, for the case that rank 0's whole host freezes. When rank 0
        is killed, the frozen coordinator gets SIGHUP, wakes up and ends the job. The other workers
        need time to report the lost host before that happens.
        """
        return max(self.patience, self.stall) + _REPRIEVE


@dataclass(frozen=True)
class Leave:
    """This tells a worker to exit with `code`."""

    code: int
    within: float  # seconds that libraries get to shut down


@dataclass(frozen=True)
class Numbered:
    """This is the base class of the messages that belong to one command.

    `serial` is the command's number, which matches replies and requests to that command.
    """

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
    """A worker sends this to enter a barrier, which ends once `count` workers have sent it."""

    count: int


@dataclass(frozen=True)
class Strike(Numbered):
    """A worker sends this to ask the coordinator to inject the faults that are due.

    The coordinator answers once it has injected them.
    """


@dataclass(frozen=True)
class Answer(Numbered):
    value: Any = None


Message = Hello | Closed | Beat | Leave | Numbered
