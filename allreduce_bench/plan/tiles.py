"""Tell the planner how shared memory cuts a vector into tiles, and what its transfers cost.

On one host a schedule runs tile by tile, so that its slots and spans stay in the cache.
"""

from allreduce_bench.collectives import Kind
from allreduce_bench.elements import is_16_bits
from allreduce_bench.topology.graph import Costs

TILE = 128 << 10  # bytes; a tile and its slots fit a core's second-level cache
OVERSUBSCRIBED_TILE = 512 << 10  # where ranks share cores, every wait costs a context switch
LENT = 2 << 20  # bytes; an all-gather's blocks this large are read in place: see is_lent
_LEAST = 16 << 10  # bytes of each block in a tile


def tiling(
    count: int, itemsize: int, oversubscribed: bool, kind: Kind, ranks: int
) -> list[tuple[int, int]]:
    """Return (elements, passes) for the whole tiles of a vector, and then for the remainder.

    In a reduce-scatter or an all-gather, a tile is the same span of every block.
    """
    size = OVERSUBSCRIBED_TILE if oversubscribed else TILE
    if kind.halves == 1:
        size = LENT if is_lent(kind, count * itemsize // ranks) else max(size // ranks, _LEAST)
    tile = size // itemsize * (ranks if kind.halves == 1 else 1)
    whole, rest = divmod(count, tile)
    return [(size, passes) for size, passes in ((tile, whole), (rest, 1)) if size and passes]


def shm_costs(dtype: str) -> Costs:
    """Return the costs of shared memory for this type.

    Most types are reduced as quickly as they are copied. 16-bit floats must be converted first.
    """
    return Costs(reduce_rate=4e9, by_cores=True) if is_16_bits(dtype) else Costs()


def is_lent(kind: Kind, block: int) -> bool:
    """Return whether receivers read a block of this many bytes from its owner's own memory."""
    return not kind.reduces and block >= LENT
