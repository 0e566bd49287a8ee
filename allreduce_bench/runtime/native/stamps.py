"""This module traces the C core, by putting a clock reading around each instruction of a tape.

The instructions that read the clock are removed afterwards, so tracing adds no cost to other calls.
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


class TapeSource(NamedTuple):
    """This records the Python tape from which one of the C core's tapes was translated."""

    tape: Tape
    made: bytearray  # for each instruction of `tape`, whether the C core has one for it


@contextmanager
def stamped(job: binding.Job, tapes: Sequence[CoreTape]) -> Iterator[Sequence[float]]:
    """Make the job read the clock around each of its instructions, within the `with` block.

    Yield the array of readings, which each call overwrites. One pass over a tape of n instructions
    takes n + 1 readings.
    """
    count = sum((tape.length + 1) * tape.passes for tape in tapes)
    readings, taken = (ctypes.c_double * count)(), ctypes.c_size_t()
    cells = ctypes.addressof(readings), ctypes.addressof(taken)
    stamp = Instruction(Kind.STAMP, bytes=count, cell=cells)
    arrays = []  # keeps the new instructions alive while C uses them
    for number, tape in enumerate(tapes):
        versions = []
        for version in range(tape.last_version + 1):
            own = tape.instructions[version * tape.length : (version + 1) * tape.length]
            versions += [stamp, *(each for one in own for each in (one, stamp))]
        arrays.append((Instruction * len(versions))(*versions))
        job.tapes[number].instructions, job.tapes[number].length = arrays[-1], 2 * tape.length + 1
    try:
        yield readings  # type: ignore[misc]
    finally:
        for number, tape in enumerate(tapes):
            job.tapes[number].instructions = tape.instructions
            job.tapes[number].length = tape.length


def outline(
    tape: CoreTape, origin: TapeSource | None, itemsize: int, nodes: Sequence[int]
) -> Iterator[tuple[Span, int, int]]:
    """Yield the timeline's events for one pass over `tape`, still without their times.

    Each event is a Span, such as a send, a wait or a reduction. It comes with the indexes of the
    clock readings at its start and at its end.
    """
    at = 0
    if origin:
        for each, made in zip(origin.tape.instructions, origin.made):
            span = span_of(each, origin.tape, itemsize)
            # Sends of the same data share one slot, so only the first has an instruction in C.
            if made or span.kind == SEND:
                yield span, at, at + made
            at += made
    for n in range(at, tape.length):
        if (extra := tape.instructions[n]).kind == Kind.FOLD:  # an average's division
            yield Span(REDUCE, bytes=extra.bytes), n, n + 1
        elif extra.kind == Kind.AWAIT_READER:  # a wait until a reader has finished with a slot
            yield Span(WAIT, peer=nodes[extra.peer]), n, n + 1


def timed(
    tapes: Sequence[CoreTape],
    outlines: Sequence[Sequence[tuple[Span, int, int]]],
    readings: Sequence[float],
) -> Iterator[Span]:
    """Yield the timeline's events for every pass over `tapes`, with times from `readings`.

    `outlines` holds the result of `outline` for each tape.
    """
    passes = [(tape, own) for tape, own in zip(tapes, outlines) for _ in range(tape.passes)]
    first = 0
    for number, (tape, own) in enumerate(passes):
        tile = number if len(passes) > 1 and tape.stride else None
        for span, start, end in own:
            yield span._replace(start=readings[first + start], end=readings[first + end], tile=tile)
        first += tape.length + 1
