"""Estimate how far each host's clock is from the coordinator's, using round trips."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

_TRIPS = 8


class Offset(NamedTuple):
    """A host's clock is between `low` and `high` seconds ahead of the coordinator's clock."""

    low: float
    high: float

    @property
    def middle(self) -> float:
        return (self.low + self.high) / 2

    def spanning(self, later: "Offset") -> "Offset":
        """Return bounds that cover both this estimate and a `later` one, as a clock may drift."""
        return Offset(min(*self, *later), max(*self, *later))


def offset(read: Callable[[], float]) -> Offset:
    """Return bounds on the offset of the remote clock that `read` reads.

    The remote clock is read after the request has left, and before the reply has arrived.
    """
    trips = [(time.monotonic(), read(), time.monotonic()) for _ in range(_TRIPS)]
    return Offset(
        max(theirs - answered for _, theirs, answered in trips),
        min(theirs - asked for asked, theirs, _ in trips),
    )


def error(offsets: Iterable[Offset]) -> float:
    """Return by how many seconds two hosts' clocks may still differ after correction.

    Each clock is corrected by the middle of its offset's bounds.
    """
    return sum(sorted((each.high - each.low) / 2 for each in offsets)[-2:])


def one_on_each(hosts: Mapping[int, int]) -> dict[int, int]:
    """Return a map from each host to one of its nodes, whose clock will be read.

    `hosts` maps each node to its host. With only one host there is no offset to measure, so the
    result is empty.
    """
    readers = {host: node for node, host in hosts.items()}
    return readers if len(readers) > 1 else {}
