"""Decide where each outgoing message lies in its sender's segment of shared memory."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from allreduce_bench.collectives import Kind
from allreduce_bench.schedule.tape import Envelope, Tape

_LINE = 64  # bytes in a cache line
_FLAG = 8  # bytes
_GAP = 2 * _LINE  # processors fetch lines in pairs
_MOST_PAIRS = 16  # a power of two
_SHORT_HALF = 5 << 10  # bytes


class Slot(NamedTuple):
    """A slot is the place of one message in shared memory: a flag, and the message's data.

    The flag and the data each have two addresses, one in each half of the sender's segment.
    Successive passes over a tape alternate between the two halves.
    """

    flags: tuple[int, int]
    data: tuple[int, int]


class Offer(NamedTuple):
    """An offer is what a sender tells its receivers about one message in its shared memory.

    `flag` and `data` are byte offsets in the first half of the sender's segment. `size` is in
    bytes, and `readers` is the number of receivers.
    """

    flag: int
    data: int
    size: int
    readers: int


def offer_name(tile: int, receiver: int, tag: int) -> str:
    """Return the key under which a receiver looks up where a message lies in shared memory."""
    return f"{tile} {receiver} {tag}"


def unheard_readers(
    tape: Tape, kind: Kind, index: int | None, ranks: int, helpers: Collection[int]
) -> frozenset[int]:
    """Return the peers that must tell this node when they have finished reading its slots.

    A slot is written again two passes later. That is safe if the node cannot finish the pass in
    between until the reader has begun it. Either the node receives from that reader, or the goal
    that the checker has proved makes the node's result depend on every rank's input. So an
    allreduce needs no acknowledgements, while the root of a broadcast needs one from each reader.

    The goal says nothing of `helpers`: nobody need wait for one, and one need wait for nobody.
    `index` is the node's place among the ranks, or None if the node is a helper.
    """
    readers = {each.peer for each in tape.envelopes if each.shared and each.outgoing}
    readers -= {each.peer for each in tape.envelopes if not each.outgoing}
    if readers and index is not None and kind.hears_from_all(index, ranks):
        readers &= set(helpers)
    return frozenset(readers)


def pairs_of_halves(tapes: Sequence[Tape], unheard: Sequence[Collection[int]], half: int) -> int:
    """Return how many pairs of halves, of `half` bytes each, a node's segment should have.

    One pair is enough to be correct. More let a sender of short messages run further ahead of its
    readers, if all of these acknowledge: `unheard` lists them for each of the node's `tapes`.
    """
    sends = [
        each.peer in own
        for tape, own in zip(tapes, unheard)
        for each in tape.envelopes
        if each.shared and each.outgoing
    ]
    return _MOST_PAIRS if sends and all(sends) and half <= _SHORT_HALF else 1


def counter_offset(slots_end: int, tile: int) -> int:
    """Return the offset in a node's segment at which it counts its finished passes over a tape."""
    return slots_end + _GAP * tile


def lay_out_slots(tapes: Sequence[Tape], itemsize: int) -> tuple[int, dict[str, Offer]]:
    """Give each message that `tapes` send through shared memory a place in the sender's segment.

    Return the size in bytes of one of the segment's two halves, and each message's place, keyed by
    `offer_name`.
    """
    end = 0
    offers: dict[str, Offer] = {}
    for number, tape in enumerate(tapes):
        # One slot serves all who get the same span in the same step.
        readers: dict[tuple[int, int, int], list[Envelope]] = {}
        for envelope in tape.envelopes:
            if envelope.shared and envelope.outgoing:
                readers.setdefault((envelope.step, envelope.lo, envelope.hi), []).append(envelope)
        for envelopes in readers.values():
            size = envelopes[0].room * itemsize
            # A very short message shares the flag's cache line, so both arrive together.
            data = end + (_FLAG if size <= _LINE - _FLAG else _GAP)
            offer = Offer(end, data, size, len(envelopes))
            offers |= {
                offer_name(number, envelope.peer, envelope.tag): offer for envelope in envelopes
            }
            end = -(-(offer.data + size) // _GAP) * _GAP
    return end, offers
