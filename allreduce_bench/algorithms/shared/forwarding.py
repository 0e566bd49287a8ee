"""All-to-all in phases, in which ranks pass other ranks' blocks on.

Here, a route is a function that says which member holds each block after each phase. All blocks
that go from one member to another in a phase travel as one message. Unless they already lie end to
end, the sender first packs them in its scratch buffer. The message lands in the receiver's output
if all its blocks belong there, end to end. Otherwise it lands in scratch. A last step copies the
blocks that lie elsewhere to the output.
"""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from itertools import zip_longest

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.algorithms.shared.blocks import Blocks, Scratch
from allreduce_bench.collectives import Kind
from allreduce_bench.errors import Unsupported
from allreduce_bench.schedule.steps import Group, Ints, Pattern, Schedule, Step

MAX_RANKS = 2048  # among p ranks, planning sorts up to p² blocks in every phase

# A route is given each block's sender and receiver. It yields the block's holder after each phase.
Route = Callable[[Ints, Ints], Iterable[Ints]]


def by_digits(sizes: Sequence[int], first: int = 0) -> Route:
    """Return a route that takes each block to its receiver along one axis of a grid at a time.

    A member's number has a digit for each of `sizes`, with the lowest digit first. In each phase, a
    block moves to the member whose number differs from its holder's in one digit at most, and
    agrees with its receiver's in that digit. The phases begin with digit number `first`, and wrap
    round.
    """

    def route(src: Ints, dst: Ints) -> Iterator[Ints]:
        members = np.arange(math.prod(sizes))
        for level in np.roll(range(len(sizes)), -first).tolist():
            stride = math.prod(sizes[:level])
            offset = members // stride % sizes[level] * stride
            src = src + offset[dst] - offset[src]
            yield src

    return route


def forwarded(kind: Kind, ranks: int, routes: Sequence[Route]) -> Pattern:
    """Return the pattern that sends the blocks of `kind` along `routes`, among `ranks` members.

    A route says which member holds each block after each phase. Each route has a lane of its own,
    and carries an equal part of every block.
    """
    if ranks > MAX_RANKS:
        raise Unsupported(
            f"an {kind.title} in phases is limited to {MAX_RANKS:,} ranks; use oneshot or ring"
        )

    def run(group: Group) -> Schedule:
        blocks, scratch = Blocks.of(group, kind), Scratch(len(group))
        lanes = [
            _along(route, group, blocks.part(lane, len(routes)), scratch)
            for lane, route in enumerate(routes)
        ]
        for steps in zip_longest(*lanes, fillvalue=()):
            yield [move._replace(lane=lane) for lane, step in enumerate(steps) for move in step]

    return run


def _along(route: Route, group: Group, blocks: Blocks, scratch: Scratch) -> Iterator[Step]:
    """Yield the steps that send `blocks` along `route`, and then put them in the outputs."""
    now = blocks._replace(src=blocks.src.copy(), read=blocks.read.copy())  # where each block lies
    for stop in route(blocks.src, blocks.dst):
        moving = np.flatnonzero(stop != now.src)
        if not len(moving):
            continue
        # Order the messages by distance, so that the senders do not all start with one receiver.
        message = (stop - now.src)[moving] % len(group) * len(group) + now.src[moving]
        order = np.argsort(message, kind="stable")
        moving, firsts = moving[order], np.flatnonzero(np.diff(message[order], prepend=-1))
        places = yield from _phase(group, now.only(moving), stop[moving], firsts, scratch)
        now.src[moving], now.read[moving] = stop[moving], places
    yield now.only(now.read != now.written).moves(group)


def _phase(
    group: Group, blocks: Blocks, stop: Ints, firsts: Ints, scratch: Scratch
) -> Generator[Step, None, Ints]:
    """Yield the steps of one phase, which sends block i to the member stop[i].

    The first step packs blocks in scratch, if that is needed, and the second sends them. The blocks
    of one message are consecutive in `blocks`, and `firsts` has the index of the first block of
    each message. Return the address at which each block lands.
    """
    counts = np.diff(firsts, append=len(stop))
    size = np.add.reduceat(blocks.length, firsts)
    offset = np.cumsum(blocks.length) - blocks.length
    offset -= np.repeat(offset[firsts], counts)  # of each block, within its message

    def lie_end_to_end(addresses: Ints) -> NDArray[np.bool_]:
        is_in_line = addresses - offset == np.repeat(addresses[firsts], counts)
        return np.logical_and.reduceat(is_in_line, firsts)

    src, dst = blocks.src[firsts], stop[firsts]
    packs = ~lie_end_to_end(blocks.read)
    read = np.where(packs, scratch.take(src, size * packs), blocks.read[firsts])
    if packs.any():
        packing = blocks._replace(dst=blocks.src, written=np.repeat(read, counts) + offset)
        yield packing.only(np.repeat(packs, counts)).moves(group)

    fits = lie_end_to_end(blocks.written) & np.logical_and.reduceat(stop == blocks.dst, firsts)
    written = np.where(fits, blocks.written[firsts], scratch.take(dst, size * ~fits))
    yield Blocks(src, dst, read, written, size).moves(group)
    return np.repeat(written, counts) + offset
