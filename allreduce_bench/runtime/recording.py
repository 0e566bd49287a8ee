"""What an executor notes of a traced call."""

from dataclasses import dataclass, field

from allreduce_bench.model.timeline import COPY, FAULT, POST, REDUCE, SEND, WAIT, WAIT_SENT, Span
from allreduce_bench.schedule.tape import Combine, Instruction, Start, Tape, Wait


@dataclass
class Recording:
    """Times are those of `time.monotonic`, which is also the C core's clock."""

    room: int  # for spans; below 0 once they have not fitted
    spans: list[Span] = field(default_factory=list)
    queued: bool = False  # the spans show when a GPU was given the work, not when it did it

    def reserve(self, spans: int) -> bool:
        self.room -= spans
        return self.room >= 0


def span_of(instruction: Instruction, tape: Tape, itemsize: int) -> Span:
    """Still without its times."""
    if isinstance(instruction, Start | Wait):
        envelope = tape.envelopes[instruction.envelope]
        kinds = (POST, SEND) if isinstance(instruction, Start) else (WAIT, WAIT_SENT)
        span = Span(kinds[envelope.outgoing], bytes=envelope.room * itemsize)
    elif isinstance(instruction, Combine):
        count = len(instruction.sources)
        kind, sources = REDUCE if count > 1 else COPY, count if count > 2 else None
        span = Span(kind, bytes=instruction.length * itemsize, sources=sources)
        if instruction.envelope < 0:
            return span
        envelope = tape.envelopes[instruction.envelope]
    else:
        return Span(FAULT)
    return span._replace(step=envelope.step, lane=envelope.lane, peer=envelope.peer)
