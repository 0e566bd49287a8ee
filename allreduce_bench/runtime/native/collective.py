"""A collective that the C core runs and times."""

import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from allreduce_bench.elements import OPS
from allreduce_bench.runtime.backend import Backend
from allreduce_bench.runtime.buffers import Buffer, Operands
from allreduce_bench.runtime.collective import Broken, Collective, Reduction
from allreduce_bench.runtime.native import binding
from allreduce_bench.runtime.native.binding import Instruction, Kind, Place
from allreduce_bench.runtime.native.stamps import Origin, outline, stamped, timed
from allreduce_bench.runtime.recording import Recording
from allreduce_bench.schedule.placing import APART, last_writes
from allreduce_bench.schedule.tape import (
    TAG_RANGE,
    Area,
    Combine,
    Envelope,
    Hook,
    Spot,
    Start,
    Tape,
    Wait,
)

_STREAMED = 8 << 20  # bytes in an output, from which writes to it bypass the caches


class Slot(NamedTuple):
    """The two addresses of a shared envelope's flag, and of its data."""

    flags: tuple[int, int]
    data: tuple[int, int]
    lender: int = 0  # the sender's process, if the data is only an address in it


@dataclass(frozen=True)
class Tile:
    """A tape that is replayed `passes` times, each `count` elements further on."""

    tape: Tape
    count: int
    passes: int = 1
    divides: bool = False  # its result by the ranks, at the end
    slots: Mapping[int, Slot] = field(default_factory=dict)  # by envelope


def place(at: int, base: int = binding.FIXED, block: int = 0) -> Place:
    return Place((at, at), base, block)


def fold(target: Place, sources: Sequence[Place], size: int, divided: int = 0) -> Instruction:
    """`divided` counts from 1: that source is first divided by the ranks."""
    places = (Place * len(sources))(*sources)
    start = _start(target, *sources)
    return Instruction(Kind.FOLD, 0, 0, len(places), divided, size, start, target, places)


def _start(*places: Place) -> int:
    return next((each.at[0] for each in places if each.base != binding.FIXED), binding.UNCUT)


def signal(kind: Kind, flags: tuple[int, int], peer: int = 0) -> Instruction:
    """Raise or await a flag: a slot with no data."""
    return Instruction(kind, peer, cell=flags)


class Native(Collective):
    """Add tiles, or raw instructions, in the order of their spans; then call it."""

    def __init__(
        self,
        backend: Backend,
        operands: Operands,
        reduction: Reduction,
        wire: binding.Wire | None = None,
    ) -> None:
        super().__init__(operands)
        self._backend, self._reduction = backend, reduction
        self._core = binding.core()
        self._tapes: list[binding.Tape] = []
        self._origins: dict[int, Origin] = {}  # by tape
        self._wire = wire or backend.wire()
        self.hooks: list[Callable[[binding.Job], object]] = []
        self.has_ended: Callable[[int], bool] = lambda _: False  # whether a node's process has
        self.kept: list[object] = []  # whatever C holds an address of
        self.job = binding.Job(
            wire=self._wire or binding.Wire(),
            kernels=binding.kernels(reduction.dtype),
            op=OPS.index(reduction.combine),
            ranks=reduction.ranks,
            oversubscribed=backend.members.oversubscribed,
            timeout=backend.members.timeout,
            abort=ctypes.pointer(backend.aborted),
            awaited=-1,
            input=operands.input.address,
        )
        self.address = ctypes.c_void_p(ctypes.addressof(self.job))
        # For a caller that counts microseconds: aim `target` and `job.input` at any memory like the
        # operands, call `run`, and `finish` with a status that is not 0.
        self.target = ctypes.c_void_p(self.buffer.address)
        self._addresses = self.buffer.address, operands.input.address
        self.run = partial(self._core.arb_call, self.address, self.target)

    @property
    def entry(self) -> tuple[int | None, int | None]:
        """The addresses of the function and of the job, for a caller in C."""
        return ctypes.cast(self._core.arb_call, ctypes.c_void_p).value, self.address.value

    def append(
        self,
        instructions: Sequence[Instruction],
        size: int = 0,
        passes: int = 1,
        divides: bool = False,
    ) -> None:
        """Add instructions that cover the next `size` bytes, `passes` times over.

        If it `divides`, each pass ends by dividing those bytes by the ranks.
        """
        if divides and size and self._reduction.ranks > 1:
            whole = place(0, binding.OUTPUT)
            instructions = [*instructions, fold(whole, [whole], size, divided=1)]
        array = (Instruction * len(instructions))(*instructions)
        self._tapes.append(binding.Tape(array, len(array), passes, size))
        self.job.tapes = (binding.Tape * len(self._tapes))(*self._tapes)
        self.job.length = len(self._tapes)
        self.kept += [instructions, array]

    def append_tile(self, tile: Tile, scratch: Buffer) -> None:
        itemsize, envelopes = self._reduction.itemsize, tile.tape.envelopes
        requests = (ctypes.c_int64 * len(envelopes))()
        self.kept += [requests, scratch]
        large = self.buffer.size >= _STREAMED and tile.passes > 1
        spares = large and not self._reduction.in_place and not tile.divides
        unread = last_writes(tile.tape) if spares else set()
        filled: set[Slot] = set()
        messages: dict[int, _Message] = {}

        def locate(spot: Spot | None) -> Place:
            assert spot
            skip = spot.at * itemsize
            if spot.area == Area.SLOT:
                return Place(tuple(at + skip for at in tile.slots[spot.envelope].data))
            if spot.area == Area.SCRATCH:
                return place(scratch.address + skip)
            block, at = divmod(spot.at, APART)
            base = binding.INPUT if spot.area == Area.INPUT else binding.OUTPUT
            return place(at * itemsize, base, block)

        def combine(each: Combine) -> Instruction:
            size, first = each.length * itemsize, each.sources[0]
            if first.area == Area.SLOT and (slot := tile.slots[first.envelope]).lender:
                made = fold(
                    locate(each.target), [Place(slot.data), place(first.at * itemsize)], size
                )
                made.kind, made.tag = Kind.READ, slot.lender
                return made
            divided = next((n for n, source in enumerate(each.sources, 1) if source.raw), 0)
            made = fold(locate(each.target), [*map(locate, each.sources)], size, divided)
            made.kind = Kind.STREAM if each in unread else Kind.FOLD
            return made

        def move(number: int, starts: bool) -> Instruction | None:
            envelope = envelopes[number]
            made = Instruction(
                peer=self._backend.members.index[envelope.peer],
                tag=envelope.tag,
                bytes=(envelope.hi - envelope.lo) * itemsize,
                target=locate(envelope.spot) if envelope.spot else Place(),
            )
            made.start = _start(made.target)
            if not envelope.shared and self._wire:
                kind = Kind.SEND if envelope.outgoing else Kind.RECEIVE
                made.kind = kind if starts else Kind.TEST
                made.cell = (ctypes.addressof(requests) + 8 * number, None)
                return made
            if not envelope.shared:
                message = messages.setdefault(number, _Message(self._backend, envelope, made))
                if starts:
                    return self._pause(message.start, made)
                return self._pause(message.wait, made, made.peer)
            slot = tile.slots[number]
            if starts != envelope.outgoing or slot in filled:
                return None
            if not starts:
                return signal(Kind.AWAIT, slot.flags, made.peer)
            filled.add(slot)
            if envelope.spot and envelope.spot.area == Area.SLOT:  # it was packed there
                return signal(Kind.PUT, slot.flags)
            made.kind, made.cell = Kind.LEND if slot.lender else Kind.PUT, slot.flags
            made.count, made.sources = 1, (Place * 1)(made.target)
            made.target = Place(slot.data)
            return made

        instructions: list[Instruction] = []
        origin = self._origins[len(self._tapes)] = Origin(tile.tape, bytearray())
        for each in tile.tape.instructions:
            before = len(instructions)
            if isinstance(each, Combine):
                instructions.append(combine(each))
            elif isinstance(each, Hook):
                instructions.append(self.hook(each.call))
            elif isinstance(each, Start | Wait) and (
                made := move(each.envelope, isinstance(each, Start))
            ):
                instructions.append(made)
            origin.made.append(len(instructions) - before)
        self.append(instructions, tile.count * itemsize, tile.passes, tile.divides)

    def hook(self, function: Callable[[], object]) -> Instruction:
        """An instruction that has Python call `function`. What that raises ends the call."""
        return self._pause(lambda _: function(), Instruction())

    def _pause(
        self, hook: Callable[[binding.Job], object], on: Instruction, peer: int = -1
    ) -> Instruction:
        self.hooks.append(hook)
        return Instruction(
            Kind.HOOK, peer, 0, len(self.hooks) - 1, 0, on.bytes, on.start, on.target
        )

    @property
    def awaited(self) -> int | None:
        index = self.job.awaited
        return None if index < 0 else self._backend.members.nodes[index]

    @contextmanager
    def recording(self, into: Recording) -> Iterator[None]:
        nodes, itemsize = self._backend.members.nodes, self._reduction.itemsize
        outlines = [
            list(outline(tape, self._origins.get(number), itemsize, nodes))
            for number, tape in enumerate(self._tapes)
        ]
        count = sum(len(each) * tape.passes for each, tape in zip(outlines, self._tapes))
        if not (self._origins and into.reserve(count)):  # the library's own call has no origin
            yield
            return
        with stamped(self.job, self._tapes) as readings:
            yield
        into.spans += timed(self._tapes, outlines, readings)

    def __call__(self) -> None:
        self.target.value, self.job.input = self._addresses
        if status := self.run():
            self.finish(status)

    def finish(self, status: int, barrier: "Native | None" = None) -> None:
        """Go on with a call that returned `status`, until it has ended or broken."""
        job, hooks, resume = self.job, self.hooks, self._core.arb_resume
        ended = None
        try:
            while status == binding.PAUSED:
                if (number := job.hook) >= 0:
                    hooks[number](job)
                elif (node := self.awaited) is not None and self.has_ended(node):
                    if node == ended:  # one more look was due: it may have answered as it went
                        raise Broken(f"the process of node {node} has ended")
                    ended = node
                status = resume(self.address)
            if status:
                raise Broken(self._explain(status, barrier))
        except BaseException:
            self._backend.abandoned.append(self)
            raise

    def time(
        self, samples: int, calls: int, barrier: Callable[[], None] | None, source: Buffer | None
    ) -> list[float]:
        gate = barrier if isinstance(barrier, Native) and not barrier.hooks else None
        if self.hooks or barrier is not gate:
            return super().time(samples, calls, barrier, source)
        seconds, size = (ctypes.c_double * samples)(), self.operands.input.size
        around = (gate and gate.address, source and source.address)
        status = self._core.arb_time(
            self.address, self._addresses[0], *around, size, samples, calls, seconds
        )
        self.finish(status, gate)
        self.began = self.job.began
        return list(seconds)

    def _time_calls(self, calls: int) -> float:
        return super()._time_calls(calls) if self.hooks else self.time(1, calls, None, None)[0]

    def _explain(self, status: int, barrier: "Native | None") -> str:
        if status == binding.UNREAD:
            return "a peer's memory could not be read"
        if status == binding.OTHER_LENGTH:
            return f"node {self.awaited} has data of another length"
        if status != binding.TIMED_OUT:
            return "aborted" if status == binding.ABORTED else self._backend.explain(status)
        stuck = barrier if barrier and barrier.awaited is not None else self
        where = " in the barrier" * (stuck is barrier)
        return f"no answer from node {stuck.awaited}{where} in {stuck.job.timeout:g} s"


class _Message:
    """One that the backend must start and wait for, since the C core cannot."""

    def __init__(self, backend: Backend, envelope: Envelope, made: Instruction) -> None:
        self._backend, self._outgoing = backend, envelope.outgoing
        self._size, self._peer, self._tag = made.bytes, made.peer, made.tag
        self._span = 0, 0
        self._landing: Buffer | None = None

    def start(self, job: binding.Job) -> None:
        if (span := (job.memory, job.bytes)) != self._span:
            self._span, self._memory = span, Buffer.at(*span)
        if job.bytes < self._size and not self._outgoing:  # the sender may not have cut it
            self._landing = Buffer.allocate(self._size)
        tag = self._tag ^ job.pitch % 65521 * TAG_RANGE  # so that other lengths never meet
        memory = self._landing or self._memory
        self._request = self._backend.start(self._outgoing, memory, self._peer, tag)

    def wait(self, job: binding.Job) -> None:
        self._backend.wait(self._request)
        if self._landing:
            self._memory.copy_from(self._landing.part(0, job.bytes))
        self._request = self._landing = None
