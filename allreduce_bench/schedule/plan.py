"""A plan is what an algorithm decides for one case."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from allreduce_bench.collectives import ALLREDUCE, Kind
from allreduce_bench.schedule.steps import Ints, Schedule
from allreduce_bench.specs import Spec


@dataclass(frozen=True, eq=False)
class Layout:
    """A layout maps a schedule's element numbers to places in the caller's vector.

    The schedule's elements [edges[i], edges[i + 1]) lie in the vector from at[i] on. Each such
    piece lies within one block.
    """

    edges: Ints
    at: Ints


@dataclass(frozen=True)
class Plan:
    """A plan holds one schedule, or several redundant copies that share no link.

    Schedules are lazy, so each is held as a function that starts it afresh. A plan is made
    with a `name` that gives the algorithm and its choices, and `choices` keeps that name. Remarks
    for people are then added to `name` alone, which becomes the `plan` column.
    """

    name: str
    schedules: tuple[Callable[[], Schedule], ...]
    plugin: str = ""  # the hash of the user's file that it came from
    chosen: Spec | None = None  # the algorithm that `auto` chose, if it made this plan
    sparse: bool = False  # some shards are empty
    collective: Kind = ALLREDUCE
    layouts: tuple[Layout, ...] = ()  # of each schedule, where the collective has blocks
    same_bits: bool = True  # all ranks add in one order, so their floats are equal
    widens: bool = False  # a transfer that is marked PARTIAL takes twice the bytes
    helpers: tuple[int, ...] = ()  # the topology's, whether they take part or not
    choices: str = ""  # result rows store this and pool on it, so its spelling must not change

    def __post_init__(self) -> None:
        if not self.choices:
            object.__setattr__(self, "choices", self.name)

    def remarked(self, *remarks: str) -> "Plan":
        """Return this plan with each remark after its name, in parentheses. Skip empty remarks."""
        return replace(self, name=self.name + "".join(f" ({text})" for text in remarks if text))

    def layout(self, alternative: int) -> Layout | None:
        """Return the layout of the schedule with this index, or None for an allreduce."""
        return self.layouts[alternative] if self.layouts else None
