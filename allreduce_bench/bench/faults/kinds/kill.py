import os
import signal
from dataclasses import dataclass

from allreduce_bench.bench.faults.fault import Means, RankFault, Victim


@dataclass(frozen=True)
class Kill(RankFault):
    """A rank dies and stops forwarding."""

    name = "kill"
    stops = True

    def is_real(self, means: Means) -> bool:
        return bool(means.pids)

    def strike(self, means: Means) -> None:
        (rank,) = self.nodes
        if means.fabric:
            means.fabric.stop_forwarding(rank)
        os.kill(means.pids[rank], signal.SIGKILL)

    def midway(self, victim: Victim) -> None:
        victim.fall_silent()
        victim.disconnect()
