"""The vocabulary of algorithms: groups of nodes, and the `add` and `copy` moves between them.

A schedule is an iterable of steps, and a step is a list of moves.

- A step reads the state from before the step. Steps are not barriers across nodes.
- Lanes own disjoint spans. A node starts a lane's step once its own transfers in that lane's
  earlier steps are done.
- Values that meet in one step, the receiver's own included, combine in the order of their
  holders' positions. A `copy` discards the receiver's value and takes its source's position.
- A helper (a switch or a host CPU) brings no input: it combines only what arrives in one step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntFlag
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from allreduce_bench.errors import Unsupported
from allreduce_bench.schedule.origins import caller, stamped

Ints = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Group:
    """Member i holds elements [lo[i], hi[i]) on node[i]. Further axes are sibling groups."""

    node: Ints
    position: Ints
    lo: Ints
    hi: Ints

    @staticmethod
    def of(nodes: ArrayLike, count: int) -> Group:
        """Return the group of `nodes`, in this order, each holding all `count` elements."""
        node = np.asarray(nodes, dtype=np.int64)
        return Group(node, np.arange(len(node)), np.zeros_like(node), np.full_like(node, count))

    def _map(self, change: Callable[[Ints], Ints]) -> Group:
        return Group(change(self.node), change(self.position), change(self.lo), change(self.hi))

    def __len__(self) -> int:
        return len(self.node)

    def __getitem__(self, index: Any) -> Group:
        """Pick members, as numpy would. They keep their positions; one member is a group too."""
        if isinstance(index, int | np.integer):
            index = [index]
        return self._map(lambda values: values[index])

    @property
    def count(self) -> int:
        """The most elements that a member holds."""
        return int((self.hi - self.lo).max(initial=0))

    def reorder(self, order: Any) -> Group:
        """Relabel: member `order[i]` moves to place i and takes that place's position."""
        moved = self[order]
        return Group(moved.node, self.position, moved.lo, moved.hi)

    def shift(self, distance: int) -> Group:
        """Return the group in which each member is replaced by the one `distance` places on.

        The members form a ring, so the first follows the last.
        """
        first = distance % len(self)
        return self._twice[first : first + len(self)]

    @cached_property
    def _twice(self) -> Group:
        """Two laps of the ring, so that every shift is a view and costs no memory."""
        return self._map(lambda values: np.concatenate((values, values)))

    def blocks(self, size: int) -> Group:
        """Split the group into sibling groups of `size` consecutive members."""
        if size < 1 or len(self) % size:
            raise Unsupported(f"{len(self)} members do not form blocks of {size}; use a divisor")
        shape = (len(self) // size, size, -1)[: self.node.ndim + 1]
        return self._map(lambda values: values.reshape(shape)).across()

    def across(self) -> Group:
        """Regroup siblings: the i-th members of all blocks form a group."""
        return self._map(lambda values: values.swapaxes(0, 1))

    def on(self, node: ArrayLike) -> Group:
        """Return the same spans on other nodes, such as a helper."""
        nodes = np.asarray(node, dtype=np.int64)
        return Group(*np.broadcast_arrays(nodes, self.position, self.lo, self.hi))

    def within(self, other: Group) -> Group:
        """Return the same members, each with the span of the matching member of `other`."""
        return Group(self.node, self.position, other.lo, other.hi)

    def part(self, index: int | Ints, parts: int, width: int | Ints = 1) -> Group:
        """Narrow each span to `width` of its `parts` equal parts, starting at part `index`."""
        size = self.hi - self.lo
        lo, hi = self.lo + size * index // parts, self.lo + size * (index + width) // parts
        return Group(self.node, self.position, lo, hi)

    def shard(self, offset: int = 0) -> Group:
        """Narrow member i to shard i + `offset` of as many shards as there are members."""
        index = (np.arange(len(self)) + offset) % len(self)
        return self.part(index.reshape(-1, *[1] * (self.node.ndim - 1)), len(self))


class Mark(IntFlag):
    """Marks describe an `add` of `stable`. A schedule marks all its additions or none.

    The checker proves that the marks are true, since executors choose types by them.
    """

    NONE = 0
    TREE = 1  # the values that meet combine in a binary tree, and not from left to right
    PARTIAL = 2  # it carries a partial sum, and not one rank's input
    UNFINISHED = 4  # its receiver then holds a partial sum, and not the result


class Move(NamedTuple):
    """Transfers of one kind: [lo[i], hi[i]) goes from src[i] to dst[i]. Empty spans do nothing."""

    op: Literal["add", "copy"]
    src: Ints
    dst: Ints
    lo: Ints
    hi: Ints
    src_position: Ints
    dst_position: Ints
    lane: int = 0
    marks: Mark = Mark.NONE

    def only(self, chosen: Any) -> Move:
        """Pick transfers, as numpy would."""
        src, dst, lo, hi, src_position, dst_position = (column[chosen] for column in self[1:7])
        return Move(self.op, src, dst, lo, hi, src_position, dst_position, self.lane, self.marks)


Step = Sequence[Move]
Schedule = Iterable[Step]
Pattern = Callable[[Group], Schedule]  # an algorithm whose choices have all been made


def _move(op: Literal["add", "copy"], source: Group, to: Group) -> Move:
    fields = (source.node, to.node, source.lo, source.hi, source.position, to.position)
    if any(values.shape != source.node.shape for values in fields):
        fields = tuple(np.broadcast_arrays(*fields))  # type: ignore[assignment]
    return Move(stamped(op, caller()), *(values.ravel() for values in fields))  # type: ignore[arg-type]


def add(source: Group, to: Group) -> Move:
    """Each member of `source` sends its span to the matching member of `to`, which reduces it."""
    return _move("add", source, to)


def copy(source: Group, to: Group) -> Move:
    """Each member of `source` overwrites its span on the matching member of `to`."""
    return _move("copy", source, to)
