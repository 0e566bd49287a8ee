"""What the coordinator and a worker say to each other. measure/commands.py has the commands."""

from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from allreduce_bench.system.hosts import View
from allreduce_bench.system.machine import Gpu

R = TypeVar("R")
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
    job: tuple[tuple[str, str], ...]  # what all ranks must agree on, by flag
    refusal: str = ""  # what is wrong with its own flags


@dataclass(frozen=True)
class Hello:
    token: str
    rank: int
    pid: int
    beacon: Address
    view: View
    launched: Launched | None = None


@dataclass(frozen=True)
class Closed:
    """The worker plays dead, and its connection counts as closed."""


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


Message = Hello | Closed | Leave | Numbered
