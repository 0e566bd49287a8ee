"""The timed events that an executor records while it traces a call."""

from dataclasses import dataclass, field

from allreduce_bench.model.timeline import COPY, FAULT, POST, REDUCE, SEND, WAIT, WAIT_SENT, Span
from allreduce_bench.schedule.tape import Combine, Instruction, Start, Tape, Wait


@dataclass
class Recording:
    """A recording collects the spans (timed sends, waits and reductions) of one traced call.

    Times come from `time.monotonic`, which is also the C core's clock.
    """

    room: int  # how many more spans fit; negative after an overflow
    spans: list[Span] = field(default_factory=list)
    queued: bool = False  # the spans show when a GPU was given the work, not when it did it

    def reserve(self, spans: int) -> bool:
        """Take room for `spans` more spans, and return whether they fit."""
        self.room -= spans
        return self.room >= 0


def span_of(instruction: Instruction, tape: Tape, itemsize: int) -> Span:
    """Return the span that shows `instruction` in a trace. The caller fills in the times."""
    if isinstance(instruction, Start | Wait):
        envelope = tape.envelopes[instruction.envelope]
        kinds = (POST, SEND) if isinstance(instruction, Start) else (WAIT, WAIT_SENT)
        span = Span(kinds[envelope.outgoing], bytes=envelope.room * itemsize)
    elif isinstance(instruction, Combine):
        count = len(instruction.sources)
        kind = REDUCE if count > 1 else COPY
        sources = count if count > 2 else None
        span = Span(kind, bytes=instruction.length * itemsize, sources=sources)
        if instruction.envelope < 0:
            return span
        envelope = tape.envelopes[instruction.envelope]
    else:
        return Span(FAULT)
    return span._replace(step=envelope.step, lane=envelope.lane, peer=envelope.peer)
