"""How the hosts' clocks stand to the coordinator's, from round trips on the control channel."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

_TRIPS = 8


class Offset(NamedTuple):
    """A host's clock is ahead by at least `low` and at most `high` seconds."""

    low: float
    high: float

    @property
    def middle(self) -> float:
        return (self.low + self.high) / 2

    def spanning(self, later: "Offset") -> "Offset":
        """What holds between two readings of a clock that drifts."""
        return Offset(min(*self, *later), max(*self, *later))


def offset(read: Callable[[], float]) -> Offset:
    """The other clock is `read` after the question has left, and before the answer is here."""
    trips = [(time.monotonic(), read(), time.monotonic()) for _ in range(_TRIPS)]
    return Offset(
        max(theirs - answered for _, theirs, answered in trips),
        min(theirs - asked for asked, theirs, _ in trips),
    )


def error(offsets: Iterable[Offset]) -> float:
    """By how much two hosts may still differ, once each is set back by its middle."""
    return sum(sorted((each.high - each.low) / 2 for each in offsets)[-2:])


def one_on_each(hosts: Mapping[int, int]) -> dict[int, int]:
    """A node for each host, given each node's host; none if all share one clock."""
    readers = {host: node for node, host in hosts.items()}
    return readers if len(readers) > 1 else {}
