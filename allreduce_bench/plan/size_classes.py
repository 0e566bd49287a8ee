"""Group vector lengths into size classes that share one plan, as the torch backend does.

The plan is made for the longest block of its class. The C core cuts each of its spans where a
shorter vector ends. A block is one rank's share of a reduce-scatter, an all-gather or an
all-to-all. In the other collectives it is the whole vector.
"""

from dataclasses import dataclass, replace

import numpy as np

from allreduce_bench.collectives import Kind
from allreduce_bench.errors import Unsupported
from allreduce_bench.schedule.addresses import SPACE, names_buffers
from allreduce_bench.schedule.lowering import Piece
from allreduce_bench.schedule.plan import Layout, Plan
from allreduce_bench.schedule.steps import Ints, Move, Schedule

# All in bytes.
_SMALLEST = 32
_FINER_ABOVE = 4 << 10  # larger classes also end halfway between two powers of two
_LARGEST_TILED = 8 << 20  # for a block, on the shared memory of one host
_LARGEST_SENT = 4 << 20  # for the vector, where the library carries it: that needs scratch
_ANY_LENGTH = 1 << 62
_ENDLESS = 1 << 40  # a number of passes that no vector reaches


@dataclass(frozen=True)
class SizeClass:
    """A size class covers blocks of `least` to `most` bytes with one plan, for `capacity` bytes.

    A block is one rank's share of a reduce-scatter, an all-gather or an all-to-all. In the other
    collectives it is the whole vector.
    """

    least: int
    capacity: int
    most: int

    @property
    def is_largest(self) -> bool:
        """Whether the class also serves blocks above its capacity, by repeating its plan."""
        return self.most > self.capacity

    def elements(self, kind: Kind, ranks: int, itemsize: int) -> int:
        """Return the length, in elements, of the vector for which this class is planned."""
        return self.capacity // itemsize * kind.blocks(ranks)

    def to_run(self, pieces: tuple[Piece, ...]) -> tuple[Piece, ...]:
        """Return the compiled `pieces` of this class's plan as they are to be run.

        The largest class runs only the first piece, and repeats it until the data ends.
        """
        return (pieces[0]._replace(passes=_ENDLESS),) if self.is_largest else pieces

    def passes_over(self, block: int, tiles: list[tuple[int, int]]) -> list[list[tuple[int, int]]]:
        """Return how much of each of the plan's `tiles` a call with `block` elements uses.

        Tiles and results are pairs of (elements per block, passes). For example, a block of 250
        uses the tile (100, 4) as [(100, 2), (50, 1)]: two whole passes, and a shorter one.
        """
        runs = []
        for length, passes in tiles:
            covered = block if self.is_largest else min(block, length * passes)
            whole, rest = divmod(covered, length)
            runs.append([run for run in ((length, whole), (rest, 1)) if all(run)])
            block -= covered
        return runs


EMPTY = SizeClass(0, 0, 0)


def planned_dtype(kind: Kind, dtype: str) -> str:
    """Return the data type to plan for: `dtype`, or bytes if the collective does not reduce."""
    return dtype if kind.reduces else "uint8"


def class_of(block: int, kind: Kind, ranks: int, is_tiled: bool) -> SizeClass:
    """Return the class of a block of 1 byte or more. `is_tiled` means shared memory on one host."""
    blocks = kind.blocks(ranks)
    largest = _LARGEST_TILED if is_tiled else _bounds(_LARGEST_SENT // blocks)[1]
    least, capacity = _bounds(min(block, largest))
    return SizeClass(least, capacity, _ANY_LENGTH if capacity == largest else capacity)


def _bounds(block: int) -> tuple[int, int]:
    """Return the smallest and largest bytes of the class that holds `block` bytes."""
    power = 1 << (block - 1).bit_length()
    if power <= _SMALLEST:
        return 1, _SMALLEST
    half, three_quarters = power // 2, power // 4 * 3
    if power <= _FINER_ABOVE:
        return half + 1, power
    if block <= three_quarters:
        return half + 1, three_quarters
    return three_quarters + 1, power


def require_shortenable(plan: Plan, block: int) -> None:
    """Raise Unsupported unless a plan for blocks of `block` elements can also run shorter blocks.

    A schedule on one vector always can. If the moves name their buffers, there are two conditions.
    Every element must keep its offset within a block, even in scratch. And the collective must
    never run in place, because a size class uses the same instructions for calls in place and out
    of place.
    """
    start = plan.schedules[0]
    if not names_buffers(start()):
        return
    moves = (move for step in start() for move in step)
    shifts = (
        (move.dst_lo - move.lo)[move.hi > move.lo] for move in moves if move.dst_lo is not None
    )
    if plan.collective.has_in_place or any((shift % block).any() for shift in shifts):
        raise Unsupported(f"{plan.name} must be planned for each length, so it has no size classes")


def cut_plan(plan: Plan, block: int, kept: int) -> Plan:
    """Return a plan for blocks of `block` elements, cut down to the first `kept` of each.

    The result is for counting and simulating. It has no layout, so it cannot be run.
    """
    (start,) = plan.schedules

    def cut(move: Move, layout: Layout | None) -> Move:
        lo, hi = (kept_before(ends, layout, block, kept) for ends in (move.lo, move.hi))
        landing = None if move.dst_lo is None else kept_before(move.dst_lo, layout, block, kept)
        return move._replace(lo=lo, hi=hi, dst_lo=landing)

    def schedule() -> Schedule:
        layout = plan.layout(0)
        for step in start():
            yield [cut(move, layout) for move in step]

    return replace(plan, schedules=(schedule,), layouts=())


def kept_before(positions: Ints, layout: Layout | None, block: int, kept: int) -> Ints:
    """Return where `positions` lie after each block is shortened from `block` to `kept`."""
    if layout is None:
        positions = positions % SPACE  # turn an address into an offset within its buffer
        return positions // block * kept + np.minimum(positions % block, kept)
    starts = layout.edges[:-1]
    in_piece = np.clip(kept - layout.at[: len(starts)] % block, 0, np.diff(layout.edges))
    piece = np.searchsorted(starts, positions, side="right") - 1
    earlier = np.cumsum(in_piece) - in_piece
    return earlier[piece] + np.minimum(positions - starts[piece], in_piece[piece])
