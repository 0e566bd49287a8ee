"""The order in which one fold reduces its sources: from left to right, or in a binary tree.

Both orders are written as a program for a stack. Each source in turn is pushed, and then the top
two values are reduced as many times as that source's number of "joins" says.
"""

import functools
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


@functools.lru_cache(maxsize=256)
def joins(sources: int, in_tree: bool) -> tuple[int, ...]:
    """Return the joins that follow each source.

    The tree is the one that recursive doubling follows: the first sources form pairs, until a power
    of two of values is left, and a complete binary tree reduces those. Six sources are added as
    ((0 + 1) + (2 + 3)) + (4 + 5).
    """
    if not in_tree:
        return (0,) + (1,) * (sources - 1)
    leaves = 1 << (sources.bit_length() - 1)
    program: list[int] = []
    for leaf in range(leaves):
        subtrees_ended = (~leaf & (leaf + 1)).bit_length() - 1  # its trailing one bits
        is_pair = leaf < sources - leaves
        program += (0, subtrees_ended + 1) if is_pair else (subtrees_ended,)
    return tuple(program)


def reduced(sources: Iterable[T], order: Iterable[int], combine: Callable[[T, T], T]) -> T:
    """Reduce `sources` in the `order` that `joins` gave. Each is read only when it is needed."""
    stack: list[T] = []
    for source, times in zip(sources, order, strict=True):
        stack.append(source)
        for _ in range(times):
            right = stack.pop()
            stack.append(combine(stack.pop(), right))
    (total,) = stack
    return total
