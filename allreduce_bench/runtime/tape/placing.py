"""Place a tape's spans in memory: the caller's input and output, scratch, or shared slots.

A schedule reads as if it worked in place on one vector. Here each span is followed along the tape:
it is read from the input until it is first written, and then lies in the output, or in scratch if
the rank is not owed it. So nothing is copied beforehand, and the input is never written.
Wide partial sums do not fit the output, and have a part of scratch to themselves.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from allreduce_bench.collectives import ALLREDUCE, Kind
from allreduce_bench.schedule.lowering import OWN, Fold
from allreduce_bench.schedule.plan import Layout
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

# Where a span lies, given as the location that element 0 would have if the span reached back to it.
# So adjacent spans that are contiguous in memory have equal bases.
Base = Location
# This pitch stands in for one that is known only at the call. It is so large that no span runs
# from one block into the next.
APART = 1 << 44


@dataclass(frozen=True)
class Frame:
    """A frame says where a schedule's `count` elements lie in one rank's input and output."""

    count: int
    collective: Kind = ALLREDUCE
    in_place: bool = True
    layout: Layout | None = None
    index: int = 0  # the number of the rank's own block
    block: int = 0  # the elements in one block
    pitch: int = 0  # from one block to the next in the caller's vector, of which this may be a tile
    averaged: int = 0  # the number of ranks if the folds must average floats, and otherwise 0

    @property
    def edges(self) -> list[int]:
        return self.layout.edges.tolist() if self.layout else [0, self.count]

    def offset_of(self, lo: int, hi: int) -> int | None:
        """Return where [lo, hi) starts in its block, or None unless it is one span of one block."""
        if not self.layout:
            return lo
        edges, at = self.layout.edges, self.layout.at
        pieces = range(bisect_right(edges, lo) - 1, bisect_left(edges, hi))
        shifts = {int(at[piece] - edges[piece]) for piece in pieces}
        offset = (lo + min(shifts)) % self.block
        return offset if len(shifts) == 1 and offset + hi - lo <= self.block else None

    def pieces(self) -> Iterator[tuple[Base | None, Base | None]]:
        """Yield the base in the input and in the output of each piece between the `edges`.

        A base is None if that buffer does not hold the piece.
        """
        if not self.layout:
            yield Location(Area.INPUT, 0), Location(Area.OUTPUT, 0)
            return
        for lo, at in zip(self.edges, self.layout.at.tolist()):
            index, within = divmod(at, self.block)
            # A buffer holds either the whole vector or only the rank's own block.
            in_vector, in_block = index * self.pitch + within - lo, within - lo
            given = output = None
            if self.collective.reduces:
                given = Location(Area.INPUT, in_vector)
            elif index == self.index:
                given = Location(Area.INPUT, in_block)
            if self.collective.gathers:
                output = Location(Area.OUTPUT, in_vector)
            elif index == self.index:
                output = Location(Area.OUTPUT, in_block)
            yield given, output


def placed(tape: Tape, frame: Frame, elsewhere: Sequence[tuple[int, int]] = ()) -> Tape:
    """Return the tape with a location for each envelope, and with its folds turned into combines.

    The spans in `elsewhere` are left alone, because the host path writes them to the output.
    """
    return _Placer(tape, frame, elsewhere).place()


def last_writes(tape: Tape) -> set[Combine]:
    """Return the combines that write to the output and whose result the tape never reads."""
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


class _Placer:
    """The placer walks along a tape, and tracks where each cell of the vector lies.

    A cell is a span that the tape never cuts. `now` holds each cell's current base. `home` holds
    the base where it belongs: in the output, or in spare scratch if the output does not hold it.
    """

    def __init__(self, tape: Tape, frame: Frame, elsewhere: Sequence[tuple[int, int]]) -> None:
        self.tape, self.count, self.envelopes = tape, frame.count, list(tape.envelopes)
        self.instructions: list[Instruction] = []
        self.packed: set[tuple[int, int, int]] = set()
        self.frame, self.averaged = frame, frame.averaged
        folds = [each for each in tape.instructions if isinstance(each, Fold)]
        first_wide = min((fold.lo for fold in folds if fold.wide), default=0)
        end_of_wide = max((fold.hi for fold in folds if fold.wide), default=0)
        self.wide: Base = Location(Area.SCRATCH, tape.scratch, wide=True).after(-first_wide)
        # Room for the whole vector comes last, since most tapes do without it.
        self.spare: Base = Location(Area.SCRATCH, self.wide.after(end_of_wide).at)
        edges, pieces = frame.edges, list(frame.pieces())
        spans = [*((e.lo, e.hi) for e in tape.envelopes), *(f[:2] for f in folds), *elsewhere]
        stays = frame.in_place and not (frame.layout or end_of_wide)
        cuts = set(edges)
        if not stays:
            cuts.update(end for span in spans for end in span)
        self.cuts = sorted(cuts)
        cells = [pieces[bisect_right(edges, lo) - 1] for lo in self.cuts[:-1]]
        self.home = [output or self.spare for _, output in cells]
        self.now = [
            (output if frame.in_place else None) or given or output or self.spare
            for given, output in cells
        ]
        for lo, hi in elsewhere:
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
        # What only passes from the input to the output does so while the first message travels.
        early = next((n for n, each in enumerate(made) if isinstance(each, Wait)), 0)
        rest = [c for c in self._copies_home() if c.target.area == Area.OUTPUT]
        made[early:early] = [copy for copy in rest if copy.sources[0].area == Area.INPUT]
        made += [copy for copy in rest if copy.sources[0].area != Area.INPUT]
        targets = [each.target for each in made if isinstance(each, Combine)]
        locations = [*targets, *(envelope.location for envelope in self.envelopes)]
        spills = any(s and s.area == Area.SCRATCH and s.at >= self.spare.at for s in locations)
        scratch = self.spare.at + self.count if spills else self.spare.at
        return Tape(tuple(self.envelopes), tuple(made), scratch)

    def _cells(self, lo: int, hi: int) -> slice:
        return slice(bisect_right(self.cuts, lo) - 1, bisect_left(self.cuts, hi))

    def _runs(
        self, lo: int, hi: int, *maps: list[Base]
    ) -> Iterator[tuple[int, int, list[Location]]]:
        """Cut [lo, hi) into the longest spans that are contiguous in each of `maps`.

        Yields each span's two ends, and the location where it starts in each map.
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

    def _copies_home(self) -> Iterator[Combine]:
        """Yield the copies that bring home every cell that is not there yet."""
        for lo, hi, (now, home) in self._runs(0, self.count, self.now, self.home):
            if now != home:
                yield Combine(hi - lo, home, (now,))

    def _fold(self, fold: Fold) -> None:
        """Emit the combines for one fold, and record where its result lies."""
        maps = [self.home, self.now] if OWN in fold.sources else [self.home]
        last, mean = max(fold.sources), self._mean(fold)
        for lo, hi, (home, *own) in self._runs(fold.lo, fold.hi, *maps):
            sources = tuple(own[0] if n == OWN else self._arrived(n, lo) for n in fold.sources)
            target = self.wide.after(lo) if fold.wide else home
            self.instructions.append(Combine(hi - lo, target, sources, last, fold.in_tree, mean))
        cells = self._cells(fold.lo, fold.hi)
        self.now[cells] = [self.wide] * len(self.now[cells]) if fold.wide else self.home[cells]

    def _mean(self, fold: Fold) -> Mean | None:
        """Return how an average's fold scales.

        A partial sum that is not wide is kept divided by the least power of two that is as large as
        its number of terms. So it cannot overflow, and only a subnormal one loses bits by that.
        """
        if not self.averaged or len(fold.sources) == 1:
            return None
        terms = fold.terms or (1,) * len(fold.sources)
        *factors, divisor = (1 << (count - 1).bit_length() for count in (*terms, sum(terms)))
        is_result = fold.in_tree or sum(terms) == self.averaged
        return Mean(tuple(factors), self.averaged if is_result else divisor)

    def _arrived(self, number: int, lo: int) -> Location:
        """Return where element `lo` of the received envelope `number` lies."""
        start = self._own_room(number)
        assert start
        return start.after(lo - self.envelopes[number].lo)

    def _own_room(self, number: int) -> Location | None:
        """Return the slot or scratch that is reserved for an envelope, or None."""
        envelope = self.envelopes[number]
        if envelope.shared:
            return Location(Area.SLOT, 0, envelope.wide, number)
        if envelope.scratch is None:
            return None
        return Location(Area.SCRATCH, envelope.scratch, envelope.wide)

    def _location(self, number: int) -> Location:
        """Return where an envelope is sent from or received into.

        If its span is not contiguous in memory, a send is packed first, and a receive lands in
        scratch.
        """
        envelope, apart = self.envelopes[number], self._own_room(number)
        lo, hi, cells = envelope.lo, envelope.hi, self._cells(envelope.lo, envelope.hi)
        runs = list(self._runs(lo, hi, self.now)) if envelope.outgoing else []
        if len(runs) == 1:
            return runs[0][2][0]
        if apart:
            if runs and (key := (envelope.step, lo, hi)) not in self.packed:
                self.packed.add(key)  # one slot serves all who get a span
                self._pack(runs, apart)
            return apart
        landing = self.home[cells.start] if len({*self.home[cells]}) == 1 else self.spare
        location = landing.after(lo)
        self._pack(runs, location)
        if not envelope.outgoing or landing.area == Area.OUTPUT:
            self.now[cells] = [landing] * len(self.now[cells])
        return location

    def _pack(self, runs: list[tuple[int, int, list[Location]]], start: Location) -> None:
        """Emit the copies that put `runs` end to end from `start` on."""
        for lo, hi, (source,) in runs:
            if (target := start.after(lo - runs[0][0])) != source:
                self.instructions.append(Combine(hi - lo, target, (source,)))
