"""From a schedule to one node's program: what it sends, receives and combines at each step."""

import zlib
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.errors import Unsupported
from allreduce_bench.schedule.plan import Layout
from allreduce_bench.schedule.steps import Ints, Move, Schedule

OWN = -1
MAX_OWN_TRANSFERS = 5_000_000


class Transfer(NamedTuple):
    """One line of a node's table."""

    step: int
    lane: int
    is_copy: int
    src: int
    dst: int
    lo: int
    hi: int
    src_position: int
    dst_position: int


class Message(NamedTuple):
    peer: int
    lo: int
    hi: int


class Fold(NamedTuple):
    """[lo, hi) becomes the reduction of `sources`, in order: indices of receives, or OWN."""

    lo: int
    hi: int
    sources: tuple[int, ...]


class Stage(NamedTuple):
    """A node's part in one step of one lane. Both ends list a pair's messages in one order."""

    step: int
    lane: int
    sends: tuple[Message, ...]
    receives: tuple[Message, ...]
    folds: tuple[Fold, ...]


class Piece(NamedTuple):
    """A node's transfers in a plan for `length` elements, run over `passes` such tiles."""

    table: Ints
    length: int
    passes: int = 1
    layout: Layout | None = None


Program = tuple[Stage, ...]
_NONE = np.empty((0, len(Transfer._fields)), dtype=np.int64)


def _rows(number: int, move: Move, chosen: NDArray[np.bool_]) -> Ints:
    index = np.flatnonzero(chosen & (move.hi > move.lo))
    rows = np.empty((len(index), len(Transfer._fields)), dtype=np.int64)
    rows[:, :3] = number, move.lane, move.op == "copy"
    for column, values in enumerate(move[1:7], 3):
        rows[:, column] = values[index]
    return rows


def split(schedule: Schedule, nodes: int) -> list[Ints]:
    """For each node, the table of the transfers that it sends or receives, in step order."""
    steps = enumerate(schedule)
    parts = [_rows(n, move, np.array(True)) for n, step in steps for move in step]
    table = np.concatenate([_NONE, *parts])
    ends = table[:, 3:5].copy()
    ends[ends[:, 0] == ends[:, 1], 1] = nodes  # a transfer to oneself is listed once
    order = np.argsort(ends.ravel(), kind="stable")
    starts = np.searchsorted(ends.ravel()[order], np.arange(nodes + 1))
    return [table[order[a:b] // 2] for a, b in pairwise(starts)]


def own_transfers(schedule: Schedule, node: int, digest: int = 0) -> tuple[Ints, int]:
    """One node's table, as the schedule streams by, and `digest` extended by all transfers."""
    parts, count = [_NONE], 0
    for number, step in enumerate(schedule):
        for move in step:
            digest = zlib.crc32(f"{number} {move.lane} {move.op}".encode(), digest)
            for values in move[1:7]:
                digest = zlib.crc32(np.ascontiguousarray(values, np.int64).data, digest)
            if len(rows := _rows(number, move, (move.src == node) | (move.dst == node))):
                parts.append(rows)
                if (count := count + len(rows)) > MAX_OWN_TRANSFERS:
                    raise Unsupported(
                        f"node {node} takes part in more than {MAX_OWN_TRANSFERS:,} transfers, "
                        "the limit for one call; use fewer chunks, or `arb sim`"
                    )
    return np.concatenate(parts), digest


def lower(table: Ints, node: int, helper: bool = False, longest: int = 1 << 62) -> Program:
    """The program of `node`, in (step, lane) order, with no message above `longest` elements."""
    stages = []
    transfers = sorted(map(Transfer._make, table.tolist()))
    for (step, lane), group in groupby(transfers, key=lambda transfer: transfer[:2]):
        mine = list(group)
        incoming = [t for t in mine if t.dst == node]
        sends = _messages((Message(t.dst, t.lo, t.hi) for t in mine if t.dst != node), longest)
        arriving = (Message(t.src, t.lo, t.hi) for t in incoming if t.src != node)
        receives = _messages(arriving, longest)
        folds = tuple(_folds(incoming, receives, helper))
        stages.append(Stage(step, lane, sends, receives, folds))
    return tuple(stages)


def _messages(spans: Iterable[Message], longest: int) -> tuple[Message, ...]:
    """Spans for one peer that touch travel as one message, which needs no packing."""
    merged: list[Message] = []
    for span in sorted(spans):
        if merged and merged[-1].peer == span.peer and span.lo == merged[-1].hi:
            merged[-1] = merged[-1]._replace(hi=span.hi)
        else:
            merged.append(span)
    return tuple(
        Message(peer, start, min(start + longest, hi))
        for peer, lo, hi in merged
        for start in range(lo, hi, longest)
    )


def _folds(incoming: list[Transfer], receives: tuple[Message, ...], helper: bool) -> Iterator[Fold]:
    spans: list[Transfer | Message] = [*incoming, *receives]
    edges = sorted({edge for span in spans for edge in (span.lo, span.hi)})

    def pieces(span: Transfer | Message) -> range:
        return range(bisect_left(edges, span.lo), bisect_left(edges, span.hi))

    carriers: dict[tuple[int, int], list[int]] = {}
    for index, message in enumerate(receives):
        for piece in pieces(message):
            carriers.setdefault((message.peer, piece), []).append(index)
    arrivals: dict[int, list[Transfer]] = {}
    for transfer in incoming:
        for piece in pieces(transfer):
            arrivals.setdefault(piece, []).append(transfer)

    last = None
    for piece, meeting in sorted(arrivals.items()):
        values = [
            (t.src_position, OWN if t.src == t.dst else carriers[t.src, piece].pop())
            for t in meeting
        ]
        if not helper and not any(t.is_copy for t in meeting):
            values.append((meeting[0].dst_position, OWN))
        fold = Fold(edges[piece], edges[piece + 1], tuple(source for _, source in sorted(values)))
        if last and (last.hi, last.sources) == (fold.lo, fold.sources):
            fold = fold._replace(lo=last.lo)
        elif last:
            yield last
        last = fold
    if last:
        yield last
