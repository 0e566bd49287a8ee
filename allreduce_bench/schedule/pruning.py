"""Derive another collective from an allreduce, by leaving out the transfers that it does not need.

An allreduce carries every rank's input to every rank. So it contains a broadcast from any root: the
transfers that first bring the root's data to each node. It also contains a reduce to any root: the
transfers on which the root's result depends. That reduce adds in the order of the allreduce, and so
gives the same bits. Both use only pairs of nodes that the allreduce uses.

For example, Rabenseifner's allreduce gives a binomial scatter followed by an all-gather, and a
reduce-scatter followed by a binomial gather.
"""

from collections.abc import Iterator

import numpy as np

from allreduce_bench.collectives import Kind
from allreduce_bench.errors import Unsupported
from allreduce_bench.schedule.addresses import SPACE
from allreduce_bench.schedule.steps import Ints, Mark, Move, Schedule, Step

MAX_TRANSFERS = 1 << 24  # in the allreduce


def pruned(allreduce: Schedule, kind: Kind, ranks: Ints, count: int) -> Iterator[Step]:
    """Yield the steps of the collective `kind` that the schedule `allreduce` contains.

    For example, a reduce keeps only the transfers on which the root's result depends. `kind` must
    leave every block at its place in the vector. If `kind` does not reduce, it must give every rank
    the whole vector. `ranks` has the nodes that take part, in ascending order.
    """
    blocks_of = kind.output_blocks if kind.reduces else kind.input_blocks
    blocks = [blocks_of(index, len(ranks)) for index in range(len(ranks))]
    length = count // kind.blocks(len(ranks))
    lo, hi = np.array([(own.start, own.stop) for own in blocks]).T * length
    spans = _Spans()
    spans.include(ranks, lo, hi)
    steps = _limited(allreduce, kind)
    yield from _needed_for(steps, spans) if kind.reduces else _first_arrivals(steps, spans)


def _first_arrivals(steps: Schedule, held: "_Spans") -> Iterator[Step]:
    """Yield `steps` with only the transfers that bring new data to a node, turned into copies.

    `held` starts as the spans that each node has as its input, and grows as the data spreads.
    """
    for step in steps:
        offers = [held.clipped(move, move.src) for move in step]
        copies = []
        for offer in filter(_has_transfers, offers):
            if _has_transfers(news := _disjoint(held.clipped(offer, offer.dst, outside=True))):
                held.include(news.dst, news.lo, news.hi)
                copies.append(news._replace(op="copy", marks=Mark.NONE))
        if copies:
            yield copies


def _needed_for(steps: Schedule, needed: "_Spans") -> Iterator[Step]:
    """Return `steps` with only the transfers on which the results depend.

    `needed` starts as the spans that are results. The search goes back from the last step, and adds
    to `needed` each span that a kept transfer reads.
    """
    kept = []
    for step in reversed(list(steps)):
        moves = list(filter(_has_transfers, (needed.clipped(move, move.dst) for move in step)))
        if moves:
            sent = zip(*((move.src, move.lo, move.hi) for move in moves))
            needed.include(*map(np.concatenate, sent))
            kept.append(moves)
    return reversed(kept)


def _limited(allreduce: Schedule, kind: Kind) -> Iterator[Step]:
    """Yield the steps of `allreduce`, and check that `kind` can be derived from them.

    Raise Unsupported if a move names its buffers, or if there are more than MAX_TRANSFERS
    transfers.
    """
    transfers = 0
    for each in allreduce:
        step = [each] if isinstance(each, Move) else list(each)
        if any(move.names_buffers for move in step):
            raise Unsupported(
                f"no {kind.title} can be derived from moves that name their buffers; declare it, "
                f"as in @algorithm(collectives=['allreduce', '{kind.name}'])"
            )
        if (transfers := transfers + sum(len(move.src) for move in step)) > MAX_TRANSFERS:
            raise Unsupported(
                f"a {kind.title} is derived only from an allreduce of up to {MAX_TRANSFERS:,} "
                "transfers; use fewer ranks, or an algorithm with fewer messages, such as halving"
            )
        yield step


def _has_transfers(move: Move) -> bool:
    return len(move.src) > 0


def _disjoint(move: Move) -> Move:
    """Return `move` with its spans shortened, so that no element reaches a node twice."""
    base = move.dst * SPACE
    order = np.argsort(base + move.lo, kind="stable")
    covered = np.zeros_like(base)  # where the earlier spans of the sorted order end
    covered[order[1:]] = np.maximum.accumulate((base + move.hi)[order])[:-1]
    lo = np.maximum(move.lo, covered - base)
    return move._replace(lo=lo).only(lo < move.hi)


class _Spans:
    """This class holds some spans of each node's vector.

    Element i of node n has the key n · SPACE + i. The spans are sorted ranges of keys, and no two
    of them overlap or touch.
    """

    def __init__(self) -> None:
        self._starts = self._ends = np.empty(0, np.int64)

    def include(self, node: Ints, lo: Ints, hi: Ints) -> None:
        """Add the elements [lo[i], hi[i]) of each node[i]."""
        starts = np.append(self._starts, (node * SPACE + lo)[hi > lo])
        ends = np.append(self._ends, (node * SPACE + hi)[hi > lo])
        starts.sort(kind="stable")
        ends.sort(kind="stable")
        gaps = np.flatnonzero(starts[1:] > ends[:-1])
        self._starts = np.append(starts[:1], starts[gaps + 1])
        self._ends = np.append(ends[gaps], ends[-1:])

    def clipped(self, move: Move, node: Ints, outside: bool = False) -> Move:
        """Return `move` with each transfer i cut down to the spans that are held for node[i].

        A transfer may be split or dropped. With `outside`, return the parts outside those spans
        instead.
        """
        starts, ends = self._starts, self._ends
        if outside:
            starts, ends = np.append(-1, ends), np.append(starts, np.iinfo(np.int64).max)
        base = node * SPACE
        first = np.searchsorted(ends, base + move.lo, "right")
        parts = (np.searchsorted(starts, base + move.hi) - first) * (move.hi > move.lo)
        row = np.repeat(np.arange(len(parts)), parts)
        span = np.arange(len(row)) + (first - np.cumsum(parts) + parts)[row]
        cut = move.only(row)
        return cut._replace(
            lo=np.maximum(cut.lo, starts[span] - base[row]),
            hi=np.minimum(cut.hi, ends[span] - base[row]),
        )
