"""Find the parts of the input that an in-place call would overwrite before it has read them.

This concerns only schedules whose moves name their buffers (input, output or scratch). Such a
schedule is written for an input and an output that do not overlap. If the caller's two buffers do
overlap, placing.py first copies these parts of the input to scratch.
"""

from collections.abc import Iterator

import numpy as np

from allreduce_bench.schedule.addresses import address
from allreduce_bench.schedule.lowering import OWN, Fold
from allreduce_bench.schedule.steps import BufferName
from allreduce_bench.schedule.tape import Start, Tape, Wait

_Use = tuple[float, int, int]  # a time on the tape, and the addresses [lo, hi)
_OUTPUT = address(BufferName.OUTPUT)


def overwritten_input(tape: Tape, distance: int) -> list[tuple[int, int]]:
    """Return the spans of input addresses that `tape` still reads after their memory is written.

    An input address shares its memory with the output address that is `distance` higher.
    """
    reads = [use for use in _reads(tape, distance) if use[1] < _OUTPUT]
    writes = [(time, lo - distance, hi - distance) for time, lo, hi in _writes(tape)]
    cuts = np.unique([end for _, *span in (*reads, *writes) for end in span])
    last_read, first_write = np.full(len(cuts), -np.inf), np.full(len(cuts), np.inf)
    for time, *span in reads:
        cells = slice(*cuts.searchsorted(span))
        last_read[cells] = np.maximum(last_read[cells], time)
    for time, *span in writes:
        cells = slice(*cuts.searchsorted(span))
        first_write[cells] = np.minimum(first_write[cells], time)
    return [(int(cuts[n]), int(cuts[n + 1])) for n in np.flatnonzero(last_read >= first_write)]


def _reads(tape: Tape, distance: int) -> Iterator[_Use]:
    for time, each in enumerate(tape.instructions):
        if isinstance(each, Fold):
            for source, shift in zip(each.sources, each.shifts):
                if source == OWN:
                    # A reduction may safely write the very memory that it reads, so that read
                    # counts as earlier than the write.
                    when = time - 0.5 if shift == -distance else time
                    yield when, each.lo + shift, each.hi + shift
        elif isinstance(each, Start | Wait):
            message = tape.envelopes[each.envelope]
            # A send through shared memory reads its data as it starts. A library may read the data
            # until the send's wait ends.
            if message.outgoing and isinstance(each, Start if message.shared else Wait):
                yield time, message.lo, message.hi


def _writes(tape: Tape) -> Iterator[_Use]:
    for time, each in enumerate(tape.instructions):
        if isinstance(each, Fold):
            yield time, each.lo, each.hi
        elif isinstance(each, Start):
            message = tape.envelopes[each.envelope]
            if not (message.outgoing or message.shared or message.scratch is not None):
                yield time, message.lo, message.hi
