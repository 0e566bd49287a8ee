"""From a program to a tape: the flat list of starts, waits and folds that executors replay.

Every decision is made here, once per case: where each message lands, how far ahead it is posted,
and when to wait. Stages are issued in (step, lane) order and only ever wait for earlier ones, so
a tape cannot deadlock, even when nothing is buffered.
"""

from collections import Counter, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from enum import Enum
from itertools import groupby, islice
from typing import NamedTuple

from allreduce_bench.schedule.lowering import OWN, Fold, Message, Program, Stage

TAGS = 30_000  # MPI promises tags up to 32,767; transports keep a few for themselves
_AHEAD = 64  # receives; longer queues slow the libraries' matching
_ALIGN = 64  # elements, so that every landing place starts a cache line


def room_for(values: int, wide: bool) -> int:
    """Return the elements of memory that so many values take."""
    return 2 * values if wide else values


class Area(Enum):
    """An area is one of the regions of memory that a tape reads and writes."""

    INPUT, OUTPUT, SCRATCH, SLOT = range(4)


class Location(NamedTuple):
    """A location is a place in memory, counted in elements from the start of its area."""

    area: Area
    at: int
    wide: bool = False  # it holds partial sums, each of which takes the room of two elements
    envelope: int = -1  # whose slot it is

    def after(self, values: int) -> "Location":
        """Return the place that is so many values further on."""
        return Location(self.area, self.at + room_for(values, self.wide), self.wide, self.envelope)


class Envelope(NamedTuple):
    """An envelope describes one message on a tape.

    A received message lands in the vector's own [lo, hi), or at the offset `scratch` in scratch.
    """

    outgoing: bool
    peer: int
    tag: int
    lo: int
    hi: int
    step: int
    shared: bool = False  # travels through shared memory, and is read where the sender put it
    scratch: int | None = None
    location: Location | None = None  # where it leaves from or lands, if it is started and placed
    lane: int = 0
    wide: bool = False  # as a Location may be
    offset: int | None = None  # in its block, if it is placed and is one span of one block

    @property
    def room(self) -> int:
        """The elements of memory that it takes."""
        return room_for(self.hi - self.lo, self.wide)


class Start(NamedTuple):
    """This instruction posts the send or the receive of an envelope."""

    envelope: int


class Wait(NamedTuple):
    """This instruction waits until an envelope has been sent or received."""

    envelope: int


class Mean(NamedTuple):
    """How a fold of an average scales its values, so that none overflows.

    It multiplies each source that is not wide by its factor, adds, and divides a result that is not
    wide by the divisor. The factors are powers of two, by which those sources had been divided.
    """

    factors: tuple[int, ...]
    divisor: int


class Combine(NamedTuple):
    """A combine is a fold with its places in memory. With one source it is a copy."""

    length: int
    target: Location
    sources: tuple[Location, ...]
    envelope: int = -1  # the last of those that it folds, if any
    in_tree: bool = False  # and not from left to right; see order.py
    mean: Mean | None = None


class Hook(NamedTuple):
    """Call back into Python. Only the fault wrapper puts these on a tape."""

    call: Callable[[], None]


Instruction = Start | Wait | Fold | Combine | Hook  # on a tape, a fold's sources are envelopes


@dataclass(frozen=True)
class Tape:
    """A tape lists one node's messages, and the instructions that move and fold them."""

    envelopes: tuple[Envelope, ...]
    instructions: tuple[Instruction, ...]
    scratch: int  # elements


def batched(program: Program) -> Program:
    """Merge each step's lanes into one stage, for backends that start a step as one batch."""
    stages = []
    for step, lanes in groupby(program, key=lambda stage: stage.step):
        sends: list[Message] = []
        receives: list[Message] = []
        folds: list[Fold] = []
        for stage in lanes:
            numbers = range(len(receives), len(receives) + len(stage.receives))
            folds += [_renumber(fold, numbers) for fold in stage.folds]
            sends += stage.sends
            receives += stage.receives
        stages.append(Stage(step, 0, tuple(sends), tuple(receives), tuple(folds)))
    return tuple(stages)


def assemble(
    program: Program, room: int, shared: Collection[int] = (), folds_early: bool = False
) -> Tape:
    """Lay out a program whose receives are posted ahead within `room` elements of scratch.

    With no room, each stage is started only when all before it are done. A stage that needs more
    than the room gets it. Messages to and from the `shared` peers need no scratch. A stage's
    folds wait for all its messages, or with `folds_early` only for those that they need.
    """
    return _Assembler(program, room, shared, folds_early).assemble()


def _renumber(fold: Fold, numbers: range) -> Fold:
    """Return `fold` with each receive index i among its sources replaced by `numbers[i]`."""
    return fold._replace(sources=tuple(s if s == OWN else numbers[s] for s in fold.sources))


def _touches(spans: Collection[Message | Fold], message: Message) -> bool:
    """Return whether any of `spans` overlaps the elements of `message`."""
    return any(span.lo < message.hi and message.lo < span.hi for span in spans)


@dataclass(eq=False)
class _Work:
    """This is the assembler's record of one stage, with the numbers of its envelopes."""

    stage: Stage
    receives: range
    sends: range
    previous: "_Work | None"
    done: bool = False
    # Receives that can land in the buffer itself, each with the stage that must be done first.
    direct: "dict[int, _Work | None]" = field(default_factory=dict)


class _Assembler:
    """The assembler orders a program's starts, waits and folds, and gives out scratch."""

    def __init__(
        self, program: Program, room: int, shared: Collection[int], folds_early: bool
    ) -> None:
        self.room, self.shared, self.folds_early = room, shared, folds_early
        self.envelopes: list[Envelope] = []
        self.instructions: list[Instruction] = []
        self.taken: dict[int, tuple[int, int]] = {}  # the span of scratch of each receive
        self.extent = 0  # the most scratch in use so far
        self.tags: Counter[tuple[bool, int]] = Counter()
        self.works: list[_Work] = []
        self.unposted: dict[int, _Work] = {}  # the receives that have no Start yet
        self.open: deque[_Work] = deque()  # the stages that have started, oldest first
        latest: dict[int, _Work] = {}
        for stage in program:
            receives = self._number(stage.receives, False, stage)
            sends = self._number(stage.sends, True, stage)
            work = _Work(stage, receives, sends, previous=latest.get(stage.lane))
            latest[stage.lane] = work
            self.works.append(work)
            self._find_direct(work)
            self.unposted |= {n: work for n in receives if not self.envelopes[n].shared}

    def assemble(self) -> Tape:
        for work in self.works:
            if work.sends or not self.room:
                self._finish(work.previous)
            for number in work.receives:
                self._post_now(number, work)
            self._post_ahead()
            self.instructions += map(Start, work.sends)
            self.open.append(work)
        while self.open:
            self._finish(self.open.popleft())
        return Tape(tuple(self.envelopes), tuple(self.instructions), self.extent)

    def _number(self, messages: tuple[Message, ...], outgoing: bool, stage: Stage) -> range:
        """Make an envelope for each message, and return the envelopes' numbers."""
        for peer, lo, hi, wide in messages:
            tag = self.tags[outgoing, peer] % TAGS
            self.tags[outgoing, peer] += 1
            shared = peer in self.shared
            self.envelopes.append(
                Envelope(
                    outgoing, peer, tag, lo, hi, stage.step, shared, lane=stage.lane, wide=wide
                )
            )
        return range(len(self.envelopes) - len(messages), len(self.envelopes))

    def _find_direct(self, work: _Work) -> None:
        """Record which of the stage's receives can land in the vector, with no scratch."""
        stage, previous = work.stage, work.previous
        combined = {s for fold in stage.folds if len(fold.sources) > 1 for s in fold.sources}
        for index, (number, message) in enumerate(zip(work.receives, stage.receives)):
            if self.envelopes[number].shared or index in combined or _touches(stage.sends, message):
                continue
            if previous and not _touches([*previous.stage.sends, *previous.stage.folds], message):
                work.direct[number] = previous.previous
            else:
                work.direct[number] = previous

    def _post_now(self, number: int, work: _Work) -> None:
        """Post a receive, after finishing the stages that hold the memory it needs."""
        if number not in self.unposted:
            return
        if number in work.direct:
            self._finish(work.direct[number])
        else:
            while not self._place(number, self.room if self.open else None):
                self._finish(self.open.popleft())
        self._post(number)

    def _post_ahead(self) -> None:
        """Post later receives early, as far as their memory is free without waiting."""
        full = False  # scratch is given out in order, so no receive waits on a later one
        for number, work in list(islice(self.unposted.items(), _AHEAD if self.room else 0)):
            if number > self._horizon():
                break
            if number in work.direct:
                blocker = work.direct[number]
                if blocker is None or blocker.done:
                    self._post(number)
            elif not full and self._place(number, self.room):
                self._post(number)
            else:
                full = True

    def _horizon(self) -> int:
        """Return the highest number of an envelope that may be posted ahead now."""
        return (self.open[-1].sends.stop if self.open else 0) + 2 * _AHEAD

    def _post(self, number: int) -> None:
        del self.unposted[number]
        self.instructions.append(Start(number))

    def _place(self, number: int, limit: int | None) -> bool:
        """Give a receive the first gap in scratch below `limit`. Return False if none fits."""
        envelope = self.envelopes[number]
        size, offset = -(-envelope.room // _ALIGN) * _ALIGN, 0
        for start, end in sorted(self.taken.values()):
            if offset + size <= start:
                break
            offset = end
        if limit is not None and offset + size > limit:
            return False
        self.taken[number] = (offset, offset + size)
        self.extent = max(self.extent, offset + size)
        self.envelopes[number] = envelope._replace(scratch=offset)
        return True

    def _finish(self, work: _Work | None) -> None:
        """Complete `work` and everything before it in its lane."""
        chain = []
        while work and not work.done:
            chain.append(work)
            work = work.previous
        for work in reversed(chain):
            unfinished = [*work.receives, *work.sends]
            for fold in work.stage.folds:
                fold = _renumber(fold, work.receives)
                if fold.sources[0] not in work.direct and fold.sources != (OWN,):
                    unfinished = self._wait_before(fold, unfinished)
                    self.instructions.append(fold)
            self.instructions += map(Wait, unfinished)
            for number in work.receives:
                self.taken.pop(number, None)
            work.done = True

    def _wait_before(self, fold: Fold, unfinished: list[int]) -> list[int]:
        """Wait for the envelopes that must be complete before `fold`, and return the others.

        A fold needs the receives that it reads, and the sends of the elements that it overwrites.
        """
        others = []
        for number in unfinished:
            envelope = self.envelopes[number]
            if self.folds_early and (envelope.hi <= fold.lo or fold.hi <= envelope.lo):
                others.append(number)
            else:
                self.instructions.append(Wait(number))
        return others
