"""Turn a schedule into one node's program: what the node sends, receives and reduces in each step.

This is called lowering, as in a compiler.
"""

import zlib
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, pairwise
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.errors import Unsupported
from allreduce_bench.schedule.addresses import SPACE, address, ends_of, names_buffers
from allreduce_bench.schedule.plan import Layout
from allreduce_bench.schedule.steps import Ints, Mark, Move, Schedule

OWN = -1  # among a fold's sources, the node's own value
MAX_OWN_TRANSFERS = 5_000_000


class Transfer(NamedTuple):
    """A transfer sends the addresses [lo, hi) from `src` to `dst`; see addresses.py.

    An address is a buffer and an offset in it, as one number. These fields are the columns of a
    node's table, which lists all that the node sends or receives.
    """

    step: int
    lane: int
    is_copy: int
    src: int
    dst: int
    lo: int
    hi: int
    src_position: int
    dst_position: int
    marks: int = 0
    # How many ranks' inputs are summed in the value that arrives, and in the receiver's own value.
    # Only an average of floats needs these counts, and terms.py fills them in.
    terms: int = 1
    own_terms: int = 1
    shift: int = 0  # the address at which the data lands, minus `lo`


class Message(NamedTuple):
    """A message carries the addresses [lo, hi) of this node's memory to or from one peer."""

    peer: int
    lo: int
    hi: int
    wide: bool = False  # its elements are partial sums, which take twice the bytes
    shift: int = 0  # the message's address on the receiver, minus its address on the sender


class Fold(NamedTuple):
    """A fold is one local reduction: it combines its `sources`, in order, into addresses [lo, hi).

    Each source is OWN, for the node's own data, or an index into the `receives` of the fold's
    Stage. A fold with one source is a copy.
    """

    lo: int
    hi: int
    sources: tuple[int, ...]
    in_tree: bool = False  # reduce in a binary tree, not from left to right; see order.py
    wide: bool = False  # the result is a partial sum, which takes twice the bytes
    # How many ranks' inputs each source holds. This is empty if each source holds one input, or if
    # the inputs were not counted.
    terms: tuple[int, ...] = ()
    # Source i, if it is OWN, is read at the address lo + shifts[i]. This is empty if every OWN
    # source is read at `lo`.
    shifts: tuple[int, ...] = ()

    @property
    def is_local(self) -> bool:
        """Whether the fold reads no message."""
        return max(self.sources) == OWN

    @property
    def spans(self) -> list[Message]:
        """The spans of the node's own memory that the fold reads or writes."""
        return [Message(OWN, self.lo + shift, self.hi + shift) for shift in {0, *self.shifts}]


class Stage(NamedTuple):
    """A stage is a node's part in one step of one lane.

    A sender and a receiver list the messages between them in the same order.
    """

    step: int
    lane: int
    sends: tuple[Message, ...]
    receives: tuple[Message, ...]
    folds: tuple[Fold, ...]


class Piece(NamedTuple):
    """A piece holds one node's transfers for a tile: a part of the vector with `length` elements.

    The same transfers run `passes` times, on one tile after another. A vector that is not cut into
    tiles has one piece with one pass.
    """

    table: Ints
    length: int
    passes: int = 1
    layout: Layout | None = None
    schedule: Callable[[], Schedule] | None = None  # all nodes' steps, for an average of floats
    helpers: tuple[int, ...] = ()  # the nodes that bring no input

    @property
    def names_buffers(self) -> bool:
        """Whether the moves of the piece's schedule name their buffers."""
        if len(self.table):
            return Transfer(*self.table[0]).lo >= SPACE
        return self.schedule is not None and names_buffers(self.schedule())


Program = tuple[Stage, ...]
_Span = TypeVar("_Span", Message, Transfer)
_NONE = np.empty((0, len(Transfer._fields)), dtype=np.int64)


def _rows(number: int, move: Move, chosen: NDArray[np.bool_]) -> Ints:
    """Return the table rows for the `chosen` transfers of a move in step `number`."""
    index = np.flatnonzero(chosen & (move.hi > move.lo))
    rows = np.empty((len(index), len(Transfer._fields)), dtype=np.int64)
    rows[:, :3] = number, move.lane, move.op == "copy"
    for column, values in enumerate(move[1:7], 3):
        rows[:, column] = values[index]
    rows[:, 9:] = move.marks.value, 1, 1, 0
    if move.names_buffers:
        read, written = ends_of(move)
        rows[:, 5:7] += address(move.src_buffer)
        rows[:, -1] = (written - read)[index]
    return rows


def split(schedule: Schedule, nodes: int) -> list[Ints]:
    """Return each node's table of the transfers that it sends or receives, in step order."""
    steps = enumerate(schedule)
    parts = [_rows(n, move, np.array(True)) for n, step in steps for move in step]
    table = np.concatenate([_NONE, *parts])
    ends = table[:, 3:5].copy()
    ends[ends[:, 0] == ends[:, 1], 1] = nodes  # a transfer to oneself is listed once
    order = np.argsort(ends.ravel(), kind="stable")
    starts = np.searchsorted(ends.ravel()[order], np.arange(nodes + 1))
    return [table[order[a:b] // 2] for a, b in pairwise(starts)]


def own_transfers(schedule: Schedule, node: int, digest: int = 0) -> tuple[Ints, int]:
    """Return the table of one node, and the checksum `digest` extended by all transfers.

    The schedule is read step by step, so other nodes' transfers are never all in memory.
    """
    parts, count = [_NONE], 0
    for number, step in enumerate(schedule):
        for move in step:
            heading = f"{number} {move.lane} {move.op} {move.marks.value}"
            columns = move[1:7] + ends_of(move) if move.names_buffers else move[1:7]
            digest = zlib.crc32(heading.encode(), digest)
            for values in columns:
                digest = zlib.crc32(np.ascontiguousarray(values, np.int64).data, digest)
            if len(rows := _rows(number, move, (move.src == node) | (move.dst == node))):
                parts.append(rows)
                if (count := count + len(rows)) > MAX_OWN_TRANSFERS:
                    raise Unsupported(
                        f"node {node} takes part in more than {MAX_OWN_TRANSFERS:,} transfers, "
                        "the limit for one call; use fewer chunks, or `arb sim`"
                    )
    return np.concatenate(parts), digest


def lower(
    table: Ints, node: int, helper: bool = False, longest: int = 1 << 62, widens: bool = False
) -> Program:
    """Return the program of `node`: its stages in (step, lane) order, made from its transfers.

    `helper` says that the node has no input of its own. A message that would take more memory than
    `longest` elements is split. If `widens` is set, the values that the schedule marks as partial
    sums take twice the memory of an element.
    """
    stages = []
    transfers = sorted(map(Transfer._make, table.tolist()))
    wide = Mark.PARTIAL.value if widens else 0
    for (step, lane), group in groupby(transfers, key=lambda transfer: transfer[:2]):
        mine = list(group)
        incoming = [t for t in mine if t.dst == node]
        leaving = (_message(t, t.dst, wide) for t in mine if t.dst != node)
        arriving = (_message(t, t.src, wide) for t in mine if t.src != node)
        # Both ends cut and order their messages by the sender's addresses, so that they agree.
        sends = _messages(leaving, longest)
        receives = tuple(map(_landed, _messages(arriving, longest)))
        folds = tuple(_folds(list(map(_landed, incoming)), receives, helper, widens))
        stages.append(Stage(step, lane, sends, receives, folds))
    return tuple(stages)


def _message(transfer: Transfer, peer: int, wide_marks: int) -> Message:
    return Message(peer, transfer.lo, transfer.hi, transfer.marks & wide_marks > 0, transfer.shift)


def _landed(span: _Span) -> _Span:
    """Return a message or a transfer with the receiver's addresses in place of the sender's."""
    if not span.shift:
        return span
    return span._replace(lo=span.lo + span.shift, hi=span.hi + span.shift)


def _messages(spans: Iterable[Message], longest: int) -> tuple[Message, ...]:
    """Return the messages for `spans`, with adjacent spans for the same peer merged.

    A message that would take more memory than `longest` elements is split. The result must not
    depend on where the spans are cut, because in an average the receiver cuts them more finely.
    """
    merged: list[Message] = []
    for span in sorted(spans, key=lambda span: (span.peer, span.shift, span)):
        last = merged[-1] if merged else None
        if last and (last.peer, last.hi, last[3:]) == (span.peer, span.lo, span[3:]):
            merged[-1] = last._replace(hi=span.hi)
        else:
            merged.append(span)
    messages: list[Message] = []
    for peer, lo, hi, wide, shift in merged:
        most = longest // 2 if wide else longest
        messages += (
            Message(peer, at, min(at + most, hi), wide, shift) for at in range(lo, hi, most)
        )
    return tuple(messages)


def _folds(
    incoming: list[Transfer], receives: tuple[Message, ...], helper: bool, widens: bool
) -> Iterator[Fold]:
    """Yield the local reductions that combine a stage's incoming transfers, in buffer order.

    Adjacent folds that have the same sources are merged.
    """
    spans: list[Transfer | Message] = [*incoming, *receives]
    edges = sorted({edge for span in spans for edge in (span.lo, span.hi)})

    def pieces(span: Transfer | Message) -> range:
        return range(bisect_left(edges, span.lo), bisect_left(edges, span.hi))

    # For each (peer, shift, piece), the indices of the receives that bring that piece.
    carriers: dict[tuple[int, int, int], list[int]] = {}
    for index, message in enumerate(receives):
        for piece in pieces(message):
            carriers.setdefault((message.peer, message.shift, piece), []).append(index)
    arrivals: dict[int, list[Transfer]] = {}
    for transfer in incoming:
        for piece in pieces(transfer):
            arrivals.setdefault(piece, []).append(transfer)

    last = None
    for piece, meeting in sorted(arrivals.items()):
        values = []
        for t in meeting:
            source = OWN if t.src == t.dst else carriers[t.src, t.shift, piece].pop()
            values.append((t.src_position, t.src, -t.shift, source, t.terms))
        if not helper and not any(t.is_copy for t in meeting):
            values.append((meeting[0].dst_position, OWN, 0, OWN, meeting[0].own_terms))
        _, _, offsets, sources, terms = zip(*sorted(values))
        shifts = tuple(offset if each == OWN else 0 for offset, each in zip(offsets, sources))
        marks = Mark(meeting[0].marks)
        fold = Fold(
            edges[piece],
            edges[piece + 1],
            sources,
            in_tree=Mark.TREE in marks,
            wide=widens and Mark.UNFINISHED in marks,
            terms=terms if max(terms) > 1 else (),
            shifts=shifts if any(shifts) else (),
        )
        if last and last.hi == fold.lo and last[2:] == fold[2:]:
            fold = fold._replace(lo=last.lo)
        elif last:
            yield last
        last = fold
    if last:
        yield last
