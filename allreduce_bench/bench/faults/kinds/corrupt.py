import random
from dataclasses import dataclass

import numpy as np

from allreduce_bench.bench.faults.fault import RankFault, Victim
from allreduce_bench.runtime.buffers import Buffer


@dataclass(frozen=True)
class Corrupt(RankFault):
    """A rank's data is silently changed."""

    name = "corrupt"
    on_data = True

    def on_return(self, victim: Victim, result: Buffer) -> None:
        """Flip a high bit of one element, since a low bit could pass for a rounding error."""
        if count := result.size // victim.itemsize:
            end = (random.Random(victim.seed).randrange(count) + 1) * victim.itemsize
            result.write(end - 1, result.read(end - 1, end) ^ np.uint8(0x40))
