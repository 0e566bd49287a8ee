"""A plan is an algorithm's answer for one size and topology: its schedules, and facts on them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from allreduce_bench.collectives import ALLREDUCE, Kind
from allreduce_bench.schedule.steps import Ints, Schedule
from allreduce_bench.specs import Spec

# A citation is a function that says where in a user's file a transfer comes from, as in "at rank 2,
# thread block 0, step 5". Its arguments are three indices: of the step, of the move within that
# step, and of the transfer within that move.
Citation = Callable[[int, int, int], str]


@dataclass(frozen=True, eq=False)
class Layout:
    """A layout maps a schedule's element numbers to offsets in the caller's vector.

    The schedule's elements [edges[i], edges[i + 1]) lie in the vector from offset at[i] on. Each
    such range lies within one block. A schedule without a layout has the vector's own order.
    """

    edges: Ints
    at: Ints

    @staticmethod
    def in_order(count: int, blocks: int) -> "Layout":
        """Return the layout that cuts `count` elements into `blocks` equal blocks, in order."""
        edges = np.unique(np.arange(blocks + 1) * (count // blocks))
        return Layout(edges, edges[:-1])


@dataclass(frozen=True)
class Plan:
    """A plan holds one schedule, or several redundant copies that share no link.

    A schedule may be a generator that can be read only once, so the plan holds functions that
    return a fresh schedule. `name` gives the algorithm and its parameters, and becomes the `plan`
    column of the results. `remarked` may later append remarks to `name`, so `choices` keeps the
    original name.
    """

    name: str
    schedules: tuple[Callable[[], Schedule], ...]
    plugin: str = ""  # the hash of the user's file that defines the algorithm, if any
    chosen: Spec | None = None  # the algorithm that `auto` chose, if it made this plan
    sparse: bool = False  # the vector is so short that some shards are empty
    collective: Kind = ALLREDUCE
    layouts: tuple[Layout, ...] = ()  # one for each schedule, or none
    same_bits: bool = True  # all ranks add in one order, so their floats are equal
    widens: bool = False  # a transfer that is marked PARTIAL takes twice the bytes
    helpers: tuple[int, ...] = ()  # the topology's helper nodes, whether they take part or not
    # Result rows store this, and are merged only if it is equal. So its spelling must not change.
    choices: str = ""
    cite: Citation | None = None  # locates a wrong transfer, if the moves name their buffers
    defect: str = ""  # if a user's file is wrong and gave no schedule, the error message
    caution: str = ""  # a warning that `arb check` shows about a user's file that is correct

    def __post_init__(self) -> None:
        if not self.choices:
            object.__setattr__(self, "choices", self.name)

    def remarked(self, *remarks: str) -> "Plan":
        """Return this plan with each remark after its name, in parentheses. Skip empty remarks."""
        return replace(self, name=self.name + "".join(f" ({text})" for text in remarks if text))

    def layout(self, alternative: int) -> Layout | None:
        """Return the layout of the schedule with this index, or None if it has none."""
        return self.layouts[alternative] if self.layouts else None
