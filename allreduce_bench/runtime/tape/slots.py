"""Decide where each outgoing message lies in its sender's segment of shared memory."""

from collections.abc import Sequence
from typing import NamedTuple

from allreduce_bench.schedule.tape import Area, Envelope, Tape

_LINE = 64  # bytes in a cache line
_FLAG = 8  # bytes
_GAP = 2 * _LINE  # processors fetch lines in pairs


class Slot(NamedTuple):
    """A slot gives the addresses of a shared envelope's flag and data.

    Each has two addresses: one in each half of the sender's segment.
    """

    flags: tuple[int, int]
    data: tuple[int, int]
    lender: int = 0  # the sender's process id, if the slot holds only an address in that process


class Offer(NamedTuple):
    """An offer tells receivers where an envelope lies in the first half of its sender's segment."""

    flag: int
    data: int
    size: int
    readers: int
    lent: bool = False


def offer_name(tile: int, receiver: int, tag: int) -> str:
    """Return the key under which a receiver looks up its offer."""
    return f"{tile} {receiver} {tag}"


def lay_out_slots(
    tapes: Sequence[Tape], itemsize: int, lends: bool
) -> tuple[int, dict[str, Offer]]:
    """Return the bytes in half a segment, and the offer for each outgoing shared envelope.

    With `lends`, receivers read a message straight from the sender's input or output, and its slot
    holds only the address.
    """
    end = _GAP if lends else 0  # room for the flag "this rank has read all that it was lent"
    offers: dict[str, Offer] = {}
    for number, tape in enumerate(tapes):
        # One slot serves all who get the same span in the same step.
        readers: dict[tuple[int, int, int], list[Envelope]] = {}
        for envelope in tape.envelopes:
            if envelope.shared and envelope.outgoing:
                readers.setdefault((envelope.step, envelope.lo, envelope.hi), []).append(envelope)
        for envelopes in readers.values():
            spot = envelopes[0].spot
            lent = lends and spot is not None and spot.area in (Area.INPUT, Area.OUTPUT)
            size = _FLAG if lent else envelopes[0].room * itemsize
            # A few bytes ride in the flag's own cache line and arrive with it.
            data = end + (_FLAG if size <= _LINE - _FLAG else _GAP)
            offer = Offer(end, data, size, len(envelopes), lent)
            offers |= {
                offer_name(number, envelope.peer, envelope.tag): offer for envelope in envelopes
            }
            end = -(-(offer.data + size) // _GAP) * _GAP
    return end, offers
