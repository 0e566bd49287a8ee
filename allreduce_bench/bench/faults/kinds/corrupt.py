import random
from dataclasses import dataclass

import numpy as np

from allreduce_bench.bench.faults.fault import RankFault, Victim
from allreduce_bench.runtime.buffers import Buffer

_SPOILED_INPUTS = 64  # elements


@dataclass(frozen=True)
class Corrupt(RankFault):
    """A rank's data is silently changed."""

    name = "corrupt"
    on_data = True

    def on_return(self, victim: Victim, result: Buffer) -> None:
        _flip(victim, result, 1)

    def on_only_input(self, victim: Victim, given: Buffer) -> None:
        """Corrupt several elements of the input, since a min or a max would ignore most of them."""
        _flip(victim, given, _SPOILED_INPUTS)


def _flip(victim: Victim, buffer: Buffer, most: int) -> None:
    """Flip a high bit in each of up to `most` consecutive elements of `buffer`.

    A flipped low bit could pass for a rounding error.
    """
    size = victim.itemsize
    count = buffer.size // size
    if flipped := min(most, count):
        start = random.Random(victim.seed).randrange(count - flipped + 1) * size
        data = buffer.read(start, start + flipped * size).copy()
        data[size - 1 :: size] ^= np.uint8(0x40)
        buffer.write(start, data)
