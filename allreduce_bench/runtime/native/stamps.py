"""Tracing in the C core: for a while, a tape has a reading of the clock around each instruction.

So a call that is not traced pays nothing, not even a test.
"""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from allreduce_bench.model.timeline import REDUCE, SEND, WAIT, Span
from allreduce_bench.runtime.native import binding
from allreduce_bench.runtime.native.instructions import Instruction, Kind
from allreduce_bench.runtime.native.instructions import Tape as CoreTape
from allreduce_bench.runtime.recording import span_of
from allreduce_bench.schedule.tape import Tape


class Origin(NamedTuple):
    """What one of the core's tapes was made from."""

    tape: Tape
    made: bytearray  # for each of its instructions, whether that became one of the core's


@contextmanager
def stamped(job: binding.Job, tapes: Sequence[CoreTape]) -> Iterator[Sequence[float]]:
    """Gives the readings of the latest call: in each pass, one more than it has instructions."""
    count = sum((tape.length + 1) * tape.passes for tape in tapes)
    readings, taken = (ctypes.c_double * count)(), ctypes.c_size_t()
    cells = ctypes.addressof(readings), ctypes.addressof(taken)
    stamp, arrays = Instruction(Kind.STAMP, bytes=count, cell=cells), []
    for number, tape in enumerate(tapes):
        between = (each for n in range(tape.length) for each in (tape.instructions[n], stamp))
        arrays.append(array := (Instruction * (2 * tape.length + 1))(stamp, *between))
        job.tapes[number].instructions, job.tapes[number].length = array, len(array)
    try:
        yield readings  # type: ignore[misc]
    finally:
        for number, tape in enumerate(tapes):
            job.tapes[number].instructions, job.tapes[number].length = (
                tape.instructions,
                tape.length,
            )


def outline(
    tape: CoreTape, origin: Origin | None, itemsize: int, nodes: Sequence[int]
) -> Iterator[tuple[Span, int, int]]:
    """The spans of one pass, each with the readings at which it starts and ends."""
    at = 0
    for each, made in zip(origin.tape.instructions, origin.made) if origin else ():
        span = span_of(each, origin.tape, itemsize)  # type: ignore[union-attr]
        if made or span.kind == SEND:  # one shared slot serves all who get a span
            yield span, at, at + made
        at += made
    for n in range(at, tape.length):
        if (extra := tape.instructions[n]).kind == Kind.FOLD:  # an average's division
            yield Span(REDUCE, bytes=extra.bytes), n, n + 1
        elif extra.kind == Kind.AWAIT:  # for those who read lent memory
            yield Span(WAIT, peer=nodes[extra.peer]), n, n + 1


def timed(
    tapes: Sequence[CoreTape],
    outlines: Sequence[Sequence[tuple[Span, int, int]]],
    readings: Sequence[float],
) -> Iterator[Span]:
    passes = [(tape, own) for tape, own in zip(tapes, outlines) for _ in range(tape.passes)]
    first = 0
    for number, (tape, own) in enumerate(passes):
        tile = number if len(passes) > 1 and tape.stride else None
        for span, start, end in own:
            yield span._replace(start=readings[first + start], end=readings[first + end], tile=tile)
        first += tape.length + 1
