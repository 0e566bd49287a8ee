"""What an algorithm decides for one case."""

from collections.abc import Callable
from dataclasses import dataclass

from allreduce_bench.schedule.steps import Schedule
from allreduce_bench.specs import Spec


@dataclass(frozen=True)
class Plan:
    """One schedule, or several alternatives that share no link.

    Schedules are lazy, so each is held as a function that starts it afresh. `name` says what
    really runs, with every choice that the planner made. It is the `plan` column, and is never
    read: the other fields are the facts.
    """

    name: str
    schedules: tuple[Callable[[], Schedule], ...]
    plugin: str = ""  # the hash of the user's file that it came from
    chosen: Spec | None = None  # the algorithm that it stands for, where another one chose that
    sparse: bool = False  # some shards are empty
