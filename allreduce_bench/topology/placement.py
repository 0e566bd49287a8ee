"""Which rank sits where. A slot is the place that a rank has under linear placement."""

import hashlib
from dataclasses import replace
from typing import Annotated, Literal

from allreduce_bench.errors import InputError
from allreduce_bench.topology.graph import Topology


def _seed(text: str) -> int:
    if not (text.isdecimal() and len(text) < 10):
        raise InputError(f"'{text}' is not a whole number from 0 to 999,999,999")
    return int(text)


def with_placement(
    topology: Topology,
    placement: Literal["linear", "random"] | None = None,
    seed: Annotated[int, _seed] | None = None,
) -> Topology:
    """With the placement that every topology's spec may give. What is left out stays as it is."""
    if placement == "random" or (placement is None and topology.seed is not None):
        seed = (topology.seed or 0) if seed is None else seed
        return replace(topology.placed(_shuffled(topology.ranks, seed)), seed=seed)
    if seed is not None:
        raise InputError("seed goes with placement=random; add that, or leave seed out")
    return topology.placed(()) if placement else topology


def _shuffled(count: int, seed: int) -> list[int]:
    """By a hash, because a library's generator may change between the versions on two hosts."""
    return sorted(range(count), key=lambda n: hashlib.sha256(b"%d %d" % (seed, n)).digest())
