"""Where in a sender's segment of shared memory each of its messages lies."""

from collections.abc import Sequence
from typing import NamedTuple

from allreduce_bench.schedule.tape import Area, Envelope, Tape

_LINE = 64  # bytes in a cache line
_FLAG = 8
_GAP = 2 * _LINE  # processors fetch lines in pairs


class Slot(NamedTuple):
    """The two addresses of a shared envelope's flag, and of its data."""

    flags: tuple[int, int]
    data: tuple[int, int]
    lender: int = 0  # the sender's process, if the data is only an address in it


class Offer(NamedTuple):
    """Where in the first half of its segment a sender puts an envelope."""

    flag: int
    data: int
    size: int
    readers: int
    lent: bool = False


def offer_name(tile: int, receiver: int, tag: int) -> str:
    return f"{tile} {receiver} {tag}"


def lay_out_slots(
    tapes: Sequence[Tape], itemsize: int, lends: bool
) -> tuple[int, dict[str, Offer]]:
    """The size of half a segment, and the place of each outgoing envelope in it."""
    end = _GAP * lends  # for the flag that says that this rank has read all
    offers: dict[str, Offer] = {}
    for number, tape in enumerate(tapes):
        readers: dict[
            tuple[int, int, int], list[Envelope]
        ] = {}  # one slot serves all who get a span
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
