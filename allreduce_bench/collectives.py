"""What belongs to a collective, whichever algorithm runs it."""


def busbw(algbw: float, ranks: int) -> float:
    """An allreduce's bus bandwidth on the ranks that took part, as nccl-tests defines it."""
    return algbw * 2 * (ranks - 1) / ranks
