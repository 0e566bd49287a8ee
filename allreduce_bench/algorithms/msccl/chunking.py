"""Restate a schedule in equal chunks, which are the only unit that MSCCL's XML has."""

import numpy as np

from allreduce_bench.errors import Unsupported
from allreduce_bench.schedule.plan import Layout
from allreduce_bench.schedule.replay import runs
from allreduce_bench.schedule.steps import Ints, Move

MAX_CHUNKS = 32_767  # the MSCCL runtime keeps an offset in 16 bits
# A chunk's boundary may miss the end of a span by this many elements. Each time that an algorithm
# cuts a span into parts, rounding moves an end by less than one element.
_MOST_ROUNDING = 4


def in_chunks(
    steps: list[list[Move]], layout: Layout | None, block: int, blocks: int
) -> tuple[list[list[Move]], int]:
    """Return `steps` with their offsets in chunks, and the number of chunks in one block.

    The vector has `blocks` blocks of `block` elements. The chunks are as large as they can be. If
    there is a `layout`, the offsets are first mapped to those of the caller's vector.
    """
    if layout:
        steps = [[_laid_out(move, layout) for move in step] for step in steps]
    ends = [np.zeros(1, np.int64)]
    for move in (move for step in steps for move in step):
        ends += [move.lo, move.hi]
        if move.dst_lo is not None:
            ends += [move.dst_lo, move.dst_lo + move.hi - move.lo]
    width = _fewest_chunks(np.unique(np.concatenate(ends) % block), block, MAX_CHUNKS // blocks)

    def scaled(move: Move) -> Move:
        landing = None if move.dst_lo is None else _nearest(move.dst_lo, block, width)
        lo, hi = (_nearest(end, block, width) for end in (move.lo, move.hi))
        return move._replace(lo=lo, hi=hi, dst_lo=landing)

    return [list(map(scaled, step)) for step in steps], width


def _laid_out(move: Move, layout: Layout) -> Move:
    """Return `move` with its offsets mapped by `layout` to offsets in the caller's vector.

    A transfer is split wherever its span is not contiguous in that vector.
    """
    first = np.searchsorted(layout.edges, move.lo, "right") - 1
    counts = np.searchsorted(layout.edges, move.hi) - first
    parts, piece = move.only(np.repeat(np.arange(len(first)), counts)), runs(first, counts)
    start, shift = layout.edges[piece], layout.at[piece] - layout.edges[piece]
    lo, hi = np.maximum(parts.lo, start), np.minimum(parts.hi, layout.edges[piece + 1])
    return parts._replace(lo=lo + shift, hi=hi + shift)


def _nearest(elements: Ints, block: int, width: int) -> Ints:
    """Return the chunk boundary nearest to each of `elements`, if a block has `width` chunks."""
    return (2 * elements * width + block) // (2 * block)


def _fewest_chunks(cuts: Ints, block: int, most: int) -> int:
    """Return into how few equal chunks a block can be cut, with a boundary at each of `cuts`.

    A block has `block` elements. If the chunks are long, a boundary may miss its cut by a few
    elements, which rounding explains. Raise Unsupported if more than `most` chunks are needed.
    """
    widths = np.arange(1, min(block, most) + 1)
    for cut in cuts:
        missed = np.abs(_nearest(cut, block, widths) * block / widths - cut)  # type: ignore[arg-type]
        widths = widths[missed <= np.minimum(_MOST_ROUNDING, block / widths / 16)]
        if not len(widths):
            raise Unsupported(
                f"its pieces are not made of {most:,} or fewer equal chunks of a block; give "
                "--sizes a size that its pieces divide evenly, or a small one"
            )
    return int(widths[0])
