"""The uneven all-to-all of `Allreduce`, whose blocks may have new lengths at every call.

A rank knows only the lengths of the blocks that it sends and receives. So a call has two stages. In
the first, the ranks find the longest block on any rank, and check that each block is as long as its
receiver expects. In the second, each block goes straight to its receiver. One plan serves all calls
whose longest block is in the same range of sizes (a size class). c10d/exchange.hpp does the same
for the torch backend.
"""

import operator
import random
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise, product
from typing import Any

import numpy as np

from allreduce_bench.collectives import ALLGATHER, ALLTOALL
from allreduce_bench.errors import InputError
from allreduce_bench.runtime.api import operands
from allreduce_bench.runtime.api.operands import Bytes
from allreduce_bench.runtime.buffers import Buffer
from allreduce_bench.runtime.descriptions import describe_move
from allreduce_bench.runtime.native import binding
from allreduce_bench.runtime.native.binding import Block, Call
from allreduce_bench.runtime.planning import (
    DIRECT,
    STABLE,
    Planner,
    SizeClassPlans,
    class_reduction,
    plan_kind,
)
from allreduce_bench.runtime.transports.base import Transport

_WORD = 1 << 64  # checksums wrap around here


def block_lengths(data: Any, splits: Any, ranks: int, name: str) -> list[int]:
    """Return the length in bytes of each block of `data`, where block i has `splits[i]` rows.

    Raise InputError unless `splits` has a count for each rank, and the counts add up to the rows of
    `data`. `name` is the name by which the error message refers to `splits`.
    """
    if not data.shape:
        raise InputError(f"{name} cuts the first axis, but the data is a scalar")
    counts, rows = checked_splits(splits, ranks, name), data.shape[0]
    if sum(counts) != rows:
        raise InputError(f"{name} adds up to {sum(counts)} rows, but there are {rows}")
    row = data.nbytes // rows if rows else 0
    return [count * row for count in counts]


def checked_splits(splits: Any, ranks: int, name: str) -> list[int]:
    """Return `splits` as a list, or raise InputError unless it has a count for each rank."""
    try:
        counts = [*map(operator.index, splits.tolist() if hasattr(splits, "tolist") else splits)]
    except TypeError:
        counts = []
    if len(counts) != ranks or min(counts) < 0:
        raise InputError(f"{name}={splits!r}: give {ranks} whole numbers of rows, 0 or more")
    return counts


class UnevenAlltoall:
    """This class runs the uneven all-to-alls of one group.

    Its memory does not grow with the number of different splits that a program uses.
    """

    def __init__(self, planner: Planner) -> None:
        self._planner, self._communicator = planner, planner.joined.communicator
        transport = self._communicator.transport
        self._rank, self._ranks = rank, ranks = transport.members.node, transport.members.ranks
        self._is_native = self._communicator.is_native and "cpu" in transport.sends_from
        self._plans = SizeClassPlans(planner, STABLE)
        self._gather_kind = plan_kind(class_reduction(ALLGATHER, "uint8", "sum", ranks))
        self._blocks_kind = plan_kind(class_reduction(ALLTOALL, "uint8", "sum", ranks))
        self._blocks_kind.is_uneven = True
        # Calls that run in Python have no plan. This entry gives them a plan's name in ARB_STATS.
        self._in_python = self._communicator.register(DIRECT.name, None)
        # These are the factors of the block lengths in this rank's checksum. The sender of a block
        # adds its term and the receiver subtracts it, so the ranks' checksums add up to 0 if they
        # agree on every length.
        self._weights = [_weight(rank, peer) for peer in range(ranks)]
        self._weights += [-_weight(peer, rank) for peer in range(ranks)]
        self._summaries = np.zeros((ranks, 2), np.uint64)  # each rank's longest block and checksum
        self._addresses = self._summaries[rank].ctypes.data, self._summaries.ctypes.data
        self._has_run = False
        # Objects that must stay alive, because the queue may still use them after an interrupted
        # wait.
        self._in_use: list[object] = []
        self._communicator.at_release(self._in_use.clear)

    def __call__(
        self,
        given: Bytes,
        owed: Bytes,
        lengths: list[int],
        library: type[Transport],
        connect: Callable[[], Transport],
    ) -> None:
        """Send the blocks of `given`, and receive those of `owed`.

        `lengths` has the bytes of the block that this rank sends to each rank, and then of the
        block that it receives from each rank. `library` is the class of the transport that carries
        the data, and `connect` returns that transport.
        """
        communicator, device = self._communicator, library.devices[0]
        description = describe_move(
            ALLTOALL, given.dtype, given.itemsize, -1, given.device == "cpu"
        )
        on_caller = device == "cuda"  # a GPU needs the caller's device and stream
        first, second = (communicator.new_call(description, on_caller) for _ in range(2))
        source, target = _buffer(given, device, is_read=True), _buffer(owed, device, is_read=False)
        self._in_use[:] = first, second, source, target
        try:
            longest = self._agree(first, lengths, given)
            second.number = first.number
            self._move(second, source, target, lengths, longest, connect)
        except BaseException:  # the buffers may be temporary copies, which nothing else keeps alive
            communicator.transport.keep_for_late_messages((source, target))
            raise
        self._in_use.clear()
        if target.address != _address(owed):
            operands.store(target, owed.flat, "uint8")

    def _move(
        self,
        second: Call,
        source: Buffer,
        target: Buffer,
        lengths: list[int],
        longest: int,
        connect: Callable[[], Transport],
    ) -> None:
        """Run the second stage, which sends the blocks of `source` and receives those of `target`.

        `second` is the stage's call in the queue. `longest` is the length in bytes of the longest
        block on any rank.
        """
        communicator = self._communicator
        second.stage, second.agreed_count = binding.SECOND_STAGE, -1
        second.sent_bytes = source.size
        sides = (source, lengths[: self._ranks]), (target, lengths[self._ranks :])
        if self._is_native and source.device == "cpu" and longest:
            second.kind, second.block = self._blocks_kind, longest
            blocks = [
                Block(address, length)
                for whole, own in sides
                for address, length in zip(accumulate(own, initial=whole.address), own)
            ]
            second.blocks = (Block * len(blocks))(*blocks)
            communicator.run(second, 0, 0, self._plans.plan_and_run)
        else:
            parts = [
                whole.part(start, end)
                for whole, own in sides
                for start, end in pairwise(accumulate(own, initial=0))
            ]
            second.plan_number = self._in_python.number
            communicator.run(second, 0, 0, partial(self._move_in_python, connect, parts))

    def _agree(self, call: Call, lengths: list[int], given: Bytes) -> int:
        """Run the first stage, and return the bytes of the longest block on any rank.

        Raise InputError on every rank if a block is not as long as its receiver expects.
        """
        own = max(lengths), sum(map(operator.mul, lengths, self._weights)) % _WORD
        self._summaries[self._rank] = own
        call.stage = binding.FIRST_STAGE
        if self._is_native:
            call.kind, call.block = self._gather_kind, self._summaries[0].nbytes
            call.is_new = not self._has_run
            self._communicator.run(call, *self._addresses, self._plans.plan_and_run)
            self._has_run = True
        else:
            call.is_new, call.plan_number = True, self._in_python.number
            self._communicator.run(call, 0, 0, partial(self._gather_in_python, own))
        longest, checksums = self._summaries.T.tolist()
        if sum(checksums) % _WORD:
            raise InputError(self._mistake(lengths, given))
        return max(longest)

    def _mistake(self, lengths: list[int], given: Bytes) -> str:
        """Gather all ranks' `lengths`, and describe the first block on which two ranks disagree."""
        table = self._communicator.transport.gather(lengths)
        for sender, receiver in product(range(self._ranks), repeat=2):
            sent, expected = table[sender][receiver], table[receiver][self._ranks + sender]
            if sent != expected:
                return (
                    f"the ranks' splits do not fit together: in this all-to-all, rank {sender} "
                    f"sends {sent // given.itemsize} {given.dtype} to rank {receiver}, which "
                    f"expects {expected // given.itemsize}"
                )
        raise AssertionError("equal lengths give equal checksums")

    # On GPUs, and without the C core

    def _gather_in_python(self, own: tuple[int, int], call: Call) -> None:
        self._planner.require_same_call(call)
        self._summaries[:] = self._communicator.transport.gather(own)

    def _move_in_python(
        self, connect: Callable[[], Transport], blocks: list[Buffer], call: Call
    ) -> None:
        """Send each block straight to its receiver, and wait until all messages are complete.

        `blocks` holds the block for each rank, and then the memory for the block from each rank.
        """
        transport, rank, ranks = connect(), self._rank, self._ranks
        requests = []
        for distance in range(1, ranks):
            sender, receiver = (rank - distance) % ranks, (rank + distance) % ranks
            for outgoing, peer in ((False, sender), (True, receiver)):
                block = blocks[peer if outgoing else ranks + peer]
                for number, start in enumerate(range(0, block.size, transport.longest)):
                    piece = block.part(start, start + transport.longest)
                    tag = transport.tag(call.stamp, number)
                    requests.append(transport.start(outgoing, piece, peer, tag))
        blocks[ranks + rank].copy_from(blocks[rank])
        for request in requests:
            transport.wait(request)


def _weight(sender: int, receiver: int) -> int:
    """Return the factor by which the block from `sender` to `receiver` counts in the checksum.

    The factor is odd and looks random, and both ranks compute the same one.
    """
    return random.Random(f"{sender} {receiver}").getrandbits(64) | 1


def _address(data: Bytes) -> int:
    """Return the address of the bytes, on whichever device they lie."""
    return data.flat.ctypes.data if isinstance(data.flat, np.ndarray) else data.flat.data_ptr()


def _buffer(data: Bytes, device: str, is_read: bool) -> Buffer:
    """Return `data` as a buffer on `device`, without a copy if that is possible.

    Otherwise allocate a new buffer, and copy `data` into it if `is_read` is true.
    """
    if device == "cpu" and data.address:
        return Buffer(np.asarray(data.flat))
    if device == "cuda" and (own := operands.without_copy(data.flat, Buffer.allocate(0, device))):
        return own
    buffer = Buffer.allocate(len(data.flat), device)
    if is_read:
        operands.load(buffer, data.flat, "uint8")
    return buffer
