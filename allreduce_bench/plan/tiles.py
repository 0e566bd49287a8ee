"""Tile sizes and message costs for arb's own transports: shared memory and TCP.

A long vector is cut into tiles, and the schedule runs once for each tile. In shared memory, small
tiles keep the data in the cache. Over TCP, tiles limit the scratch memory. They are larger there,
because sending a tile must take much longer than the network's latency.
"""

from allreduce_bench.collectives import Kind
from allreduce_bench.elements import is_16_bits
from allreduce_bench.topology.graph import Costs

TILE = 128 << 10  # bytes; a tile and its slots fit a core's second-level cache
OVERSUBSCRIBED_TILE = 512 << 10  # where ranks share cores, every wait costs a context switch
_LEAST = 16 << 10  # the fewest bytes that a tile takes from each block of the vector

SOCKET_TILE = 4 << 20  # bytes
SOCKET_PIECE = 1 << 20  # the most bytes in one message, which is folded while it is in the cache
SOCKET_COSTS = Costs(latency=15e-6, overhead=8e-6, reduce_rate=8e9)
SOCKET_BANDWIDTH = 1.25e9  # bytes per second, where the user has not described the network


def tiling(
    count: int, itemsize: int, oversubscribed: bool, kind: Kind, ranks: int
) -> list[tuple[int, int]]:
    """Cut a vector into tiles for shared memory, and return pairs of (tile length, repeats).

    The first pair is for the whole tiles, and the second for the remainder. Either may be absent. A
    tile takes the same span of every block. If the blocks differ in length, as in an all-to-all
    with a matrix, the whole vector is one tile.
    """
    size, blocks = OVERSUBSCRIBED_TILE if oversubscribed else TILE, kind.blocks(ranks)
    if not kind.is_even:
        return [(count, 1)]
    return _cut(count, max(size // blocks, _LEAST) // itemsize * blocks)


def socket_tiling(count: int, itemsize: int, kind: Kind, ranks: int) -> list[tuple[int, int]]:
    """Cut a vector into tiles for arb's TCP transport. The result is as for `tiling`."""
    if not kind.is_even:
        return [(count, 1)]
    blocks = kind.blocks(ranks)
    return _cut(count, max(SOCKET_TILE // blocks, _LEAST) // itemsize * blocks)


def _cut(count: int, tile: int) -> list[tuple[int, int]]:
    whole, rest = divmod(count, tile)
    return [(size, passes) for size, passes in ((tile, whole), (rest, 1)) if size and passes]


def shm_costs(dtype: str) -> Costs:
    """Return the cost model's parameters for reducing `dtype` through shared memory.

    Most types are reduced as quickly as they are copied. 16-bit floats must be converted first.
    """
    return Costs(reduce_rate=4e9, by_cores=True) if is_16_bits(dtype) else Costs()
