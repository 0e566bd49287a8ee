"""`Kind`, the base class that says what a collective's definition must hold.

A call works on a vector of `count` elements, which is cut into blocks. In an all-gather, for
example, there is one block for each rank. In an allreduce, the whole vector is one block. A rank's
input and its output each hold some consecutive blocks, or none. The definition says which blocks
these are, and where each block of each output comes from.

Here a rank is always given by its index among the ranks that take part, from 0 to `ranks` − 1.
"""

from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from allreduce_bench.errors import Unsupported
from allreduce_bench.topology.bounds import NO_BOTTLENECK, Bottleneck
from allreduce_bench.topology.graph import Topology
from allreduce_bench.topology.routing import Ints
from allreduce_bench.topology.unicast import Shares, inflow_bottleneck, unicast_bottleneck

EVERY = -1  # as `Source.rank`, this means the reduction of all ranks' inputs
_MOST_BOUNDED_BLOCKS = 1 << 20  # the default bound looks at no more output blocks than this


class LostRoot(Unsupported):
    """The root of a call has died, so no algorithm can make the call."""


class Source(NamedTuple):
    """A source says that a block of an output is block number `block` of the input of `rank`.

    The fields are numbers, or arrays that describe many blocks at once.
    """

    rank: Any
    block: Any


class Deliveries(NamedTuple):
    """These arrays say where each block of each rank's output lies, and where its data comes from.

    Each array has one entry for each block.
    """

    rank: Ints
    lo: Ints  # the block is the elements [lo, hi) of that rank's output
    hi: Ints
    source: Ints  # the rank whose input it must hold, or EVERY
    element: Ints  # where the block starts in that input


@dataclass(frozen=True)
class Kind:
    """A kind of collective. The fields of a subclass are a call's parameters, such as its root."""

    name: ClassVar[str]  # as written in flags and result rows
    title: ClassVar[str]  # as written in sentences
    aliases: ClassVar[tuple[str, ...]] = ()  # other spellings of `name`
    reduces: ClassVar[bool] = False  # whether each output block is a reduction over all ranks
    in_blocks: ClassVar[bool] = False  # whether the vector has a block for each rank, or only one
    is_replicated: ClassVar[bool] = False  # whether all ranks get the same output
    has_in_place: ClassVar[bool] = True  # whether the input and the output may share their memory
    has_data: ClassVar[bool] = True  # whether the caller passes any data; false for a barrier

    # A subclass defines its collective by overriding the following methods.

    def input_blocks(self, rank: int, ranks: int) -> range:
        """Return the numbers of the blocks that the input of `rank` holds: by default, all."""
        return range(self.blocks(ranks))

    def output_blocks(self, rank: int, ranks: int) -> range:
        """Return the numbers of the blocks that the output of `rank` holds: by default, all."""
        return range(self.blocks(ranks))

    def source(self, rank: Any, block: Any, ranks: int) -> Source:
        """Return where block number `block` of the output of `rank` comes from.

        The checker proves schedules against this answer, and validation computes the expected
        result from it. `rank` and `block` may be arrays.
        """
        raise NotImplementedError

    def busbw_factor(self, ranks: Any) -> Any:
        """Return busbw divided by algbw, as nccl-tests defines it. `ranks` may be an array."""
        return ranks / ranks

    def bottleneck(self, topology: Topology) -> Bottleneck:
        """Return the links that limit a call among the live ranks, and the bound that they give.

        The default bound is derived from the method `source`. Each rank must receive the blocks
        that it lacks. And if nothing is reduced, each block must travel to at least one of the
        ranks that need it.
        """
        if self not in (known := topology.other_bottlenecks):
            known[self] = self._bottleneck_of_sources(topology)
        return known[self]

    def on(self, topology: Topology) -> Self:
        """Return this collective with its parameters adapted to the live ranks of `topology`.

        The user gives a parameter such as the root by its index among all ranks of the group. In
        the result, it is an index among the live ranks. For example, root 3 becomes root 2 if rank
        0 has died. Raise Unsupported if the live ranks cannot make the call.
        """
        return self

    # The remaining methods are derived from that definition.

    def bound(self, topology: Topology, size: float, itemsize: int = 1) -> float:
        """Return a lower bound on the seconds of a call on `size` bytes among the live ranks.

        `itemsize` matters only to uneven blocks, whose lengths are rounded to whole elements.
        """
        return self.bottleneck(topology).seconds(size)

    @property
    def parameters(self) -> tuple[str, ...]:
        """The names of a call's parameters, such as `root`. Each has a flag of the same name."""
        return tuple(field.name for field in fields(self))

    @property
    def has_operator(self) -> bool:
        """Whether the caller chooses an operator, such as `sum`."""
        return self.reduces and self.has_data

    def operator(self, asked: str) -> str:
        """Return the operator to plan with: the user's choice `asked`, or else a fixed one.

        The fixed operator is for a collective in which the caller chooses none, such as a
        broadcast.
        """
        return asked if self.has_operator else "sum"

    @property
    def is_even(self) -> bool:
        """Whether all blocks are equally long. Only an all-to-all with a matrix has uneven blocks.

        Equal blocks allow a long call to be cut into tiles, which are parts that run one after
        another.
        """
        return True

    def blocks(self, ranks: int) -> int:
        """Return the number of blocks in the vector."""
        return ranks if self.in_blocks else 1

    def length(self, count: int, ranks: int) -> int:
        """Return the length of the vector for a call on `count` elements.

        `count` is rounded down, so that the blocks are equally long.
        """
        return count - count % self.blocks(ranks)

    def input_edges(self, rank: int, ranks: int, count: int) -> Ints:
        """Return the offset of each block in the input of `rank`, and then the input's length."""
        return np.arange(len(self.input_blocks(rank, ranks)) + 1) * (count // self.blocks(ranks))

    def output_edges(self, rank: int, ranks: int, count: int) -> Ints:
        """Return the offset of each block in the output of `rank`, and then the output's length."""
        return np.arange(len(self.output_blocks(rank, ranks)) + 1) * (count // self.blocks(ranks))

    def sources(self, rank: int, ranks: int) -> Source:
        """Return which rank and which input block each output block of `rank` comes from.

        Both fields of the result are arrays, with one entry for each block of the output.
        """
        owed = self.output_blocks(rank, ranks)
        blocks = np.arange(owed.start, owed.stop)
        return Source(*np.broadcast_arrays(*self.source(rank, blocks, ranks), blocks)[:2])

    def deliveries(self, ranks: int, count: int) -> Deliveries:
        """Return where every block of every output lies, and where it comes from, in elements."""
        given = np.array([self.input_blocks(rank, ranks).start for rank in range(ranks)])
        first, end = np.array([_ends(self.output_blocks(rank, ranks)) for rank in range(ranks)]).T
        rank = np.repeat(np.arange(ranks), end - first)
        place = np.arange(len(rank)) - np.searchsorted(rank, np.arange(ranks))[rank]
        source, block, _ = np.broadcast_arrays(*self.source(rank, first[rank] + place, ranks), rank)
        # `place` counts the blocks within an output, and `source_place` those within an input.
        holder = np.where(source == EVERY, rank, source)
        source_place = block - given[holder]
        if self.is_even:
            length = count // self.blocks(ranks)
            lo = place * length
            return Deliveries(rank, lo, lo + length, source, source_place * length)
        inputs = [self.input_edges(each, ranks, count) for each in range(ranks)]
        outputs = [self.output_edges(each, ranks, count) for each in range(ranks)]
        lo, hi = _picked(outputs, rank, place), _picked(outputs, rank, place + 1)
        return Deliveries(rank, lo, hi, source, _picked(inputs, holder, source_place))

    def hears_from_all(self, rank: int, ranks: int) -> bool:
        """Return whether the output of `rank` depends on every other rank's input.

        If so, `rank` cannot finish a correct schedule until all ranks have begun it.
        """
        senders = self.sources(rank, ranks).rank
        return EVERY in senders or (self.is_even and len({rank, *senders.tolist()}) == ranks)

    def _bottleneck_of_sources(self, topology: Topology) -> Bottleneck:
        """Compute the default result of `bottleneck`, from where each output block comes from.

        If all outputs together could have more than _MOST_BOUNDED_BLOCKS blocks, only the outputs
        of the first ranks are counted. The bound is then still true, but may be loose.
        """
        live = topology.live_ranks
        if (ranks := len(live)) < 2:
            return NO_BOTTLENECK
        blocks = self.blocks(ranks)
        counted = range(min(ranks, _MOST_BOUNDED_BLOCKS // blocks))
        first, end = np.array([_ends(self.output_blocks(rank, ranks)) for rank in counted]).T
        rank, owed = np.nonzero(
            (first[:, None] <= np.arange(blocks)) & (np.arange(blocks) < end[:, None])
        )
        source, block, _ = np.broadcast_arrays(*self.source(rank, owed, ranks), rank)
        # A rank needs no link for a block of its own, and receives any other block only once.
        content = (source - EVERY) * blocks + block
        foreign = np.flatnonzero(source != rank)
        needed = foreign[np.unique((content * ranks + rank)[foreign], return_index=True)[1]]
        received = np.bincount(live[rank[needed]], minlength=topology.nodes) / blocks
        found = inflow_bottleneck(topology, received)
        if self.reduces:
            return found
        # Copies of one block can share links, so only one receiver of each block is counted.
        once = needed[np.unique(content[needed], return_index=True)[1]]
        shares = Shares(live[source[once]], live[rank[once]], np.full(len(once), 1 / blocks))
        travel = unicast_bottleneck(topology, shares)
        is_whole = len(once) == len(needed) and len(counted) == ranks
        return travel if is_whole else replace(found.or_tighter(travel), is_tightest=False)


def _ends(numbers: range) -> tuple[int, int]:
    return numbers.start, numbers.stop


def _picked(rows: list[Ints], row: Ints, column: Ints) -> Ints:
    """Return rows[row[i]][column[i]] for each i. The rows may differ in length."""
    starts = np.cumsum([0, *map(len, rows[:-1])])
    return np.concatenate(rows)[starts[row] + column]


@dataclass(frozen=True)
class Rooted(Kind):
    """A collective in which one rank, the root, has all the input or gets all the output."""

    root: int = 0

    def on(self, topology: Topology) -> Self:
        members, live = topology.healthy.live_ranks, topology.live_ranks
        if not 0 <= self.root < len(members):
            raise Unsupported(
                f"the root must be one of the {len(members)} ranks, from 0 to {len(members) - 1}, "
                f"and not {self.root}"
            )
        if members[self.root] not in live:
            raise LostRoot(
                f"the {self.title} has lost its root, rank {members[self.root]}, and no other rank "
                "can take its place"
            )
        return replace(self, root=int(np.searchsorted(live, members[self.root])))
