"""What belongs to a collective, whichever algorithm runs it."""

from typing import Any


def busbw(algbw: Any, ranks: Any) -> Any:
    """An allreduce's bus bandwidth on the ranks that took part, for numbers or arrays of them."""
    return algbw * 2 * (ranks - 1) / ranks
