"""What an algorithm decides for one case."""

from collections.abc import Callable
from dataclasses import dataclass

from allreduce_bench.collectives import ALLREDUCE, Kind
from allreduce_bench.schedule.steps import Ints, Schedule
from allreduce_bench.specs import Spec


@dataclass(frozen=True, eq=False)
class Layout:
    """A schedule's elements from edges[i] to edges[i + 1] are the vector's from at[i] on.

    No such piece reaches into a second block.
    """

    edges: Ints
    at: Ints


@dataclass(frozen=True)
class Plan:
    """One schedule, or several alternatives that share no link.

    Schedules are lazy, so each is held as a function that starts it afresh. `name` says what
    really runs: the algorithm with its choices, and then any remarks in parentheses. It is the
    `plan` column, which is for people. The other fields are the facts.
    """

    name: str
    schedules: tuple[Callable[[], Schedule], ...]
    plugin: str = ""  # the hash of the user's file that it came from
    chosen: Spec | None = None  # the algorithm that it stands for, where another one chose that
    sparse: bool = False  # some shards are empty
    collective: Kind = ALLREDUCE
    layouts: tuple[Layout, ...] = ()  # of each schedule, where the collective has blocks
    same_bits: bool = True  # all ranks add in one order, so their floats are equal
    widens: bool = False  # a transfer that is marked PARTIAL takes twice the bytes
    helpers: tuple[int, ...] = ()  # the topology's, whether they take part or not
    choices: str = ""  # the name that the algorithm gave it, less remarks; rows pool on this

    def __post_init__(self) -> None:
        if not self.choices:
            object.__setattr__(self, "choices", self.name.partition(" (")[0])

    def layout(self, alternative: int) -> Layout | None:
        return self.layouts[alternative] if self.layouts else None
