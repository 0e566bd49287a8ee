"""Decide where a tape's data lies: in the caller's input or output, in scratch or in shared memory.

Most schedules are written as if they worked in place on one vector. This module follows each span
along the tape. A span is read from the input until it is first written. From then on it lies in the
output, or in scratch if it is no part of this rank's output. So the input need not be copied
beforehand, and an input that is separate from the output is never written.

Wide partial sums, which take twice the bytes of an element, do not fit the output. They get their
own part of scratch.

A schedule's moves may instead name their buffers (input, output or scratch). Each span then stays
in the buffer that the move names, with two exceptions. A message goes through scratch if its blocks
are not contiguous in the caller's memory. And in an in-place call, input that would be overwritten
too early is first copied to scratch.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

from allreduce_bench.collectives import ALLREDUCE, Kind
from allreduce_bench.runtime.tape.overlap import overwritten_input
from allreduce_bench.schedule.addresses import SPACE, address
from allreduce_bench.schedule.lowering import OWN, Fold
from allreduce_bench.schedule.plan import Layout
from allreduce_bench.schedule.steps import BufferName
from allreduce_bench.schedule.tape import (
    Area,
    Combine,
    Instruction,
    Location,
    Mean,
    Start,
    Tape,
    Wait,
)

# A base says where a span lies: element i of the schedule is at the location `base.after(i)`.
# So adjacent spans that are contiguous in memory have equal bases.
Base = Location
# APART stands in for the pitch, the distance from one block to the next, when the real pitch is
# known only at the call.
# It is so large that no span reaches from one block into the next.
APART = 1 << 44


class _Piece(NamedTuple):
    """A piece is a range of the schedule's addresses, from `lo` up to the `lo` of the next piece.

    `given` and `output` say where the piece lies in the caller's memory: address i is at
    `given.after(i)` or `output.after(i)`. Either is None if the rank's buffer does not hold the
    piece.
    """

    lo: int
    given: Base | None = None  # where the piece lies when the call begins
    output: Base | None = None


@dataclass(frozen=True)
class Frame:
    """A frame says where a schedule's `count` elements lie in one rank's input and output."""

    count: int
    collective: Kind = ALLREDUCE
    in_place: bool = True
    layout: Layout | None = None
    index: int = 0  # this rank's index among the ranks that take part
    block: int = 0  # the elements in one block
    # The distance in elements from one block to the next in the caller's vector. It exceeds `block`
    # if the schedule covers only one tile of that vector.
    pitch: int = 0
    averaged: int = 0  # the number of ranks if the folds must average floats, and otherwise 0
    ranks: int = 1
    names_buffers: bool = False  # whether the schedule's moves name the input, output or scratch

    def offset_of(self, lo: int, hi: int) -> int | None:
        """Return the offset at which the schedule's elements [lo, hi) start in their block.

        Return None if they are not contiguous within one block.
        """
        if not self.block:
            return lo % SPACE
        shifts = {0}
        if self.layout:
            edges, at = self.layout.edges, self.layout.at
            pieces = range(bisect_right(edges, lo) - 1, bisect_left(edges, hi))
            shifts = {int(at[piece] - edges[piece]) for piece in pieces}
        offset = (lo % SPACE + min(shifts)) % self.block
        return offset if len(shifts) == 1 and offset + hi - lo <= self.block else None

    def pieces(self) -> list[_Piece]:
        """Return the schedule's addresses as ranges, each with its place in the caller's memory.

        The ranges are in ascending order. The last one only marks the end of the one before it.
        """
        return self._named_pieces() if self.names_buffers else self._vector_pieces()

    @property
    def overlap(self) -> int:
        """The distance from an input address to the output address that shares its memory.

        This has a meaning only in an in-place call whose moves name their buffers.
        """
        given, owed = self._blocks
        return SPACE + (given.start - owed.start) * self.block

    @property
    def _blocks(self) -> tuple[range, range]:
        """The numbers of the blocks in this rank's input, and of those in its output."""
        kind, who = self.collective, (self.index, self.ranks)
        return kind.input_blocks(*who), kind.output_blocks(*who)

    def _vector_pieces(self) -> list[_Piece]:
        layout = self.layout or Layout.in_order(self.count, self.collective.blocks(self.ranks))
        pieces = []
        for lo, at in zip(layout.edges.tolist(), layout.at.tolist()):
            number, within = divmod(at, self.block or self.count)
            given, output = (
                Location(area, (number - held.start) * self.pitch + within - lo)
                if number in held
                else None
                for area, held in zip((Area.INPUT, Area.OUTPUT), self._blocks)
            )
            pieces.append(_Piece(lo, (output if self.in_place else None) or given, output))
        return [*pieces, _Piece(self.count)]

    def _named_pieces(self) -> list[_Piece]:
        kind, who = self.collective, (self.index, self.ranks, self.count)
        (given, owed), gap = self._blocks, self.pitch - self.block
        pieces = []
        first = address(BufferName.INPUT)
        *starts, end = kind.input_edges(*who).tolist()
        for place, (number, lo) in enumerate(zip(given, starts)):
            base = Location(Area.INPUT, place * gap - first)
            if self.in_place and number in owed:
                base = Location(Area.OUTPUT, (number - owed.start) * self.pitch - first - lo)
            pieces.append(_Piece(first + lo, given=base))
        pieces.append(_Piece(first + end))
        first = address(BufferName.OUTPUT)
        *starts, end = kind.output_edges(*who).tolist()
        for place, lo in enumerate(starts):
            pieces.append(_Piece(first + lo, output=Location(Area.OUTPUT, place * gap - first)))
        return [*pieces, _Piece(first + end), _Piece(address(BufferName.SCRATCH, SPACE))]


def placed(tape: Tape, frame: Frame, elsewhere: Sequence[tuple[int, int]] = ()) -> Tape:
    """Return `tape` with a location in memory for each message and each reduction.

    Each Fold becomes one or more Combine instructions, and copies are added where data must move.
    The spans in `elsewhere` are not copied to the output, because the host CPU reduces them and
    writes them there.
    """
    return _Placer(tape, frame, elsewhere).place()


def last_writes(tape: Tape) -> set[Combine]:
    """Return the tape's reductions and copies that write output which the tape never reads."""
    combines = [each for each in tape.instructions if isinstance(each, Combine)]
    read = [(source, each.length) for each in combines for source in each.sources]
    read += [
        (sent.location, sent.hi - sent.lo)
        for sent in tape.envelopes
        if sent.outgoing and sent.location
    ]
    spans = {
        (location.at, location.at + length)
        for location, length in read
        if location.area == Area.OUTPUT
    }
    return {
        each
        for each in combines
        if each.target.area == Area.OUTPUT
        and not any(lo < each.target.at + each.length and each.target.at < hi for lo, hi in spans)
    }


def _spare_bases(spans: Sequence[tuple[int, int]], first: int) -> list[Base]:
    """Lay out spare room in scratch for each BufferName, and return where each room lies.

    Address i of a buffer is at `base.after(i)`, where `base` is the result's entry for that buffer.
    A room is long enough for all `spans` in its buffer. The rooms start at element `first` of
    scratch, and the room for the schedule's own scratch buffer comes first.
    """
    lengths = [0] * len(BufferName)
    for lo, hi in spans:
        buffer = lo // SPACE
        lengths[buffer] = max(lengths[buffer], hi - buffer * SPACE)
    return [
        Location(Area.SCRATCH, first + sum(lengths[buffer + 1 :]) - address(buffer))
        for buffer in BufferName
    ]


class _Placer:
    """The placer walks along a tape, and tracks where in memory each part of the vector lies.

    The vector is divided into cells: spans whose elements always move together. `now` says where
    each cell currently lies. `home` says where each cell belongs: in the output, or in spare
    scratch if the output does not hold the cell.
    """

    def __init__(self, tape: Tape, frame: Frame, elsewhere: Sequence[tuple[int, int]]) -> None:
        self.tape, self.envelopes = tape, list(tape.envelopes)
        self.instructions: list[Instruction] = []
        self.packed: set[tuple[int, int, int]] = set()
        self.frame, self.averaged = frame, frame.averaged
        folds = [each for each in tape.instructions if isinstance(each, Fold)]
        first_wide = min((fold.lo for fold in folds if fold.wide), default=0)
        end_of_wide = max((fold.hi for fold in folds if fold.wide), default=0)
        self.wide: Base = Location(Area.SCRATCH, tape.scratch, wide=True).after(-first_wide)
        # The spare room, for data that has no place in the output, comes last in scratch, since
        # most tapes do not use it.
        self.first_spare = self.wide.after(end_of_wide).at
        pieces = frame.pieces()
        edges = [piece.lo for piece in pieces]
        spans = [(each.lo, each.hi) for each in tape.envelopes]
        spans += [(each.lo, each.hi) for fold in folds for each in fold.spans]
        saved = []
        if frame.names_buffers and frame.in_place:
            saved = overwritten_input(tape, frame.overlap)
        stays = len(pieces) == 2 and pieces[0].given == pieces[0].output and not end_of_wide
        cuts = set(edges)
        if not stays:
            cuts.update(end for span in (*spans, *elsewhere, *saved) for end in span)
        self.cuts = sorted(cuts)
        cells = [pieces[bisect_right(edges, lo) - 1] for lo in self.cuts[:-1]]
        spares = _spare_bases(spans, self.first_spare)
        self.spare = [spares[lo // SPACE] for lo in self.cuts[:-1]]
        self.home = [cell.output or spare for cell, spare in zip(cells, self.spare)]
        self.now = [cell.given or home for cell, home in zip(cells, self.home)]
        for lo, hi in elsewhere:
            self._mark_at_home(lo, hi)
        for lo, hi in saved:
            self.instructions += self._copies_home(lo, hi)
            self._mark_at_home(lo, hi)

    def place(self) -> Tape:
        for each in self.tape.instructions:
            if isinstance(each, Fold):
                self._fold(each)
                continue
            if isinstance(each, Start):
                location, envelope = self._location(each.envelope), self.envelopes[each.envelope]
                offset = None if envelope.wide else self.frame.offset_of(envelope.lo, envelope.hi)
                self.envelopes[each.envelope] = envelope._replace(location=location, offset=offset)
            self.instructions.append(each)
        made = self.instructions
        # Copies straight from the input to the output go before the first wait, so that they run
        # while the first message travels.
        early = next((n for n, each in enumerate(made) if isinstance(each, Wait)), 0)
        every = self._copies_home(self.cuts[0], self.cuts[-1])
        rest = [copy for copy in every if copy.target.area == Area.OUTPUT]
        made[early:early] = [copy for copy in rest if copy.sources[0].area == Area.INPUT]
        made += [copy for copy in rest if copy.sources[0].area != Area.INPUT]
        written = [(each.target, each.length) for each in made if isinstance(each, Combine)]
        written += [(each.location, each.hi - each.lo) for each in self.envelopes if each.location]
        ends = (start.after(length).at for start, length in written if start.area == Area.SCRATCH)
        scratch = max([self.first_spare, *ends])
        return Tape(tuple(self.envelopes), tuple(made), scratch)

    def _cells(self, lo: int, hi: int) -> slice:
        return slice(bisect_right(self.cuts, lo) - 1, bisect_left(self.cuts, hi))

    def _at(self, bases: list[Base], lo: int) -> Location:
        """Return the location of the address `lo`. `bases` is `self.now` or `self.home`."""
        return bases[bisect_right(self.cuts, lo) - 1].after(lo)

    def _runs(
        self, lo: int, hi: int, *maps: list[Base]
    ) -> Iterator[tuple[int, int, list[Location]]]:
        """Cut [lo, hi) into the longest spans that are contiguous in memory in each of `maps`.

        A map, such as `self.now` or `self.home`, says where each part of the vector lies. Yield
        each span's two ends, and the location at which the span starts in each map.
        """
        cells = self._cells(lo, hi)
        cell = cells.start
        for places, same in groupby(zip(*(each[cells] for each in maps))):
            cell += len(list(same))
            end = min(hi, self.cuts[cell])
            yield lo, end, [place.after(lo) for place in places]
            lo = end

    def _mark_at_home(self, lo: int, hi: int) -> None:
        cells = self._cells(lo, hi)
        self.now[cells] = self.home[cells]

    def _copies_home(self, first: int, end: int) -> Iterator[Combine]:
        """Yield a copy for each span of [first, end) that is not yet in its place, `self.home`."""
        for lo, hi, (now, home) in self._runs(first, end, self.now, self.home):
            if now != home:
                yield Combine(hi - lo, home, (now,))

    def _fold(self, fold: Fold) -> None:
        """Emit the Combine instructions for one reduction, and record where its result lies."""
        last, mean = max(fold.sources), self._mean(fold)
        shifts = fold.shifts or (0,) * len(fold.sources)
        # Cut the fold wherever its target, or a source in the node's own memory, is not contiguous.
        ends = {hi for _, hi, _ in self._runs(fold.lo, fold.hi, self.home)}
        for shift in {shift for n, shift in zip(fold.sources, shifts) if n == OWN}:
            ends |= {
                hi - shift for _, hi, _ in self._runs(fold.lo + shift, fold.hi + shift, self.now)
            }
        for lo, hi in pairwise([fold.lo, *sorted(ends)]):
            sources = tuple(
                self._at(self.now, lo + shift) if n == OWN else self._arrived(n, lo)
                for n, shift in zip(fold.sources, shifts)
            )
            target = self.wide.after(lo) if fold.wide else self._at(self.home, lo)
            if sources != (target,):  # in place, a rank's own input may already be its output
                self.instructions.append(
                    Combine(hi - lo, target, sources, last, fold.in_tree, mean)
                )
        cells = self._cells(fold.lo, fold.hi)
        self.now[cells] = [self.wide] * len(self.now[cells]) if fold.wide else self.home[cells]

    def _mean(self, fold: Fold) -> Mean | None:
        """Return the scale factors for one reduction within an average, or None if it needs none.

        A partial sum of n inputs is kept divided by the least power of two that is at least n. So
        the sum cannot overflow, and the division loses bits only if its result is subnormal. The
        last reduction divides by the number of ranks instead. Wide partial sums, of twice an
        element's size, are not divided.
        """
        if not self.averaged or len(fold.sources) == 1:
            return None
        terms = fold.terms or (1,) * len(fold.sources)
        *factors, divisor = (1 << (count - 1).bit_length() for count in (*terms, sum(terms)))
        is_result = fold.in_tree or sum(terms) == self.averaged
        return Mean(tuple(factors), self.averaged if is_result else divisor)

    def _arrived(self, number: int, lo: int) -> Location:
        """Return where element `lo` of the vector lies within the received message `number`."""
        start = self._own_room(number)
        assert start
        return start.after(lo - self.envelopes[number].lo)

    def _own_room(self, number: int) -> Location | None:
        """Return the shared memory or scratch that is reserved for message `number`, or None."""
        envelope = self.envelopes[number]
        if envelope.shared:
            return Location(Area.SLOT, 0, envelope.wide, number)
        if envelope.scratch is None:
            return None
        return Location(Area.SCRATCH, envelope.scratch, envelope.wide)

    def _location(self, number: int) -> Location:
        """Return the location that message `number` is sent from or received into.

        If the message's elements are not contiguous in memory, a send is first copied into one
        contiguous place, and a receive goes to scratch.
        """
        envelope, apart = self.envelopes[number], self._own_room(number)
        lo, hi, cells = envelope.lo, envelope.hi, self._cells(envelope.lo, envelope.hi)
        runs = list(self._runs(lo, hi, self.now)) if envelope.outgoing else []
        if len(runs) == 1:
            return runs[0][2][0]
        if apart:
            if runs and (key := (envelope.step, lo, hi)) not in self.packed:
                self.packed.add(key)  # all receivers of a span read the same slot
                self._pack(runs, apart)
            return apart
        is_contiguous = len({*self.home[cells]}) == 1
        landing = (self.home if is_contiguous else self.spare)[cells.start]
        location = landing.after(lo)
        self._pack(runs, location)
        if not envelope.outgoing or landing.area == Area.OUTPUT:
            self.now[cells] = [landing] * len(self.now[cells])
        return location

    def _pack(self, runs: list[tuple[int, int, list[Location]]], start: Location) -> None:
        """Emit the copies that put the spans in `runs` end to end, beginning at `start`."""
        for lo, hi, (source,) in runs:
            if (target := start.after(lo - runs[0][0])) != source:
                self.instructions.append(Combine(hi - lo, target, (source,)))
