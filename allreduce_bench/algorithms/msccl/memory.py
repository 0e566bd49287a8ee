"""Say which memory a file's steps use, and find the steps that race for it."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from allreduce_bench.algorithms.msccl.document import Chunk, Document, Step
from allreduce_bench.algorithms.msccl.waits import Waits
from allreduce_bench.collectives import Kind
from allreduce_bench.schedule.replay import ScheduleError
from allreduce_bench.units import format_count


class Place(NamedTuple):
    """A place is the memory of one chunk on one rank.

    In place, a chunk of the input `i` may be the same memory as a chunk of the output `o`. The
    place is then named by the chunk of `o`.
    """

    rank: int
    chunk: Chunk


class Access(NamedTuple):
    """An access lists the places that one step reads and writes, one for each of its chunks."""

    src: list[Place]
    dst: list[Place]


class Memory:
    """This class finds which memory each step of a file reads and writes.

    That depends on `in_place`, because in place the input and the output overlap. Creating it
    raises ScheduleError if a step goes outside a buffer, or if its source and destination overlap
    in part.
    """

    def __init__(self, document: Document, kind: Kind, in_place: bool) -> None:
        self.document, self.kind, self.in_place = document, kind, in_place
        width, ranks = document.chunks_per_block, document.ranks
        # For each rank, the chunks of the whole vector that its input and its output hold.
        self.given, self.owed = (
            [range(held.start * width, held.stop * width) for held in blocks]
            for blocks in (
                [kind.input_blocks(rank, ranks) for rank in range(ranks)],
                [kind.output_blocks(rank, ranks) for rank in range(ranks)],
            )
        )
        self.accesses = {step: self._access(step) for step in document.steps}

    def place(self, rank: int, chunk: Chunk) -> Place:
        if chunk.buffer == "s" or not self.in_place:
            return Place(rank, chunk)
        given, owed = self.given[rank], self.owed[rank]
        number = (given if chunk.buffer == "i" else owed).start + chunk.offset
        if number in owed:
            return Place(rank, Chunk("o", number - owed.start))
        return Place(rank, Chunk("i", number - given.start))

    def _length(self, rank: int, buffer: str) -> int:
        """Return the number of chunks in a buffer."""
        if buffer == "s":
            return self.document.scratch[rank]
        length = len((self.given if buffer == "i" else self.owed)[rank])
        # In place, a rank that has only an input or only an output may call it by either name.
        return self.document.chunks if self.in_place and not length else length

    def _access(self, step: Step) -> Access:
        src, dst = self._places(step, step.src), self._places(step, step.dst)
        if src == dst and step.type == "cpy":
            return Access([], [])
        if src != dst and not set(src).isdisjoint(dst):
            raise ScheduleError(f"{step} reads and writes chunks that overlap only in part")
        return Access(src, dst)

    def _places(self, step: Step, first: Chunk | None) -> list[Place]:
        if first is None or not step.count:
            return []
        length = self._length(step.rank, first.buffer)
        if first.offset < 0 or first.offset + step.count > length:
            outside = first if first.offset < 0 else Chunk(first.buffer, max(first.offset, length))
            raise ScheduleError(
                f"{step} uses {outside}, but that buffer has {format_count(length, 'chunk')}"
                f"{self._advice(outside)}"
            )
        return [self.place(step.rank, first.after(index)) for index in range(step.count)]

    def _advice(self, outside: Chunk) -> str:
        """Return a hint for the error message about a chunk that lies outside its buffer.

        There is a hint only if the offset would be right for a buffer that held the whole vector.
        """
        if outside.buffer == "s" or not 0 <= outside.offset < self.document.chunks:
            return ""
        name = "input" if outside.buffer == "i" else "output"
        advice = f"; the {name} of this {self.kind.title} holds only the rank's own part, if any"
        if outside.buffer == "i" and not self.in_place:
            advice += ". If ForestColl wrote the file, write it again with inplace=True"
        return advice


@dataclass(frozen=True)
class Use:
    """A use records that `step` reads or writes one chunk, which the file calls `name` there."""

    step: Step
    name: Chunk
    writes: bool

    def __str__(self) -> str:
        return f"{self.step} {'writes' if self.writes else 'reads'} {self.name}"


def check_races(memory: Memory, waits: Waits) -> None:
    """Raise ScheduleError if two steps race for a chunk.

    Two steps race if they use the same chunk, at least one of them writes it, and neither waits for
    the other.
    """
    last_write: dict[Place, Use] = {}
    reads_since: dict[Place, list[Use]] = defaultdict(list)
    for step in waits.order:
        ordered = {step}  # the steps that are known not to race with this one
        for first, places, writes in zip(
            (step.src, step.dst), memory.accesses[step], (False, True)
        ):
            for index, place in enumerate(places):
                assert first
                use = Use(step, first.after(index), writes)
                rivals = [last_write[place]] if place in last_write else []
                if writes:
                    rivals += reads_since.pop(place, [])
                    last_write[place] = use
                else:
                    reads_since[place].append(use)
                for rival in rivals:
                    if rival.step not in ordered and not waits.is_before(rival.step, step):
                        raise _race(rival, use)
                    ordered.add(rival.step)


def _race(one: Use, other: Use) -> ScheduleError:
    same = "" if one.name == other.name else ", which is the same memory in place"
    return ScheduleError(f"a race: {one}, and {other}{same}, but neither step waits for the other")
