import os
import signal
from dataclasses import dataclass

from allreduce_bench.bench.faults.fault import Means, RankFault, Victim


@dataclass(frozen=True)
class Hang(RankFault):
    """A rank freezes, with its connections open."""

    name = "hang"
    stops = stalls = True

    def is_real(self, means: Means) -> bool:
        return bool(means.pids)

    def strike(self, means: Means) -> None:
        os.kill(means.pids[self.nodes[0]], signal.SIGSTOP)

    def midway(self, victim: Victim) -> None:
        victim.fall_silent()
