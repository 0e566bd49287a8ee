"""Decide where each outgoing message lies in its sender's segment of shared memory.

A segment is divided into equal parts, called halves because they come in pairs. Each half has a
place for every message that the node sends. Successive passes over a tape use the halves in turn.
Most segments have one pair of halves, and `pairs_of_halves` says which have more.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from allreduce_bench.collectives import Kind
from allreduce_bench.schedule.tape import Envelope, Tape

_LINE = 64  # bytes in a cache line
_FLAG = 8  # bytes
_GAP = 2 * _LINE  # processors fetch lines in pairs
_MOST_PAIRS = 16  # the most pairs of halves in a segment; must be a power of two
_SHORT_HALF = 5 << 10  # bytes; a segment with longer halves has only one pair of them


class Slot(NamedTuple):
    """A slot is the place of one message in shared memory: a flag, and the message's data.

    The flag and the data each have two addresses, and successive passes over a tape alternate
    between the two. The addresses normally lie in one pair of halves of the sender's segment. If
    the segment has several pairs, the message has a Slot for each pair.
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

    A slot in shared memory may be written again two passes later. That is safe if the node cannot
    finish the pass in between until the reader has begun that pass. There are two such cases: the
    node receives a message from the reader, or the node's result depends on every rank's input. So
    the ranks of an allreduce need no acknowledgements from each other, while the root of a
    broadcast needs one from each reader.

    The second case does not cover `helpers`, the nodes that have no input and get no result. A
    correct schedule need not make any rank wait for a helper, nor a helper wait for any rank.
    `index` is the node's index among the ranks, or None if the node is a helper.
    """
    readers = {each.peer for each in tape.envelopes if each.shared and each.outgoing}
    readers -= {each.peer for each in tape.envelopes if not each.outgoing}
    if readers and index is not None and kind.hears_from_all(index, ranks):
        readers &= set(helpers)
    return frozenset(readers)


def pairs_of_halves(tapes: Sequence[Tape], unheard: Sequence[Collection[int]], half: int) -> int:
    """Return how many pairs of halves a node's segment should have, if a half has `half` bytes.

    One pair is enough to be correct. With more pairs, a sender can run further ahead of its
    readers. A node gets more pairs if its messages are short, and all its readers must acknowledge
    what they have read. `unheard` lists the readers that must do so, for each of the node's
    `tapes`.
    """
    sends = [
        each.peer in own
        for tape, own in zip(tapes, unheard)
        for each in tape.envelopes
        if each.shared and each.outgoing
    ]
    return _MOST_PAIRS if sends and all(sends) and half <= _SHORT_HALF else 1


def counter_offset(slots_end: int, tile: int) -> int:
    """Return the offset in a node's segment of its count of finished passes over tape `tile`.

    The counts follow the slots, which end at the offset `slots_end`.
    """
    return slots_end + _GAP * tile


def lay_out_slots(tapes: Sequence[Tape], itemsize: int) -> tuple[int, dict[str, Offer]]:
    """Give each message that `tapes` send through shared memory a place in the sender's segment.

    Return the size in bytes of one half of the segment, and each message's place within a half,
    keyed by `offer_name`.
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
