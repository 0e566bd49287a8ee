"""A toy fault."""

from dataclasses import dataclass

import numpy as np

from allreduce_bench.bench.faults.fault import RankFault


@dataclass(frozen=True)
class Forget(RankFault):
    """A rank forgets the start of its result."""

    elements: int = 1

    name = "forget"
    on_data = True

    def on_return(self, victim, result):
        result.write(0, np.zeros(self.elements * victim.itemsize, np.uint8))
