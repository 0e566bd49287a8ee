"""A mix of trees that fits the network as it really is, with any rates, damage and placement.

Each tree reduces an equal slice of the vector to its root, and broadcasts the result. packing.py
chooses trees that share the links well, and timetable.py says when each chunk crosses each edge.
Several lanes follow the timetable, each on a part of the vector, so that one lane keeps a link busy
while another waits for a message or adds it. In a broadcast or a reduce, all trees have the call's
root as their root, and the data passes through them in one direction only.

Source: packed spanning trees (Nash-Williams, Tutte); for the reduce-scatter and the all-gather,
ForestColl (Zhao et al., arXiv:2402.06787); for the broadcast and the reduce, Edmonds. The search
and the timetable are ours. Restrictions: at most 256 ranks.
Cost: without helpers, the ranks send 2M(p−1) in all in an allreduce, and M(p−1) otherwise. For long
vectors the time nears that of the busiest link, which is within a few percent of the best that any
mix of trees allows.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Annotated, NamedTuple

import numpy as np

from allreduce_bench.algorithms.shared.context import Context, algorithm, planned, within
from allreduce_bench.algorithms.shared.timetable import Timetable, timetable
from allreduce_bench.collectives import Kind
from allreduce_bench.collectives.kind import Rooted
from allreduce_bench.errors import Unsupported
from allreduce_bench.model.emulation import FabricCosts
from allreduce_bench.model.simulate import simulate
from allreduce_bench.schedule.combinators import parallel
from allreduce_bench.schedule.halves import Halves
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Group, Ints, Pattern, Schedule, add, copy
from allreduce_bench.topology.packing import Direction
from allreduce_bench.topology.packings import Packings, packings

MAX_RANKS = 256
# On a larger built-in layout that is intact, `auto` mostly leaves `forest` out.
MAX_REGULAR_RANKS = 32
MAX_TREES = 1024
MAX_TRANSFERS = 1 << 20  # in the timetable that one lane follows
_MOST_DEFAULT_TRANSFERS = 1 << 17
_OVERHEADS_PER_CHUNK = 8  # a lane gets a chunk for each so many α_r that the bound allows
_FIRST_CHUNKS = 256  # a lane gets more chunks than this only if they leave links too idle
_IDLE_ENOUGH = 0.03  # the share of the steps for which the busiest link may be idle
_LATENCIES = 4  # below a bound of so many message latencies, the links' bandwidth matters little
_NEAR_BOUND = 1.02
_PRICE_OF_FEWER_MESSAGES = 1.05  # times the predicted time, for half as many on strained cores


class _Shape(NamedTuple):
    """A shape holds the three parameters of one `forest` plan."""

    trees: int
    chunks: int  # for each tree and lane
    lanes: int


@algorithm(collectives=["allreduce", "broadcast", "reduce"])
def forest(
    group: Group,
    context: Context,
    trees: Annotated[int, within(1, MAX_TREES)] | None = None,
    chunks: Annotated[int, within(1, 256)] | None = None,
    lanes: Annotated[int, within(1, 8)] | None = None,
    helpers: bool = True,
) -> Plan:
    """The best mix of trees for the network as it really is: any rates, damage or placement."""
    topology, kind = context.topology, context.collective
    if len(group) > MAX_RANKS or len(topology.helpers) > MAX_RANKS:
        raise Unsupported(
            f"forest plans for up to {MAX_RANKS} ranks and as many helpers, and {topology.name} "
            "has more; use hring or tree"
        )
    helpers = helpers and context.has_helpers
    root = kind.root if isinstance(kind, Rooted) else None
    found = packings(topology, Direction(kind.reduces, kind.is_replicated, root), helpers)
    if trees and trees % found.unit:
        raise Unsupported(
            f"in the {kind.title}, each of the {found.unit} ranks is the root of equally many "
            f"trees; give forest:trees a multiple of {found.unit}"
        )
    seconds = found.bound * context.size(group)
    # A step should last for two latencies. Powers of two let most sizes share their timetables.
    most_steps = _power_of_two(seconds / (2 * context.costs.latency or math.ulp(1)), 1 << 10)
    affordable = seconds / (_OVERHEADS_PER_CHUNK * context.overhead or math.ulp(1))
    affordable *= 2 / _halves(kind)  # a chunk that goes one way needs half as many messages

    def plan(shape: _Shape) -> Plan:
        table = _timetable(found, shape.trees, shape.chunks, most_steps)
        pattern = _pattern(table, found.packer.overlay.members, kind)
        name = f"forest:trees={shape.trees},chunks={shape.chunks},lanes={shape.lanes}"
        return context.fitted(planned(name, parallel([pattern] * shape.lanes), group), group)

    shapes = _shapes(found, min(affordable, group.count), most_steps, trees, chunks)
    wanted = dict.fromkeys(shape._replace(lanes=lanes or shape.lanes) for shape in shapes)
    plans = [plan(shape) for shape in wanted]
    best = context.fastest_fitted(plans)
    shape = next(shape for shape, each in zip(wanted, plans) if each is best)
    if chunks or shape.chunks == 1 or not _strains_the_cores(shape, len(group), seconds, context):
        return best
    lighter = plan(shape._replace(chunks=shape.chunks // 2))
    limit = _PRICE_OF_FEWER_MESSAGES * simulate(best, topology, context.itemsize)
    return lighter if simulate(lighter, topology, context.itemsize) <= limit else best


def _strains_the_cores(shape: _Shape, ranks: int, bound: float, context: Context) -> bool:
    """Return whether the messages would keep the emulated fabric's cores busy for half the `bound`.

    All ranks share those cores. The model takes them for free until they are fully used, but real
    ranks begin to wait for them much sooner.
    """
    if not isinstance(costs := context.costs, FabricCosts):
        return False
    messages = math.prod(shape) * _halves(context.collective) * (ranks - 1)
    return messages * costs.overhead / costs.cores > bound / 2


def may_beat(seconds: float, group: Group, context: Context) -> bool:
    """Return whether `forest` is worth planning when the best other plan takes `seconds`.

    The answer is no on a plain crossbar or a large built-in topology, for which the other
    algorithms were made. The exception is a broadcast or a reduce on a built-in topology whose
    ranks have several links each. The answer is also no for fewer than 3 or more than MAX_RANKS
    ranks, where link bandwidth does not decide the time, or where `seconds` is already close to the
    bound.
    """
    topology, costs = context.topology, context.costs
    if topology.crossbar:  # neither dead ranks nor the placement make its ports differ
        is_ordinary = topology.has_built_rates and not topology.dead_links
    else:
        is_ordinary = topology.regular and not topology.slots and len(group) > MAX_REGULAR_RANKS
        if isinstance(context.collective, Rooted):
            # Where a rank has several links, one chain or tree would leave most of them idle.
            is_ordinary &= np.count_nonzero(topology.links == 0) == 1
    if is_ordinary or costs.by_cores or not 2 < len(group) <= MAX_RANKS:
        return False
    bound = context.collective.bound(topology, context.size(group))
    return bound > _LATENCIES * (costs.latency + costs.overhead) and seconds > _NEAR_BOUND * bound


def _shapes(
    found: Packings, affordable: float, most_steps: int, trees: int | None, chunks: int | None
) -> Iterator[_Shape]:
    """Yield the combinations of trees, chunks and lanes that are worth simulating.

    `affordable` is about how many chunks one lane can send, over all trees, before the overhead of
    messages matters. `trees` and `chunks` are the user's choices, or None.
    """
    per_chunk = len(found.packer.overlay.members)  # transfers, at most
    if found.packer.only_root is None:
        per_chunk *= 2
    most = _MOST_DEFAULT_TRANSFERS // per_chunk

    def shape(total: float, lanes: int) -> _Shape:
        count = trees or found.best_count(int(total / (chunks or 1)))
        each = chunks or _power_of_two(total / count, most)
        if count * each * per_chunk > MAX_TRANSFERS:
            raise Unsupported(
                f"forest is limited to {MAX_TRANSFERS // per_chunk:,} trees times chunks on so "
                f"many ranks, and this is {count * each:,}; use fewer"
            )
        return _Shape(count, each, lanes)

    if affordable >= 2 * _FIRST_CHUNKS:
        first = shape(_FIRST_CHUNKS, 3)
        idle = _timetable(found, first.trees, first.chunks, most_steps).idle_share
        # The links are idle for about the same number of steps, however many chunks there are.
        needed = first.trees * first.chunks * idle / (1 - idle) / _IDLE_ENOUGH
        total = max(min(1.5 * needed, affordable, most), _FIRST_CHUNKS)
        yield shape(total, 3)
        if total > affordable / 2:  # so many messages that their cost matters
            yield shape(total, 2)
    elif affordable >= 4:
        yield from (shape(affordable, 3), shape(affordable, 2), shape(2 * affordable, 2))
    else:
        yield shape(2 * affordable, 1)


def _halves(kind: Kind) -> int:
    """Return how often each chunk passes through its tree: 2 if both up and down, or else 1."""
    return kind.reduces + kind.is_replicated


def _power_of_two(limit: float, most: int) -> int:
    """Return the largest power of two that is at most `limit` and `most`, or else 1."""
    return 1 << max(0, int(min(limit, most)).bit_length() - 1)


@lru_cache(maxsize=16)
def _timetable(found: Packings, trees: int, chunks: int, most_steps: int) -> Timetable:
    return timetable(found.packer, found.trees(trees), chunks, most_steps)


def _pattern(table: Timetable, nodes: Ints, kind: Kind) -> Pattern:
    """Return the pattern that makes the transfers in `table`. Member i runs on `nodes[i]`."""

    def run(group: Group) -> Schedule:
        lo, size = int(group.lo[0]), group.count
        edges = lo + size * np.arange(table.chunks + 1) // table.chunks
        ends = np.flatnonzero(np.diff(table.step)) + 1
        for rows in filter(len, np.split(np.arange(len(table.step)), ends)):
            moves = []
            for is_copy, move in enumerate((add, copy)):
                if len(own := rows[table.is_copy[rows] == is_copy]):
                    span = edges[table.chunk[own]], edges[table.chunk[own] + 1]
                    src, dst = table.src[own], table.dst[own]
                    moves.append(move(Group(nodes[src], src, *span), Group(nodes[dst], dst, *span)))
            yield moves

    if not kind.in_blocks:
        return run
    # The table holds the one half that the case needs. Rank i is the root of shard i's trees.
    return Halves(run, run, run, lambda group: [[copy(group.shard(), to=group.shard())]])
