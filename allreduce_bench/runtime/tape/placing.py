"""Decide where a tape's data lies: in the caller's input or output, in scratch or in shared memory.

A schedule is written as if it worked in place on one vector. This module follows each span along
the tape. A span is read from the input until it is first written. From then on it lies in the
output, or in scratch if it is no part of this rank's output. So the input need not be copied
beforehand, and an input that is separate from the output is never written.

Wide partial sums, which take twice the bytes of an element, do not fit the output. They get their
own part of scratch.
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

# A base says where a span lies: element i of the schedule is at the location `base.after(i)`.
# So adjacent spans that are contiguous in memory have equal bases.
Base = Location
# APART stands in for the pitch, the distance from one block to the next, when the real pitch is
# known only at the call.
# It is so large that no span reaches from one block into the next.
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
    # The distance in elements from one block to the next in the caller's vector. It exceeds `block`
    # if the schedule covers only one tile of that vector.
    pitch: int = 0
    averaged: int = 0  # the number of ranks if the folds must average floats, and otherwise 0

    @property
    def edges(self) -> list[int]:
        return self.layout.edges.tolist() if self.layout else [0, self.count]

    def offset_of(self, lo: int, hi: int) -> int | None:
        """Return the offset at which the schedule's elements [lo, hi) start in their rank's block.

        Return None if they are not contiguous within one block. For an allreduce, the whole vector
        counts as one block.
        """
        if not self.layout:
            return lo
        edges, at = self.layout.edges, self.layout.at
        pieces = range(bisect_right(edges, lo) - 1, bisect_left(edges, hi))
        shifts = {int(at[piece] - edges[piece]) for piece in pieces}
        offset = (lo + min(shifts)) % self.block
        return offset if len(shifts) == 1 and offset + hi - lo <= self.block else None

    def pieces(self) -> Iterator[tuple[Base | None, Base | None]]:
        """Yield where each range between neighbouring `edges` lies in the input and in the output.

        Each is given as a base: element i of the schedule is at `base.after(i)`. A base is None if
        that buffer does not hold the range.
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


class _Placer:
    """The placer walks along a tape, and tracks where in memory each part of the vector lies.

    The vector is divided into cells: spans whose elements always move together. `now` says where
    each cell currently lies. `home` says where each cell belongs: in the output, or in spare
    scratch if the output does not hold the cell.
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
        # Copies straight from the input to the output go before the first wait, so that they run
        # while the first message travels.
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

    def _copies_home(self) -> Iterator[Combine]:
        """Yield a copy for each span that does not yet lie in its final place, `self.home`."""
        for lo, hi, (now, home) in self._runs(0, self.count, self.now, self.home):
            if now != home:
                yield Combine(hi - lo, home, (now,))

    def _fold(self, fold: Fold) -> None:
        """Emit the Combine instructions for one reduction, and record where its result lies."""
        maps = [self.home, self.now] if OWN in fold.sources else [self.home]
        last, mean = max(fold.sources), self._mean(fold)
        for lo, hi, (home, *own) in self._runs(fold.lo, fold.hi, *maps):
            sources = tuple(own[0] if n == OWN else self._arrived(n, lo) for n in fold.sources)
            target = self.wide.after(lo) if fold.wide else home
            self.instructions.append(Combine(hi - lo, target, sources, last, fold.in_tree, mean))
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
        landing = self.home[cells.start] if len({*self.home[cells]}) == 1 else self.spare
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
