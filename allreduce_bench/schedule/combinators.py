"""Build a pattern from others: in lanes, in a hierarchy, relabelled, folded or pipelined.

If the given patterns have halves (see halves.py), the new pattern has them too.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import zip_longest

import numpy as np
from numpy.typing import ArrayLike

from allreduce_bench.errors import Unsupported
from allreduce_bench.schedule.halves import Halves, wrapped
from allreduce_bench.schedule.steps import Group, Move, Pattern, Schedule, Step, add, copy

_WEIGHT_UNITS = 1 << 20  # shares are cut in whole units, so that all nodes cut alike
_Cut = Callable[[Group, int, int, int], Group]  # as Group.part


def parallel(patterns: Sequence[Pattern], weights: Sequence[float] | None = None) -> Pattern:
    """Run the patterns at once, each in lanes of its own, on equal or weighted slices."""
    edges = np.arange(len(patterns) + 1)
    if weights is not None:
        if len(weights) != len(patterns) or min(weights) < 0 or not sum(weights) > 0:
            raise Unsupported("give each pattern one weight, none negative and not all zero")
        edges = np.rint(np.cumsum([0, *weights]) / sum(weights) * _WEIGHT_UNITS).astype(np.int64)

    cuts = edges.tolist()

    def run(lanes: Sequence[Pattern], cut: _Cut, group: Group) -> Schedule:
        branches = [
            _in_lane(pattern(cut(group, start, cuts[-1], end - start)), index, len(lanes))
            for index, (pattern, start, end) in enumerate(zip(lanes, cuts, cuts[1:]))
            if end > start
        ]
        for steps in zip_longest(*branches, fillvalue=()):
            yield [move for step in steps for move in step]

    return _sliced(patterns, run)


def pipelined(pattern: Pattern, chunks: int, window: int) -> Pattern:
    """Run `pattern` on one chunk after another, with at most `window` of them under way.

    Chunk c takes lane c mod `window`, and starts once that lane's previous chunk has ended, and
    no sooner than one step after chunk c − 1.
    """
    if min(chunks, window) < 1:
        raise Unsupported("a pipeline needs at least one chunk and a window of at least one")

    def run(patterns: Sequence[Pattern], cut: _Cut, group: Group) -> Schedule:
        (each,) = patterns
        depth = sum(1 for _ in each(group))
        period = max(depth, window) if chunks > window else window  # steps per `window` chunks
        waiting = deque(range(chunks))
        running: deque[Iterator[Step]] = deque(maxlen=min(depth, window))
        for now in range((chunks - 1) * period // window + depth if depth else 0):
            if waiting and waiting[0] * period // window <= now:
                chunk = waiting.popleft()
                running.append(_in_lane(each(cut(group, chunk, chunks, 1)), chunk % window, window))
            yield [move for steps in running for move in next(steps, ())]

    return _sliced([pattern], run)


def nested(size: int, scatter: Pattern, outer: Pattern, gather: Pattern) -> Pattern:
    """Reduce-scatter in blocks of `size`, run `outer` on each shard across them, all-gather."""

    def around(inner: Pattern, before: bool, after: bool, group: Group) -> Schedule:
        blocks = group.blocks(size)
        if before:
            yield from scatter(blocks)
        yield from inner(blocks.shard().across())
        if after:
            yield from gather(blocks)

    return framed(outer, around)


def reordered(order: ArrayLike, pattern: Pattern) -> Pattern:
    """Run `pattern` with member `order[i]` in place i."""
    return wrapped(pattern, lambda each: lambda group: each(group.reorder(order)))


def folded(size: int, pattern: Pattern) -> Pattern:
    """Run `pattern` on only `size` members of the group.

    Each extra member first adds its input to a neighbour, and gets the result from it at the end.
    For this, the first members form blocks that are as small as possible, and the first member of
    each block takes part in `pattern`.
    """

    def around(inner: Pattern, before: bool, after: bool, group: Group) -> Schedule:
        if not 0 < size <= len(group):
            raise Unsupported(f"{len(group)} members cannot fold to {size}; use 1 to {len(group)}")
        extra = np.arange(len(group) - size)
        if not len(extra):
            yield from inner(group)
            return
        block = -(-len(group) // size)
        leaders = extra // (block - 1) * block
        extras = leaders + 1 + extra % (block - 1)
        if before:
            yield [add(group[extras], to=group[leaders])]
        yield from inner(group[np.delete(np.arange(len(group)), extras)])
        if after:
            yield [copy(group[leaders], to=group[extras])]

    return framed(pattern, around)


def framed(inner: Pattern, around: Callable[[Pattern, bool, bool, Group], Schedule]) -> Pattern:
    """Return `inner` with reducing steps before it and distributing steps after it.

    `around(inner, before, after, group)` yields the whole schedule. It must leave out the reducing
    steps if `before` is false, and the distributing steps if `after` is false.
    """
    if not isinstance(inner, Halves):
        return partial(around, inner, True, True)
    return Halves(
        partial(around, inner.whole, True, True),
        partial(around, inner.scatter, True, False),
        partial(around, inner.gather, False, True),
        partial(around, inner.owners, False, False),
    )


def _sliced(
    patterns: Sequence[Pattern], run: Callable[[Sequence[Pattern], _Cut, Group], Schedule]
) -> Pattern:
    """Return the pattern in which `run` gives each of `patterns` a slice of the buffer.

    In a reduce-scatter or an all-gather, a pattern gets the same slice of every block.
    """
    whole = partial(run, patterns, Group.part)
    halved = [pattern.parts[1:] for pattern in patterns if isinstance(pattern, Halves)]
    if not halved or len(halved) < len(patterns):
        return whole
    return Halves(whole, *(partial(run, each, _divisible_part) for each in zip(*halved)))


def _divisible_part(group: Group, index: int, parts: int, width: int) -> Group:
    """Cut as `Group.part` does, but at multiples of the number of members.

    The members can then share each part evenly. The last part takes the remainder.
    """
    rounds = (group.hi - group.lo) // len(group)
    lo, hi = (group.lo + rounds * edge // parts * len(group) for edge in (index, index + width))
    return Group(group.node, group.position, lo, group.hi if index + width == parts else hi)


def _in_lane(schedule: Schedule, lane: int, lanes: int) -> Iterator[list[Move]]:
    """Renumber the lanes of branch number `lane`, so that `lanes` branches share no lane."""
    for step in schedule:
        yield [move._replace(lane=move.lane * lanes + lane) for move in step]
