"""List the blocks that a collective such as an all-to-all must copy, and turn them into moves."""

from typing import NamedTuple

import numpy as np

from allreduce_bench.collectives import Kind
from allreduce_bench.schedule.addresses import SPACE, address
from allreduce_bench.schedule.steps import BufferName, Group, Ints, Move, copy


class Blocks(NamedTuple):
    """These arrays describe blocks of data that must be copied, with one entry for each block.

    A block of `length` elements goes from the address `read` on member `src` of a group to the
    address `written` on member `dst`. An address is a buffer and an offset; see addresses.py.
    """

    src: Ints
    dst: Ints
    read: Ints
    written: Ints
    length: Ints

    @staticmethod
    def of(group: Group, kind: Kind) -> "Blocks":
        """Return every block that `kind` copies from an input to an output among `group`.

        Empty blocks are left out. The blocks are in the order of the receiving ranks, and then of
        their places in the output.
        """
        owed, member = kind.deliveries(len(group), group.count), np.argsort(group.node)
        every = Blocks(
            member[owed.source],
            member[owed.rank],
            address(BufferName.INPUT, owed.element),
            address(BufferName.OUTPUT, owed.lo),
            owed.hi - owed.lo,
        )
        return every.only(every.length > 0)

    def only(self, chosen: np.ndarray) -> "Blocks":
        """Return the blocks that the numpy index `chosen` selects."""
        return Blocks._make(column[chosen] for column in self)

    def part(self, index: int, parts: int) -> "Blocks":
        """Cut each block into `parts` nearly equal parts, and return those with this `index`."""
        lo, hi = (self.length * edge // parts for edge in (index, index + 1))
        return Blocks(self.src, self.dst, self.read + lo, self.written + lo, hi - lo).only(hi > lo)

    def moves(self, group: Group) -> list[Move]:
        """Return the moves that copy these blocks: one for each pair of source and target buffers.

        If there are no blocks, return one empty move. A schedule's first move shows whether the
        schedule names its buffers, so there must be such a move even if nothing is copied.
        """
        if not len(self.length):
            return [copy(group[:0].input(0, 0), to=group[:0].output(0, 0))]
        buffers = self.read // SPACE * len(BufferName) + self.written // SPACE
        pairs = np.flatnonzero(np.bincount(buffers)).tolist()
        moves = []
        for pair in pairs:
            own = self.only(buffers == pair) if len(pairs) > 1 else self
            source, target = map(BufferName, divmod(pair, len(BufferName)))
            lo, at = own.read - address(source), own.written - address(target)
            senders = Group(group.node[own.src], own.src, lo, lo + own.length, source)
            receivers = Group(group.node[own.dst], own.dst, at, at + own.length, target)
            moves.append(copy(senders, to=receivers))
        return moves


class Scratch:
    """This class hands out room in the scratch buffers of a group's members."""

    def __init__(self, members: int) -> None:
        self._used = np.zeros(members, np.int64)

    def take(self, member: Ints, length: Ints) -> Ints:
        """Reserve length[i] elements on each member[i], and return their addresses."""
        order = np.argsort(member, kind="stable")
        before = np.empty_like(length)  # the total length of the earlier entries in that order
        before[order] = np.cumsum(length[order]) - length[order]
        taken = np.zeros_like(self._used)
        np.add.at(taken, member, length)
        offsets = before + (self._used - (np.cumsum(taken) - taken))[member]
        self._used += taken
        return address(BufferName.SCRATCH, offsets)
