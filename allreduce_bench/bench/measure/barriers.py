"""Validation of a barrier: one rank enters late, and no other rank may leave before that.

A barrier has no result to compare, and the clocks of different hosts cannot be compared. So each
rank measures only a duration, on its own clock:

1. Every rank starts its clock, and then all ranks meet at the coordinator.
2. The late rank sleeps, and then enters the barrier. The others enter at once.
3. Every rank stops its clock when it leaves the barrier.

The late rank began to sleep after every clock had started. So a rank whose clock shows less than
the sleep has left too early. A busy machine only lengthens the durations: it may hide a wrong
barrier, but it never makes a right one look wrong.
"""

from collections.abc import Mapping, Sequence

from allreduce_bench.bench.measure.commands import EnterLate
from allreduce_bench.bench.measure.coordinator import Coordinator
from allreduce_bench.bench.measure.validation import Verdict

_MOST_TURNS = 8  # how many ranks of a group take a turn at being late
_LEAST_SLEEP = 0.02  # seconds
_SLEEP_IN_CALLS = 4  # the sleep lasts at least as long as this many calls
_CLOCK_RATES = 0.99  # allows for clocks that run at slightly different speeds


def check_barrier(
    coordinator: Coordinator, number: int, slot: int, groups: Sequence[Sequence[int]], call: float
) -> Verdict:
    """Check that no rank leaves a barrier before a late rank has entered it.

    The barrier is the workers' prepared call `number`, in the workspace `slot`. It runs several
    times, each time with another late rank. `groups` holds the live ranks of each group. `call` is
    how many seconds one call takes.
    """
    sleep = max(_LEAST_SLEEP, _SLEEP_IN_CALLS * call)
    deadline = coordinator.setting.timeout + sleep + 3 * call
    groups = [group for group in groups if len(group) > 1]
    turns = min(_MOST_TURNS, max(map(len, groups), default=0))
    for turn in range(turns):
        # The late ranks are spread evenly from the first rank of a group to the last.
        late = [group[turn * (len(group) - 1) // (turns - 1)] for group in groups]
        command = EnterLate(number, slot, tuple(late), sleep)
        seconds = coordinator.ask(command, coordinator.callers(number), deadline)
        for group, rank in zip(groups, late):
            if problem := _left_early({each: seconds[each] for each in group}, rank, sleep):
                return Verdict(0.0, problem)
    return Verdict(0.0)


def _left_early(seconds: Mapping[int, float], late: int, sleep: float) -> str:
    """Describe the ranks that left before the rank `late` had entered, or return ""."""
    early = [rank for rank, own in seconds.items() if own < _CLOCK_RATES * sleep]
    if not early:
        return ""
    return (
        f"rank {early[0]} left the barrier before rank {late} had entered it "
        f"({len(early)} of {len(seconds)} ranks left early)"
    )
