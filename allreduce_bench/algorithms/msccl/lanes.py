"""Divide a file's transfers among lanes, in the two ways that are worth trying.

A GPU runs a rank's thread blocks at the same time, but our ranks start their messages one after
another, by step and then by lane. Separate lanes let independent chunks overtake each other. But if
all messages of a lane go to the same rank, as in an all-pairs allreduce, then all ranks send to
rank 0 first. Shared lanes avoid that, since within a lane each rank starts with a different
receiver.
"""

from collections import defaultdict
from collections.abc import Hashable

from allreduce_bench.algorithms.msccl.rounds import Transfer
from allreduce_bench.schedule.steps import BufferName


def separate_lanes(transfers: list[Transfer], ranks: int) -> list[int]:
    """Return a lane for each transfer, with as many lanes as possible.

    Transfers share a lane only if they must: if they are parts of one message, or use the same
    chunk of an output or of scratch. Lanes that begin in the same round are ordered by how many
    ranks ahead their first transfer goes, so that the ranks do not all start with the same
    receiver.
    """
    parents: dict[Hashable, Hashable] = {}

    def root(item: Hashable) -> Hashable:
        while (parent := parents.setdefault(item, item)) is not item:
            parents[item] = parents[parent]
            item = parents[item]
        return item

    for transfer in transfers:
        if transfer.message:
            parents[root(transfer.message)] = root(transfer.target)
        if transfer.source.buffer != BufferName.INPUT:
            parents[root(transfer.source)] = root(transfer.target)
    lanes: dict[Hashable, int] = {}
    for each in sorted(transfers, key=lambda t: (t.round, (t.target.rank - t.source.rank) % ranks)):
        lanes.setdefault(root(each.target), len(lanes))
    return [lanes[root(transfer.target)] for transfer in transfers]


def shared_lanes(transfers: list[Transfer], separate: list[int]) -> list[int]:
    """Return a lane for each transfer, with few lanes. `separate` comes from `separate_lanes`.

    The separate lanes are joined, except that two lanes stay apart if they have messages for the
    same pair of ranks in the same round. In one lane those messages could be merged, and fewer
    messages would be sent than the file prescribes.
    """
    sends: dict[int, set[tuple[int, int, int]]] = defaultdict(set)
    for transfer, lane in zip(transfers, separate):
        if transfer.message:
            sends[lane].add((transfer.round, transfer.source.rank, transfer.target.rank))
    joined: list[set[tuple[int, int, int]]] = []
    numbers = {}
    for lane in sorted(set(separate)):
        fitting = (n for n, taken in enumerate(joined) if taken.isdisjoint(sends[lane]))
        numbers[lane] = next(fitting, len(joined))
        if numbers[lane] == len(joined):
            joined.append(set())
        joined[numbers[lane]] |= sends[lane]
    return [numbers[lane] for lane in separate]
