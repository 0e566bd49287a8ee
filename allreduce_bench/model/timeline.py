"""One call as it went on every node, real or simulated, and what its critical path was spent on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

CALL, SEND, POST, WAIT, WAIT_SENT = "call", "send", "post receive", "wait", "wait for send"
REDUCE, COPY, FAULT = "reduce", "copy", "fault"

LATENCY, QUEUEING, TRANSFER, REDUCTION = "latency", "queueing", "transfer", "reduction"
MESSAGES = "messages"  # the first three together, which a real call does not tell apart
COPYING, LATE, OTHER = "copying", "late start", "other"
CAUSES = (LATENCY, QUEUEING, TRANSFER, MESSAGES, REDUCTION, COPYING, LATE, OTHER)


class Span(NamedTuple):
    """What a node did from `start` to `end`, in seconds. What does not apply is None."""

    kind: str
    start: float = 0.0
    end: float = 0.0
    step: int | None = None
    lane: int | None = None
    peer: int | None = None
    bytes: int | None = None
    sources: int | None = None  # of a reduction of several messages; `peer` sent the last
    tile: int | None = None
    copy: int | None = None


@dataclass(frozen=True)
class CriticalPath:
    """The chain of events that ends with the last rank's result."""

    causes: Mapping[str, float]  # seconds, which add up to the call's time
    places: Mapping[str, float]  # where it queued, or in a real call which messages it waited for

    @property
    def seconds(self) -> float:
        return sum(self.causes.values())


@dataclass(frozen=True)
class Timeline:
    spans: Mapping[int, Sequence[Span]] = field(default_factory=dict)  # by node; its call first
    names: Mapping[int, str] = field(default_factory=dict)  # of those nodes
    path: CriticalPath | None = None
    clock_error: float | None = None  # seconds between any two nodes, at most, if it was real
    whole: bool = True  # or else there was no room for what happened within the calls
    note: str = ""

    @property
    def size(self) -> int:
        return sum(map(len, self.spans.values()))
