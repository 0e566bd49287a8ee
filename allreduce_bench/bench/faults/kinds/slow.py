from dataclasses import dataclass

from allreduce_bench.bench.faults.fault import LinkFault, Means, Victim
from allreduce_bench.errors import InputError
from allreduce_bench.topology.graph import Topology

MAX_FACTOR = 1000.0


@dataclass(frozen=True)
class Slow(LinkFault):
    """A link's bandwidth is divided by a factor."""

    factor: float = 4.0

    name = "slow"

    def __post_init__(self) -> None:
        if not 1 < self.factor <= MAX_FACTOR:
            raise InputError(
                f"slow:factor={self.factor:g}: use a factor above 1, up to {MAX_FACTOR:g}"
            )

    def leaves(self, topology: Topology) -> Topology:
        assert self.link
        return topology.slowed(self.link, self.factor)

    def strike(self, means: Means) -> None:
        assert means.fabric and self.link
        means.fabric.slow(self.link, self.factor)

    def on_message(self, victim: Victim, size: int) -> None:
        victim.sleep((self.factor - 1) * size * victim.seconds_per_byte)
