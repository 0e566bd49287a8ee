import math
from dataclasses import dataclass
from typing import Annotated

from allreduce_bench.bench.faults.fault import LinkFault, Means
from allreduce_bench.errors import InputError

MIN_RATE, MAX_RATE = 1e-6, 0.5


def _share(text: str) -> float:
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = math.nan
    if not MIN_RATE <= share <= MAX_RATE:
        raise InputError(
            f"'{text}' is not a share from {MIN_RATE:.4%} to {MAX_RATE:.0%}; write it as 1% or "
            "0.01, and use cut for a link that drops everything"
        )
    return share


@dataclass(frozen=True)
class Loss(LinkFault):
    """A link drops packets at random, in both directions."""

    rate: Annotated[float, _share] = 0.01

    name = "loss"
    on_packets = True

    def spell(self, key: str) -> str:
        return f"{self.rate * 100:g}%"

    def strike(self, means: Means) -> None:
        assert means.fabric and self.link
        means.fabric.drop(self.link, self.rate, means.seed)
