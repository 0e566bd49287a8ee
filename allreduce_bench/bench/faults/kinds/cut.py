from dataclasses import dataclass

from allreduce_bench.bench.faults.fault import LinkFault, Means, Victim
from allreduce_bench.topology.graph import Topology


@dataclass(frozen=True)
class Cut(LinkFault):
    """A link goes dark in both directions."""

    name = "cut"
    stalls = True

    def leaves(self, topology: Topology) -> Topology:
        assert self.link
        return topology.without(links=[self.link])

    def strike(self, means: Means) -> None:
        assert means.fabric and self.link
        means.fabric.cut(self.link)

    def on_message(self, victim: Victim, size: int) -> None:
        victim.block()

    def hides_beacons(self) -> bool:
        return True
