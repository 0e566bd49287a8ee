"""The record of one call, real or simulated: what each node did, and the critical path."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

# These are the kinds of span.
CALL, SEND, POST, WAIT, WAIT_SENT = "call", "send", "post receive", "wait", "wait for send"
REDUCE, COPY, FAULT = "reduce", "copy", "fault"

# These are the causes among which a critical path's time is divided.
LATENCY, QUEUEING, TRANSFER, REDUCTION = "latency", "queueing", "transfer", "reduction"
MESSAGES = "messages"  # latency, queueing and transfer together; a real call cannot separate them
COPYING, LATE, OTHER = "copying", "late start", "other"
CAUSES = (LATENCY, QUEUEING, TRANSFER, MESSAGES, REDUCTION, COPYING, LATE, OTHER)


class Span(NamedTuple):
    """A span is one thing that a node did from `start` to `end`, in seconds.

    A field that does not apply to the span's kind is None.
    """

    kind: str
    start: float = 0.0
    end: float = 0.0
    step: int | None = None
    lane: int | None = None
    peer: int | None = None
    bytes: int | None = None
    sources: int | None = None  # how many messages a reduction combined; `peer` sent the last
    tile: int | None = None
    copy: int | None = None  # which of a redundant plan's schedules the span belongs to


@dataclass(frozen=True)
class CriticalPath:
    """The critical path is the chain of events that ends with the last rank's result."""

    causes: Mapping[str, float]  # the seconds for each cause, which add up to the call's time
    # For a simulated call, these are the seconds by the place where the path queued. For a real
    # call, they are the seconds by the messages that it waited for.
    places: Mapping[str, float]

    @property
    def seconds(self) -> float:
        return sum(self.causes.values())


@dataclass(frozen=True)
class Timeline:
    """A timeline holds the spans of every node during one call."""

    # The key is the node. A node's first span is the whole call.
    spans: Mapping[int, Sequence[Span]] = field(default_factory=dict)
    names: Mapping[int, str] = field(default_factory=dict)  # the name of each node in `spans`
    path: CriticalPath | None = None
    # For a real call, the clocks of any two nodes differ by at most this many seconds.
    clock_error: float | None = None
    whole: bool = True  # false if there was no room to record what happened within the calls
    note: str = ""

    @property
    def size(self) -> int:
        """Return the number of spans on all nodes."""
        return sum(map(len, self.spans.values()))
