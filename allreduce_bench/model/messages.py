"""A step's transfers as the messages that an executor would send, in the order it sends them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from allreduce_bench.schedule.steps import Ints, Mark, Move

# Short moves are joined, to spread the cost of a numpy call. Long ones go alone: they stay in the
# cache, and seldom ask two things of one queue.
BATCH = 1 << 11
LARGEST_BATCH = 1 << 16


class Messages(NamedTuple):
    lane: Ints
    src: Ints
    dst: Ints
    elements: Ints  # a wide partial sum counts as two
    added: Ints  # the elements that the receiver reduces rather than copies
    length: int  # where the last span ends


def batches(moves: Sequence[Move]) -> Iterator[list[Move]]:
    """One step's moves, which are in lane order, a batch at a time."""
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
    return (one.lane, one.src[0], one.dst[0]) == (other.lane, other.src[0], other.dst[0])


def _pieces(moves: Sequence[Move]) -> Iterator[Move]:
    for move in moves:
        if 0 < len(move.src) <= LARGEST_BATCH:
            yield move
            continue
        for first in range(0, len(move.src), LARGEST_BATCH):
            piece = slice(first, first + LARGEST_BATCH)
            yield move._replace(
                src=move.src[piece], dst=move.dst[piece], lo=move.lo[piece], hi=move.hi[piece]
            )


def messages(moves: Sequence[Move], nodes: int, widens: bool = False) -> Messages:
    """The messages of a batch. Empty spans send nothing. `widens` is the plan's."""
    lengths = [len(move.src) for move in moves]
    src, dst, lo, hi = (np.concatenate(column) for column in zip(*(move[1:5] for move in moves)))
    lane = np.repeat([move.lane for move in moves], lengths)
    adds = np.repeat([move.op == "add" for move in moves], lengths)
    size = hi - lo
    if widens and any(wide := [Mark.PARTIAL in move.marks for move in moves]):
        size[np.repeat(wide, lengths)] *= 2
    if not (real := (hi > lo) & (src != dst)).all():
        lane, src, dst, lo, hi, size, adds = (a[real] for a in (lane, src, dst, lo, hi, size, adds))
    found = Messages(lane, src, dst, size, size * adds, int(hi.max(initial=0)))
    channel = (lane * nodes + src) * nodes + dst
    ordered = np.sort(channel)
    return _merged(found, channel, lo, hi) if (ordered[1:] == ordered[:-1]).any() else found


def _merged(found: Messages, channel: Ints, lo: Ints, hi: Ints) -> Messages:
    """Contiguous spans on one channel, which is a lane and a pair of nodes, travel as one."""
    order = np.lexsort((lo, channel))
    this, before = order[1:], order[:-1]
    continues = (channel[this] == channel[before]) & (lo[this] == hi[before])
    starts = np.flatnonzero(np.concatenate(([True], ~continues)))
    first = np.minimum.reduceat(order, starts)
    issue = np.argsort(first)
    ends = (column[first[issue]] for column in found[:3])
    sizes = (np.add.reduceat(column[order], starts)[issue] for column in found[3:5])
    return Messages._make([*ends, *sizes, found.length])
