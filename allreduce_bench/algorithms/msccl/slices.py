"""Cut a file's long chunks into slices that follow each other through the schedule.

The MSCCL runtime runs a file again and again, each time on as much of every chunk as fits in one of
its buffers' slots. So a rank forwards the start of a chunk while the rest is still arriving.
ForestColl's deep trees rely on this, and can take twice as long without such pipelining.
"""

import functools

from allreduce_bench.algorithms.msccl.document import Document
from allreduce_bench.algorithms.msccl.moves import Moves
from allreduce_bench.algorithms.msccl.rounds import Cell
from allreduce_bench.algorithms.msccl.slots import PROTOCOLS

MOST_SLICES = 32
_MOST_TRANSFERS = 1 << 16  # for all slices together; more would take too long to plan


def slice_count(document: Document, form: Moves, size: int) -> int:
    """Return into how many slices to cut each chunk of a vector of `size` bytes.

    The number is a power of two, so that many sizes share one sliced schedule. It is never more
    than the number of slices that the MSCCL runtime would make.
    """
    slot_bytes = PROTOCOLS.get(document.protocol, PROTOCOLS["Simple"]).slot_bytes
    wanted = -(-size // (document.chunks * slot_bytes))
    allowed = min(wanted, MOST_SLICES, _MOST_TRANSFERS // max(1, len(form.transfers)))
    return 1 << max(0, allowed.bit_length() - 1)


@functools.lru_cache(maxsize=16)
def sliced(form: Moves, slices: int) -> Moves:
    """Return the schedule `form` with each chunk cut into `slices` slices, which form a pipeline.

    Each slice runs its own copy of `form`, in lanes of its own, one round after the slice before
    it.
    """

    @functools.cache
    def part(cell: Cell, index: int) -> Cell:
        name, use, offset = cell.key
        key = name, use, offset * slices + index
        return Cell(cell.rank, cell.buffer, key, cell.column * slices + index)

    transfers, lanes, per_slice = [], [], max(form.lanes) + 1
    for index in range(slices):
        for each, lane in zip(form.transfers, form.lanes):
            source, target = part(each.source, index), part(each.target, index)
            transfers.append(each._replace(round=each.round + index, source=source, target=target))
            lanes.append(index * per_slice + lane)
    return Moves(transfers, lanes, form.ranks, form.width * slices)
