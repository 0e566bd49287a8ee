"""Follow the data through a file's steps, and check that every output gets what it must."""

from dataclasses import dataclass, field
from typing import NamedTuple

from allreduce_bench.algorithms.msccl.document import Chunk, Step
from allreduce_bench.algorithms.msccl.memory import Memory, Place
from allreduce_bench.algorithms.msccl.waits import Waits
from allreduce_bench.collectives.kind import EVERY
from allreduce_bench.schedule.goal import ranks_in_words
from allreduce_bench.schedule.replay import ScheduleError
from allreduce_bench.schedule.values import members


class _Sum(NamedTuple):
    """This is the sum of one chunk of the vector over some ranks' inputs."""

    chunk: int
    ranks: int  # as a bit mask
    order: int  # equal for two sums of the same chunk only if they were added in the same order


@dataclass(eq=False, slots=True)
class _Stored:
    """This records one value in a chunk of memory, with the steps that write and read it."""

    place: Place
    sum: _Sum
    writer: Step | None = None
    readers: list[Step] = field(default_factory=list)


class Data:
    """This class follows symbolic values through a file's steps. The file must have no races.

    Creating it raises ScheduleError at the first step that is certainly wrong, or else at the
    first wrong output.
    """

    def __init__(self, memory: Memory, waits: Waits) -> None:
        self._memory, self._ranks = memory, memory.document.ranks
        self._orders: dict[tuple[int, ...], int] = {}
        self._held: dict[Place, _Stored] = {}
        for rank, given in enumerate(memory.given):
            for offset, chunk in enumerate(given):
                place = memory.place(rank, Chunk("i", offset))
                self._held[place] = _Stored(place, _Sum(chunk, 1 << rank, rank))
        self._written: list[_Stored] = []
        self._results: dict[Step, list[_Sum]] = {}  # what each step writes or sends
        for step in waits.order:
            self._run(step, waits.sender.get(step))
        orders = {self._checked_output(rank) for rank in range(self._ranks)}
        self.same_bits = len(orders) == 1 or not memory.kind.is_replicated

    def only_added(self) -> set[tuple[Step, Place]]:
        """Return the received chunks that are stored only to be added to another chunk later.

        Each is a pair of the `r` (receive) step and the place that it writes. The data is read only
        once, as the source of a `re` (reduce) step, and is not a final output.
        """
        found = set()
        for stored in self._written:
            place, writer = stored.place, stored.writer
            is_result = place.chunk.buffer == "o" and self._held[place] is stored
            if writer and writer.type == "r" and len(stored.readers) == 1 and not is_result:
                (reader,) = stored.readers
                if reader.type == "re" and place in self._memory.accesses[reader].src:
                    found.add((writer, place))
        return found

    def _run(self, step: Step, sender: Step | None) -> None:
        src, dst = self._memory.accesses[step]
        operands = [self._results[sender]] if sender else []
        if step.src:
            operands.append(self._read(step, step.src, src))
        if step.dst and step.action.reads_dst:
            operands.append(self._read(step, step.dst, dst))
        results = self._results[step] = [self._added(step, *sums) for sums in zip(*operands)]
        for place, result in zip(dst, results):
            self._held[place] = _Stored(place, result, step)
            self._written.append(self._held[place])

    def _read(self, step: Step, first: Chunk, places: list[Place]) -> list[_Sum]:
        for index, place in enumerate(places):
            if place not in self._held:
                raise ScheduleError(f"{step} reads {first.after(index)}, which nothing has written")
            self._held[place].readers.append(step)
        return [self._held[place].sum for place in places]

    def _added(self, step: Step, one: _Sum, other: _Sum | None = None) -> _Sum:
        if other is None:
            return one
        kind = self._memory.kind
        if not kind.reduces:
            raise ScheduleError(f"{step} reduces, but the {kind.title} only copies data")
        if one.chunk != other.chunk:
            raise ScheduleError(f"{step} adds {self._in_words(one)} to {self._in_words(other)}")
        if twice := one.ranks & other.ranks:
            raise ScheduleError(
                f"{step} adds {self._in_words(one)} to {self._in_words(other)}, and so counts "
                f"{ranks_in_words(twice)} twice"
            )
        sides = tuple(sorted((one.order, other.order)))
        order = self._orders.setdefault(sides, self._ranks + len(self._orders))
        return _Sum(one.chunk, one.ranks | other.ranks, order)

    def _checked_output(self, rank: int) -> tuple[int, ...]:
        """Check the output of `rank`, and return the order of additions in each of its chunks."""
        memory, orders = self._memory, []
        width = memory.document.chunks_per_block
        for offset, chunk in enumerate(memory.owed[rank]):
            source, block = memory.kind.source(rank, chunk // width, self._ranks)
            ranks = (1 << self._ranks) - 1 if source == EVERY else 1 << source
            wanted, place = _Sum(block * width + chunk % width, ranks, 0), Chunk("o", offset)
            stored = self._held.get(Place(rank, place))
            if not stored or stored.sum[:2] != wanted[:2]:
                raise ScheduleError(
                    f"{place} of rank {rank} must end with {self._in_words(wanted)}, but "
                    f"{self._outcome(stored)}{self._whereabouts(wanted, stored)}"
                )
            orders.append(stored.sum.order)
        return tuple(orders)

    def _outcome(self, stored: _Stored | None) -> str:
        if not stored or not stored.writer:
            return "no step writes it"
        return f"{stored.writer} leaves {self._in_words(stored.sum)} there"

    def _whereabouts(self, wanted: _Sum, stored: _Stored | None) -> str:
        """Return the end of the error message for an output that holds `stored`, not `wanted`.

        It picks one input that the output lacks, and names the last step that handled that input.
        """
        present = stored.sum.ranks if stored and stored.sum.chunk == wanted.chunk else 0
        lacking = 1 << members(wanted.ranks & ~present)[0]
        what = self._in_words(wanted._replace(ranks=lacking))
        for step, sums in reversed(self._results.items()):
            if any(each.chunk == wanted.chunk and each.ranks & lacking for each in sums):
                return f"; the last step that handles {what} is {step}"
        return f"; no step reads {what}"

    def _in_words(self, data: _Sum) -> str:
        """Describe a sum, as in 'i[3] of ranks 0-2'."""
        offset = data.chunk - self._memory.given[members(data.ranks)[0]].start
        return f"i[{offset}] of {ranks_in_words(data.ranks)}"
