"""Places the ranks in a topology, in order or at random.

A slot is a place for a rank in the network. Under linear placement, rank i is in slot i.
"""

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
    """Return `topology` with its ranks placed in order, or shuffled by `seed`.

    Any topology's spec may give `placement` and `seed`. A parameter that is None keeps the value
    that `topology` already has.
    """
    if placement == "random" or (placement is None and topology.seed is not None):
        seed = (topology.seed or 0) if seed is None else seed
        return replace(topology.placed(_shuffled(topology.ranks, seed)), seed=seed)
    if seed is not None:
        raise InputError("seed goes with placement=random; add that, or leave seed out")
    return topology.placed(()) if placement else topology


def _shuffled(count: int, seed: int) -> list[int]:
    """Return the numbers below `count` in a random order that depends only on `seed`.

    The order comes from a hash, because two hosts may have library versions whose random number
    generators differ.
    """
    return sorted(range(count), key=lambda n: hashlib.sha256(b"%d %d" % (seed, n)).digest())
