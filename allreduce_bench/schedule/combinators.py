"""Build a pattern from other patterns: in parallel, nested, reordered, folded or pipelined.

A pattern is a function that returns the schedule for a group. If the given patterns can also run as
a reduce-scatter and an all-gather (see halves.py), the new pattern can too.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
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
    """Return a pattern that runs all `patterns` at once, each on its own slice of the buffer.

    The slices are equal, or in proportion to `weights`. Each pattern gets its own lanes, so no
    pattern waits for another.
    """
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
    """Return a pattern that cuts the buffer into `chunks` chunks, and runs `pattern` on each.

    At most `window` chunks are under way at once. Chunk c uses lane c mod `window`. It starts once
    that lane's previous chunk has ended, and no sooner than one step after chunk c − 1.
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
    """Return a two-level allreduce, for a group split into blocks of `size` consecutive members.

    First each block runs the reduce-scatter `scatter`. Then the members that hold the same shard,
    one from each block, run the allreduce `outer`. Last, each block runs the all-gather `gather`.
    """

    def around(inner: Pattern, before: bool, after: bool, group: Group) -> Schedule:
        blocks = group.blocks(size)
        if before:
            yield from scatter(blocks)
        yield from inner(blocks.shard().across())
        if after:
            yield from gather(blocks)

    return framed(outer, around)


def reordered(order: ArrayLike, pattern: Pattern) -> Pattern:
    """Return a pattern that runs `pattern` with member `order[i]` of the group as member i."""
    return wrapped(pattern, lambda each: lambda group: each(group.reorder(order)))


def folded(size: int, pattern: Pattern) -> Pattern:
    """Return a pattern in which only `size` members of the group run `pattern`.

    Each extra member first sends its input to a partner, which adds it, and gets the result from
    that partner at the end. To assign partners, the first members of the group form blocks that are
    as small as possible. The first member of a block is the partner of the block's other members.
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
    """Return the pattern that runs `inner` between some reducing steps and some distributing steps.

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
    """Return the pattern that runs each of `patterns` on a slice of the buffer.

    `run(patterns, cut, group)` yields the schedule, and takes each slice with the function `cut`.
    If all `patterns` can run as a reduce-scatter and an all-gather, the result can too. Its slices
    are then cut so that the members can share each slice evenly.
    """
    whole = partial(run, patterns, Group.part)
    halved = [pattern.parts[1:] for pattern in patterns if isinstance(pattern, Halves)]
    if not halved or len(halved) < len(patterns):
        return whole
    return Halves(whole, *(partial(run, each, _divisible_part) for each in zip(*halved)))


def _divisible_part(group: Group, index: int, parts: int, width: int) -> Group:
    """Return a part of each span, as `Group.part` does, but cut at multiples of the member count.

    The members can then share each part evenly. The last part takes the remainder.
    """
    rounds = (group.hi - group.lo) // len(group)
    lo, hi = (group.lo + rounds * edge // parts * len(group) for edge in (index, index + width))
    return replace(group, lo=lo, hi=group.hi if index + width == parts else hi)


def _in_lane(schedule: Schedule, lane: int, lanes: int) -> Iterator[list[Move]]:
    """Yield the steps of `schedule` with new lane numbers.

    The schedule is number `lane` of `lanes` schedules that run at once. After renumbering, no two
    of these schedules share a lane.
    """
    for step in schedule:
        yield [move._replace(lane=move.lane * lanes + lane) for move in step]
