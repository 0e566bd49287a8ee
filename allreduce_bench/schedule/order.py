"""The order in which a node reduces several buffers: from left to right, or in a binary tree.

Both orders are written as a program for a stack. Each source buffer in turn is pushed. After each
push, the top two values are replaced by their reduction zero or more times. Each such reduction is
called a join.
"""

import functools
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


@functools.lru_cache(maxsize=256)
def joins(sources: int, in_tree: bool) -> tuple[int, ...]:
    """Return, for each source, how many reductions of the stack's top two values follow its push.

    Without `in_tree`, the sources are reduced from left to right. With it, they are reduced in the
    order of recursive doubling: the first sources form pairs, until the number of values is a power
    of two, and a complete binary tree reduces those values. Six sources are added as ((0 + 1) + (2
    + 3)) + (4 + 5).
    """
    if not in_tree:
        return (0,) + (1,) * (sources - 1)
    leaves = 1 << (sources.bit_length() - 1)
    program: list[int] = []
    for leaf in range(leaves):
        subtrees_ended = (~leaf & (leaf + 1)).bit_length() - 1  # the trailing 1 bits of `leaf`
        is_pair = leaf < sources - leaves
        program += (0, subtrees_ended + 1) if is_pair else (subtrees_ended,)
    return tuple(program)


def reduced(sources: Iterable[T], order: Iterable[int], combine: Callable[[T, T], T]) -> T:
    """Reduce `sources` with `combine`, in the `order` that `joins` returned.

    Each source is taken from the iterable only when it is needed.
    """
    stack: list[T] = []
    for source, times in zip(sources, order, strict=True):
        stack.append(source)
        for _ in range(times):
            right = stack.pop()
            stack.append(combine(stack.pop(), right))
    (total,) = stack
    return total
