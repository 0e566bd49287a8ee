"""Turn a node's program into a tape: a flat list of instructions that an executor runs.

An instruction starts a message, waits for a message, or reduces received data (a fold). These
decisions are made here, before any call: where each message is received, how early its receive is
posted, and when to wait. Stages are issued in (step, lane) order and wait only for earlier stages,
so a tape cannot deadlock, even if the transport buffers nothing.
"""

from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from itertools import groupby, islice
from typing import NamedTuple

from allreduce_bench.schedule.lowering import OWN, Fold, Message, Program, Stage

TAGS = 30_000  # MPI promises tags up to 32,767; transports keep a few for themselves
_AHEAD = 64  # the most receives to post early at once; long queues slow the libraries' matching
_ALIGN = 64  # elements, so that every receive buffer in scratch starts a cache line


def room_for(values: int, wide: bool) -> int:
    """Return the memory that `values` values take, in elements. A `wide` value takes two."""
    return 2 * values if wide else values


class Area(Enum):
    """An area is one of the regions of memory that a tape reads and writes."""

    INPUT, OUTPUT, SCRATCH, SLOT = range(4)


class Location(NamedTuple):
    """A location is a place in memory, counted in elements from the start of its area."""

    area: Area
    at: int
    wide: bool = False  # the place holds partial sums, each as large as two elements
    envelope: int = -1  # in Area.SLOT, the number of the message whose shared-memory slot this is

    def after(self, values: int) -> "Location":
        """Return the location that lies `values` values after this one."""
        return Location(self.area, self.at + room_for(values, self.wide), self.wide, self.envelope)


class Envelope(NamedTuple):
    """An envelope describes one message that a tape sends or receives: the addresses [lo, hi).

    If `scratch` is set, the message is received at that offset in the scratch buffer. Otherwise,
    unless it is `shared`, it is received straight into those addresses.
    """

    outgoing: bool
    peer: int
    tag: int
    lo: int
    hi: int
    step: int
    shared: bool = False  # travels through shared memory, and is read where the sender put it
    scratch: int | None = None
    location: Location | None = None  # where the data is sent from or received; set by placing.py
    lane: int = 0
    wide: bool = False  # the message holds partial sums, each as large as two elements
    # Where the message starts in its block of the vector. placing.py sets this, unless the message
    # is wide or is not one contiguous span of one block.
    offset: int | None = None

    @property
    def room(self) -> int:
        """Return the memory that the message takes, in elements."""
        return room_for(self.hi - self.lo, self.wide)


class Start(NamedTuple):
    """This instruction posts the send or the receive of the message with the number `envelope`."""

    envelope: int


class Wait(NamedTuple):
    """This instruction waits until the message with the number `envelope` is sent or received."""

    envelope: int


class Mean(NamedTuple):
    """This says how one reduction within an average scales its values, so that no sum overflows.

    Partial sums travel divided by a power of two. The reduction multiplies each source by its entry
    in `factors` to undo that, adds the sources, and divides the sum by `divisor`. A source or a
    result that is a wide partial sum, of twice an element's size, is not scaled in this way.
    """

    factors: tuple[int, ...]
    divisor: int


class Combine(NamedTuple):
    """This instruction reduces `length` values from each of `sources` into `target`.

    It is a Fold whose operands have been given locations in memory. With one source, it is a copy.
    """

    length: int
    target: Location
    sources: tuple[Location, ...]
    envelope: int = -1  # the highest number among the messages that it reduces, or -1
    in_tree: bool = False  # reduce in a binary tree, not from left to right; see order.py
    mean: Mean | None = None


class Hook(NamedTuple):
    """This instruction calls a Python function. The benchmark uses it to inject faults."""

    call: Callable[[], None]


Instruction = Start | Wait | Fold | Combine | Hook  # on a tape, a fold's sources are envelopes


@dataclass(frozen=True)
class Tape:
    """A tape lists one node's messages, and the instructions that send, receive and reduce them."""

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
    """Return the tape that runs `program`.

    Receives are posted early, as far as they fit in `room` elements of scratch memory. A stage that
    alone needs more scratch than `room` still gets it. If `room` is 0, no receive is posted early,
    and a stage starts only when the earlier stages of its lane are done.

    Messages to and from the `shared` peers go through shared memory, and need no scratch. A
    reduction waits for all messages of its stage, or with `folds_early` only for the messages that
    overlap its elements.
    """
    return _Assembler(program, room, shared, folds_early).assemble()


def _renumber(fold: Fold, numbers: range) -> Fold:
    """Return `fold` with each receive index i among its sources replaced by `numbers[i]`."""
    return fold._replace(sources=tuple(s if s == OWN else numbers[s] for s in fold.sources))


def _touches(spans: Iterable[Message], message: Message) -> bool:
    """Return whether any of `spans` overlaps the elements of `message`."""
    return any(span.lo < message.hi and message.lo < span.hi for span in spans)


@dataclass(eq=False)
class _Work:
    """This is the assembler's record of one stage: one node's part in one step of one lane.

    `receives` and `sends` are the numbers of the stage's messages. `previous` is the stage before
    it in the same lane.
    """

    stage: Stage
    receives: range
    sends: range
    previous: "_Work | None"
    done: bool = False
    # Receives that can land in the buffer itself, each with the stage that must be done first.
    direct: "dict[int, _Work | None]" = field(default_factory=dict)

    @cached_property
    def used(self) -> list[Message]:
        """The spans of the node's memory that the stage reads or writes."""
        return [*self.stage.sends, *(span for fold in self.stage.folds for span in fold.spans)]


class _Assembler:
    """The assembler orders a program's instructions, and assigns scratch memory to its receives."""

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
        for peer, lo, hi, wide, _ in messages:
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
        """Record in `work.direct` which receives can land straight in their final place.

        Such a receive needs no scratch and no later copy.
        """
        stage, previous = work.stage, work.previous
        combined = {s for fold in stage.folds if len(fold.sources) > 1 for s in fold.sources}
        for index, (number, message) in enumerate(zip(work.receives, stage.receives)):
            if self.envelopes[number].shared or index in combined or _touches(stage.sends, message):
                continue
            if previous and not _touches(previous.used, message):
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
        """Post the receives of later stages now, if the memory that they need is already free."""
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
        """Return the highest message number whose receive may be posted early at this point."""
        return (self.open[-1].sends.stop if self.open else 0) + 2 * _AHEAD

    def _post(self, number: int) -> None:
        del self.unposted[number]
        self.instructions.append(Start(number))

    def _place(self, number: int, limit: int | None) -> bool:
        """Reserve scratch for the receive `number`, in the first gap that is large enough.

        Return False, and reserve nothing, if the reservation would end after the offset `limit`.
        """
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
        """Emit the waits and reductions that complete the stage `work`.

        Unfinished earlier stages of the same lane are completed first.
        """
        chain = []
        while work and not work.done:
            chain.append(work)
            work = work.previous
        for work in reversed(chain):
            unfinished = [*work.receives, *work.sends]
            # Folds that need no message go first, so that they run while the messages travel.
            for fold in sorted(work.stage.folds, key=lambda fold: not fold.is_local):
                fold = _renumber(fold, work.receives)
                is_done = fold.sources == (OWN,) and not fold.shifts
                if fold.sources[0] not in work.direct and not is_done:
                    unfinished = self._wait_before(fold, unfinished)
                    self.instructions.append(fold)
            self.instructions += map(Wait, unfinished)
            for number in work.receives:
                self.taken.pop(number, None)
            work.done = True

    def _wait_before(self, fold: Fold, unfinished: list[int]) -> list[int]:
        """Emit a Wait for each `unfinished` message that `fold` needs. Return the other messages.

        If `folds_early` is set, or if the fold reads only the node's own memory, the fold needs
        only the messages that overlap its elements: the receives that it reads, and the sends whose
        data it overwrites. Otherwise it waits for all messages.
        """
        others, is_early = [], self.folds_early or fold.is_local
        for number in unfinished:
            envelope = self.envelopes[number]
            if is_early and (envelope.hi <= fold.lo or fold.hi <= envelope.lo):
                others.append(number)
            else:
                self.instructions.append(Wait(number))
        return others
