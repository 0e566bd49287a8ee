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
    owner_pid: int = 0  # the sender's process, if the slot holds only an address in that process


class Offer(NamedTuple):
    """An offer tells receivers where an envelope lies in the first half of its sender's segment."""

    flag: int
    data: int
    size: int
    readers: int
    by_address: bool = False  # whether the slot holds the data's address instead of the data


def offer_name(tile: int, receiver: int, tag: int) -> str:
    """Return the key under which a receiver looks up its offer."""
    return f"{tile} {receiver} {tag}"


def lay_out_slots(
    tapes: Sequence[Tape], itemsize: int, read_in_place: bool
) -> tuple[int, dict[str, Offer]]:
    """Return the bytes in half a segment, and the offer for each outgoing shared envelope.

    With `read_in_place`, receivers read a message straight from the sender's input or output, and
    its slot holds only the address.
    """
    end = _GAP if read_in_place else 0  # room for the flag "this rank has finished reading"
    offers: dict[str, Offer] = {}
    for number, tape in enumerate(tapes):
        # One slot serves all who get the same span in the same step.
        readers: dict[tuple[int, int, int], list[Envelope]] = {}
        for envelope in tape.envelopes:
            if envelope.shared and envelope.outgoing:
                readers.setdefault((envelope.step, envelope.lo, envelope.hi), []).append(envelope)
        for envelopes in readers.values():
            location = envelopes[0].location
            in_operand = location is not None and location.area in (Area.INPUT, Area.OUTPUT)
            by_address = read_in_place and in_operand
            size = _FLAG if by_address else envelopes[0].room * itemsize
            # A few bytes ride in the flag's own cache line and arrive with it.
            data = end + (_FLAG if size <= _LINE - _FLAG else _GAP)
            offer = Offer(end, data, size, len(envelopes), by_address)
            offers |= {
                offer_name(number, envelope.peer, envelope.tag): offer for envelope in envelopes
            }
            end = -(-(offer.data + size) // _GAP) * _GAP
    return end, offers
