"""Addresses: a buffer and an offset in it, as one number.

With addresses, spans in different buffers can be sorted and tested for overlap like the spans of a
single vector. In a schedule whose moves name no buffers, an element's address is just its offset in
the vector.
"""

from typing import Any

from allreduce_bench.schedule.steps import BufferName, Ints, Move, Schedule

SPACE = 1 << 40  # how many addresses each buffer has
_LEAST_SCRATCH = 16  # scratch may always hold at least this many vectors


def address(buffer: BufferName, offset: Any = 0) -> Any:
    """Return the address of element `offset` of `buffer`. `offset` may be an array."""
    return buffer * SPACE + offset


def ends_of(move: Move) -> tuple[Ints, Ints]:
    """Return the addresses at which each transfer of `move` is read, and at which it is written."""
    if move.dst_lo is None:
        return move.lo, move.lo
    return address(move.src_buffer, move.lo), address(move.dst_buffer, move.dst_lo)


def names_buffers(schedule: Schedule) -> bool:
    """Return whether the moves of `schedule` name their buffers: input, output or scratch.

    Only the first move is examined, since a correct schedule names buffers in all moves or in none.
    """
    return next((move.names_buffers for step in schedule for move in step), False)


def most_scratch(count: int, ranks: int) -> int:
    """Return how many elements of scratch a node may use, in a call on `count` elements.

    This is at least enough to receive all ranks' vectors, and to pack them again for sending.
    """
    return max(2 * ranks, _LEAST_SCRATCH) * count


def address_in_words(at: int) -> str:
    """Describe an address in a named buffer, as in 'input[4]'."""
    buffer, offset = divmod(at, SPACE)
    return f"{BufferName(buffer).name.lower()}[{offset}]"


def span_in_words(lo: int, hi: int) -> str:
    """Describe the addresses [lo, hi), as in 'input[4:8]', or '[4, 8)' within the vector."""
    buffer, offset = divmod(lo, SPACE)
    if buffer == BufferName.VECTOR:
        return f"[{lo}, {hi})"
    return f"{BufferName(buffer).name.lower()}[{offset}:{offset + hi - lo}]"
