"""Classes of lengths that share one plan, as the torch backend's calls do.

The plan is made for the longest block of its class. The C core cuts each of its spans where a
shorter vector ends. A block is the whole vector of an allreduce, or one rank's share of a
reduce-scatter or an all-gather.
"""

from typing import NamedTuple

from allreduce_bench.collectives import ALLREDUCE, Kind

# All in bytes.
_SMALLEST = 32
_FINER_ABOVE = 4 << 10  # larger classes also end halfway between two powers of two
_LARGEST_TILED = 8 << 20  # for a block, on the shared memory of one host
_LARGEST_SENT = 4 << 20  # for the vector, where the library carries it: that needs scratch
_ANY_LENGTH = 1 << 62


class SizeClass(NamedTuple):
    """Blocks of `least` to `most` bytes, served by a plan for blocks of `capacity` bytes."""

    least: int
    capacity: int
    most: int

    @property
    def is_largest(self) -> bool:
        """Whether it also serves blocks above its capacity, by running again and again."""
        return self.most > self.capacity

    def elements(self, kind: Kind, ranks: int, itemsize: int) -> int:
        """Return the elements in the vector that the class's plan is made for."""
        return self.capacity // itemsize * (1 if kind == ALLREDUCE else ranks)


EMPTY = SizeClass(0, 0, 0)


def class_of(block: int, kind: Kind, ranks: int, is_tiled: bool) -> SizeClass:
    """Return the class of a block of 1 byte or more. `is_tiled` means shared memory on one host."""
    blocks = 1 if kind == ALLREDUCE else ranks
    largest = _LARGEST_TILED if is_tiled else _bounds(_LARGEST_SENT // blocks)[1]
    least, capacity = _bounds(min(block, largest))
    return SizeClass(least, capacity, _ANY_LENGTH if capacity == largest else capacity)


def _bounds(block: int) -> tuple[int, int]:
    power = 1 << (block - 1).bit_length()
    if power <= _SMALLEST:
        return 1, _SMALLEST
    half, three_quarters = power // 2, power // 4 * 3
    if power <= _FINER_ABOVE:
        return half + 1, power
    if block <= three_quarters:
        return half + 1, three_quarters
    return three_quarters + 1, power
