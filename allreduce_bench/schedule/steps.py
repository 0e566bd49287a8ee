"""The vocabulary of algorithms: groups of nodes, and the `add` and `copy` moves between them.

A schedule is an iterable of steps, and a step is a list of moves. A move is a set of transfers, and
a transfer sends one span (a range of the buffer's elements) from one node to another.

- A step reads the state from before the step. Steps are not barriers across nodes.
- Each move is in a lane. Lanes advance independently, so they must work on disjoint spans, except
  that they may read the same span of a named input. A node starts a lane's step once its own
  transfers in that lane's earlier steps are done.
- Each member of a group has a position, which is at first its index. Values that meet in one step,
  the receiver's own included, are combined in the order of their nodes' positions. A `copy`
  discards the receiver's value, and the copied value is ordered by its source's position.
- A helper (a switch or a host CPU) brings no input: it combines only what arrives in one step.

Most schedules work on one vector, as if in place: a span lands where it was read. A schedule may
instead name a buffer and an offset at both ends of every move. Such a schedule may read the input,
and may read and write the output and scratch. If one of its moves goes from a node to the same
node, that move must not read memory that the same step writes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum, IntFlag
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from allreduce_bench.errors import InputError, Unsupported
from allreduce_bench.schedule.origins import caller, stamped

Ints = NDArray[np.int64]


class BufferName(IntEnum):
    """These are the buffers of a node that a move can read or write."""

    VECTOR = 0  # the call's vector, which starts as the input and ends as the output
    INPUT = 1
    OUTPUT = 2
    SCRATCH = 3


@dataclass(frozen=True, eq=False)
class Group:
    """A group is an ordered list of members: nodes that each hold one span of the buffer.

    Member i holds the elements [lo[i], hi[i]) of `buffer` on node[i]. Values that meet are added in
    the order of `position`. If the arrays have more than one axis, they describe several groups of
    equal size, called siblings, that all do the same. The first axis always runs over the members.
    """

    node: Ints
    position: Ints
    lo: Ints
    hi: Ints
    buffer: BufferName = BufferName.VECTOR

    @staticmethod
    def of(nodes: ArrayLike, count: int) -> Group:
        """Return the group of `nodes`, in this order, each holding all `count` elements."""
        node = np.asarray(nodes, dtype=np.int64)
        return Group(node, np.arange(len(node)), np.zeros_like(node), np.full_like(node, count))

    def _map(self, change: Callable[[Ints], Ints]) -> Group:
        node, position, lo, hi = map(change, (self.node, self.position, self.lo, self.hi))
        return Group(node, position, lo, hi, self.buffer)

    def __len__(self) -> int:
        return len(self.node)

    def __getitem__(self, index: Any) -> Group:
        """Return the group of the members that the numpy index `index` selects.

        The members keep their positions. An integer index gives a group of one member.
        """
        if isinstance(index, int | np.integer):
            index = [index]
        return self._map(lambda values: values[index])

    @property
    def count(self) -> int:
        """Return the number of elements in the longest span that a member holds."""
        return int((self.hi - self.lo).max(initial=0))

    def reorder(self, order: Any) -> Group:
        """Return the group in which member `order[i]` takes the index and position of member i."""
        moved = self[order]
        return Group(moved.node, self.position, moved.lo, moved.hi, self.buffer)

    def shift(self, distance: int) -> Group:
        """Return the group in which each member is replaced by the one `distance` places on.

        The members form a ring, so the first follows the last.
        """
        first = distance % len(self)
        return self._twice[first : first + len(self)]

    @cached_property
    def _twice(self) -> Group:
        """Return the members twice in a row, so that `shift` can take a slice and copy nothing."""
        return self._map(lambda values: np.concatenate((values, values)))

    def blocks(self, size: int) -> Group:
        """Split the group into sibling groups of `size` consecutive members."""
        if size < 1 or len(self) % size:
            raise Unsupported(f"{len(self)} members do not form blocks of {size}; use a divisor")
        shape = (len(self) // size, size, -1)[: self.node.ndim + 1]
        return self._map(lambda values: values.reshape(shape)).across()

    def across(self) -> Group:
        """Return new sibling groups, of which the i-th holds the i-th member of each old sibling.

        For example, the siblings (0, 1) and (2, 3) become (0, 2) and (1, 3).
        """
        return self._map(lambda values: values.swapaxes(0, 1))

    def on(self, node: ArrayLike) -> Group:
        """Return the same spans on other nodes, such as a helper."""
        nodes = np.asarray(node, dtype=np.int64)
        nodes, position, lo, hi = np.broadcast_arrays(nodes, self.position, self.lo, self.hi)
        return Group(nodes, position, lo, hi, self.buffer)

    def input(self, lo: ArrayLike, hi: ArrayLike) -> Group:
        """Return the same members, each with the elements [lo, hi) of its input."""
        return self.in_buffer(BufferName.INPUT, lo, hi)

    def output(self, lo: ArrayLike, hi: ArrayLike) -> Group:
        """Return the same members, each with the elements [lo, hi) of its output."""
        return self.in_buffer(BufferName.OUTPUT, lo, hi)

    def scratch(self, lo: ArrayLike, hi: ArrayLike) -> Group:
        """Return the same members, each with the elements [lo, hi) of its scratch buffer."""
        return self.in_buffer(BufferName.SCRATCH, lo, hi)

    def in_buffer(self, buffer: BufferName, lo: ArrayLike, hi: ArrayLike) -> Group:
        """Return the same members, each with the elements [lo, hi) of `buffer`.

        `lo` and `hi` are numbers, or arrays with a number for each member.
        """
        node, position, starts, ends = np.broadcast_arrays(self.node, self.position, lo, hi)
        return Group(node, position, starts, ends, buffer)

    def within(self, other: Group) -> Group:
        """Return the same members, each with the span of the matching member of `other`."""
        return Group(self.node, self.position, other.lo, other.hi, other.buffer)

    def part(self, index: int | Ints, parts: int, width: int | Ints = 1) -> Group:
        """Return the same members, each with only a part of its span.

        The span is cut into `parts` nearly equal parts, and the member keeps `width` consecutive
        parts, starting at part number `index`.
        """
        size = self.hi - self.lo
        lo, hi = self.lo + size * index // parts, self.lo + size * (index + width) // parts
        return Group(self.node, self.position, lo, hi, self.buffer)

    def shard(self, offset: int = 0) -> Group:
        """Return the same members, each with only its own shard of its span.

        A span is cut into as many shards as there are members. Member i keeps shard i + `offset`,
        modulo the number of members.
        """
        index = (np.arange(len(self)) + offset) % len(self)
        return self.part(index.reshape(-1, *[1] * (self.node.ndim - 1)), len(self))


class Mark(IntFlag):
    """Marks are flags that the `stable` algorithm puts on its `add` moves.

    A schedule marks all its additions or none. The runtime uses the marks to choose the order of
    additions and the data type of partial sums, so the checker proves that the marks are true.
    """

    NONE = 0
    TREE = 1  # the values that meet combine in a binary tree, and not from left to right
    PARTIAL = 2  # the transfer carries a partial sum, and not one rank's input
    UNFINISHED = 4  # the receiver then holds a partial sum, and not the result


class Move(NamedTuple):
    """A move is a set of transfers that all add, or all copy.

    Transfer i sends the elements [lo[i], hi[i]) from node src[i] to node dst[i]. A transfer of an
    empty span does nothing. If `dst_lo` is None, the span lands at the same place in the receiver's
    vector. Otherwise the move "names its buffers": the span is read from `src_buffer`, and lands in
    `dst_buffer` from element dst_lo[i] on.
    """

    op: Literal["add", "copy"]
    src: Ints
    dst: Ints
    lo: Ints
    hi: Ints
    src_position: Ints
    dst_position: Ints
    lane: int = 0
    marks: Mark = Mark.NONE
    src_buffer: BufferName = BufferName.VECTOR
    dst_buffer: BufferName = BufferName.VECTOR
    dst_lo: Ints | None = None

    @property
    def names_buffers(self) -> bool:
        return self.dst_lo is not None

    def only(self, chosen: Any) -> Move:
        """Return a move with only the transfers that the numpy index `chosen` selects."""
        src, dst, lo, hi, src_position, dst_position = (column[chosen] for column in self[1:7])
        dst_lo = None if self.dst_lo is None else self.dst_lo[chosen]
        return Move(self.op, src, dst, lo, hi, src_position, dst_position, *self[7:11], dst_lo)


Step = Sequence[Move]
Schedule = Iterable[Step]
# A pattern is an algorithm with all its parameters fixed: it maps a group to a schedule.
Pattern = Callable[[Group], Schedule]


def _move(op: Literal["add", "copy"], source: Group, to: Group) -> Move:
    fields = [source.node, to.node, source.lo, source.hi, source.position, to.position]
    if (source.buffer == BufferName.VECTOR) != (to.buffer == BufferName.VECTOR):
        raise InputError(
            f"only one end of this {op} names its buffer; use .input(), .output() or .scratch() "
            "at both ends, or at neither"
        )
    if to.buffer != BufferName.VECTOR:
        fields.append(to.lo)
    if any(values.shape != source.node.shape for values in fields):
        fields = list(np.broadcast_arrays(*fields))
    src, dst, lo, hi, src_position, dst_position, *landing = (values.ravel() for values in fields)
    move = Move(stamped(op, caller()), src, dst, lo, hi, src_position, dst_position)
    if not landing:
        return move
    return move._replace(src_buffer=source.buffer, dst_buffer=to.buffer, dst_lo=landing[0])


def add(source: Group, to: Group) -> Move:
    """Each member of `source` sends its span to the matching member of `to`, which reduces it.

    If the groups come from `.input()`, `.output()` or `.scratch()`, the data lands at the start of
    the receiver's span. Otherwise it lands at the offset from which it was read.
    """
    return _move("add", source, to)


def copy(source: Group, to: Group) -> Move:
    """Each member of `source` overwrites its span on the matching member of `to`.

    If the groups come from `.input()`, `.output()` or `.scratch()`, the data lands at the start of
    the receiver's span. Otherwise it lands at the offset from which it was read.
    """
    return _move("copy", source, to)
