from dataclasses import dataclass

from allreduce_bench.bench.faults.fault import RankFault, Victim
from allreduce_bench.errors import InputError
from allreduce_bench.specs import Seconds
from allreduce_bench.topology.graph import Topology

MAX_DELAY = 3600.0


@dataclass(frozen=True)
class Delay(RankFault):
    """A rank is late for every call."""

    time: Seconds = 0.02

    name = "delay"

    def __post_init__(self) -> None:
        if not 0 < self.time <= MAX_DELAY:
            raise InputError(f"delay:time={self.time:g}s: use a time above 0, up to {MAX_DELAY:g}s")

    def spell(self, key: str) -> str:
        return f"{self.time * 1e3:g}ms"

    def leaves(self, topology: Topology) -> Topology:
        return topology.delayed(dict.fromkeys(self.nodes, self.time))

    def on_arrival(self, victim: Victim) -> None:
        victim.sleep(self.time)
