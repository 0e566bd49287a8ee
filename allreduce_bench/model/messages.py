"""Turns a step's transfers into the messages that an executor would send, in sending order."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from allreduce_bench.schedule.addresses import ends_of
from allreduce_bench.schedule.steps import BufferName, Ints, Mark, Move

# Short moves are joined into batches of about BATCH transfers, to spread the cost of a numpy call.
# A long move is a batch of its own: its arrays then stay in the cache, and it seldom has two
# messages for the same queue, which is the slower case in `Queues.serve`.
BATCH = 1 << 11
LARGEST_BATCH = 1 << 16


class Messages(NamedTuple):
    """These arrays describe a batch of messages, with one entry per message."""

    lane: Ints
    src: Ints
    dst: Ints
    elements: Ints  # the message's size; a partial sum of double width counts as two elements
    added: Ints  # the elements that the receiver reduces rather than copies
    length: int  # the vector is at least this long


class LocalWork(NamedTuple):
    """These arrays describe the copies and additions within nodes, with one entry for each."""

    lane: Ints
    node: Ints
    elements: Ints
    added: Ints  # the same as `elements` for an addition, and 0 for a copy


def batches(moves: Sequence[Move]) -> Iterator[list[Move]]:
    """Split one step's moves, which must be in lane order, into batches."""
    batch: list[Move] = []
    held = 0
    for move in _pieces(moves):
        if held >= LARGEST_BATCH or (held >= BATCH and not _may_merge(batch[-1], move)):
            yield batch
            batch, held = [], 0
        batch.append(move)
        held += len(move.src)
    if batch:
        yield batch


def _may_merge(one: Move, other: Move) -> bool:
    """Return whether two moves start with the same lane, sender and receiver.

    Their spans may then travel as one message, so the moves should stay in one batch.
    """
    return (one.lane, one.src[0], one.dst[0]) == (other.lane, other.src[0], other.dst[0])


def _pieces(moves: Sequence[Move]) -> Iterator[Move]:
    """Yield the moves, without the empty ones, cut to at most LARGEST_BATCH transfers each."""
    for move in moves:
        if 0 < len(move.src) <= LARGEST_BATCH:
            yield move
            continue
        for first in range(0, len(move.src), LARGEST_BATCH):
            yield move.only(slice(first, first + LARGEST_BATCH))


def messages(moves: Sequence[Move], nodes: int, widens: bool = False) -> Messages:
    """Return the messages that a batch of moves sends.

    An empty span, or a transfer from a node to itself, sends nothing. `widens` is `Plan.widens`:
    whether partial sums take twice the bytes of an element.
    """
    lengths = [len(move.src) for move in moves]
    src = np.concatenate([move.src for move in moves])
    dst = np.concatenate([move.dst for move in moves])
    lo = np.concatenate([move.lo for move in moves])
    hi = np.concatenate([move.hi for move in moves])
    lane = np.repeat([move.lane for move in moves], lengths)
    adds = np.repeat([move.op == "add" for move in moves], lengths)
    size = hi - lo
    if widens and any(wide := [Mark.PARTIAL in move.marks for move in moves]):
        size[np.repeat(wide, lengths)] *= 2
    if not (real := (hi > lo) & (src != dst)).all():
        lane, src, dst, lo, hi, size, adds = (a[real] for a in (lane, src, dst, lo, hi, size, adds))
    has_scratch = any(move.src_buffer == BufferName.SCRATCH for move in moves)
    length = 0 if has_scratch else int(hi.max(initial=0))
    found = Messages(lane, src, dst, size, size * adds, length)
    channel = (lane * nodes + src) * nodes + dst
    ordered = np.sort(channel)
    if (ordered[1:] == ordered[:-1]).any():  # some channel has several spans
        read, written = (np.concatenate(ends)[real] for ends in zip(*map(ends_of, moves)))
        return _merged(found, channel, read, read + hi - lo, written - read)
    return found


def local_work(moves: Sequence[Move]) -> LocalWork | None:
    """Return the copies and additions that `moves` make within a node, or None if there are none.

    Only moves that name their buffers count. In any other move, a transfer from a node to itself
    leaves the data where it is.
    """
    columns = []
    for move in moves:
        if move.names_buffers and (own := (move.src == move.dst) & (move.hi > move.lo)).any():
            elements = (move.hi - move.lo)[own]
            added = elements if move.op == "add" else np.zeros_like(elements)
            columns.append((np.full_like(elements, move.lane), move.src[own], elements, added))
    return LocalWork._make(map(np.concatenate, zip(*columns))) if columns else None


def _merged(found: Messages, channel: Ints, lo: Ints, hi: Ints, shift: Ints) -> Messages:
    """Merge the messages of one channel that are contiguous on both the sender and the receiver.

    A channel is a lane, a sender and a receiver. A message is read from the sender's addresses [lo,
    hi), and lands at the receiver's address lo + shift. A merged message takes the place of its
    earliest part in the sending order.
    """
    order = np.lexsort((lo, shift, channel))
    this, before = order[1:], order[:-1]
    continues = (channel[this] == channel[before]) & (lo[this] == hi[before])
    continues &= shift[this] == shift[before]
    starts = np.flatnonzero(np.concatenate(([True], ~continues)))
    first = np.minimum.reduceat(order, starts)
    send_order = np.argsort(first)
    kept = first[send_order]
    return Messages(
        lane=found.lane[kept],
        src=found.src[kept],
        dst=found.dst[kept],
        elements=np.add.reduceat(found.elements[order], starts)[send_order],
        added=np.add.reduceat(found.added[order], starts)[send_order],
        length=found.length,
    )
