"""A collective that the C core runs and times."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from allreduce_bench.runtime.buffers import Buffer, Operands
from allreduce_bench.runtime.collective import Broken, Collective, Reduction
from allreduce_bench.runtime.native import binding
from allreduce_bench.runtime.native.instructions import OUTPUT, Instruction, Kind, fold, place
from allreduce_bench.runtime.native.instructions import Tape as CoreTape
from allreduce_bench.runtime.native.stamps import Origin, outline, stamped, timed
from allreduce_bench.runtime.native.translate import Translator, arithmetic
from allreduce_bench.runtime.recording import Recording
from allreduce_bench.runtime.tape.layout import Tile
from allreduce_bench.runtime.transports.base import Transport
from allreduce_bench.schedule.tape import (
    TAG_RANGE,
    Envelope,
)


class Native(Collective):
    """Add tiles, or raw instructions, in the order of their spans; then call it."""

    def __init__(
        self,
        transport: Transport,
        operands: Operands,
        reduction: Reduction,
        wire: binding.Wire | None = None,
    ) -> None:
        super().__init__(operands)
        self._transport, self._reduction = transport, reduction
        self._core = binding.core()
        self._tapes: list[CoreTape] = []
        self._origins: dict[int, Origin] = {}  # by tape
        self._wire = wire or transport.wire()
        self.hooks: list[Callable[[binding.Job], object]] = []
        self.has_ended: Callable[[int], bool] = lambda _: False  # whether a node's process has
        self.kept: list[object] = []  # whatever C holds an address of
        self.job = binding.Job(
            wire=self._wire or binding.Wire(),
            arithmetic=arithmetic(reduction),
            oversubscribed=transport.members.oversubscribed,
            timeout=transport.members.timeout,
            abort=ctypes.pointer(transport.aborted),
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
            whole = place(0, OUTPUT)
            instructions = [*instructions, fold(whole, [whole], size, divided=1)]
        array = (Instruction * len(instructions))(*instructions)
        self._tapes.append(CoreTape(array, len(array), passes, size))
        self.job.tapes = (CoreTape * len(self._tapes))(*self._tapes)
        self.job.length = len(self._tapes)
        self.kept += [instructions, array]

    def append_tile(self, tile: Tile, scratch: Buffer) -> None:
        envelopes = tile.tape.envelopes
        requests = (ctypes.c_int64 * len(envelopes))()
        self.kept += [requests, scratch]
        messages: dict[int, _Message] = {}

        def message(number: int, starts: bool, made: Instruction) -> Instruction:
            envelope = envelopes[number]
            if self._wire:
                kind = Kind.SEND if envelope.outgoing else Kind.RECEIVE
                made.kind = kind if starts else Kind.TEST
                made.cell = (ctypes.addressof(requests) + 8 * number, None)
                return made
            message = messages.setdefault(number, _Message(self._transport, envelope, made))
            if starts:
                return self._pause(message.start, made)
            return self._pause(message.wait, made, made.peer)

        index = self._transport.members.index
        translator = Translator(tile, self._reduction, self.buffer.size, scratch.address, index)
        made = translator.translate(message, self.hook)
        kept = bytearray(each is not None for each in made)
        self._origins[len(self._tapes)] = Origin(tile.tape, kept)
        size = tile.count * self._reduction.itemsize
        self.append([each for each in made if each is not None], size, tile.passes, tile.divides)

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
        return None if index < 0 else self._transport.members.nodes[index]

    @contextmanager
    def recording(self, into: Recording) -> Iterator[None]:
        nodes, itemsize = self._transport.members.nodes, self._reduction.itemsize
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
            self._transport.abandoned.append(self)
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
            return "aborted" if status == binding.ABORTED else self._transport.explain(status)
        stuck = barrier if barrier and barrier.awaited is not None else self
        where = " in the barrier" * (stuck is barrier)
        return f"no answer from node {stuck.awaited}{where} in {stuck.job.timeout:g} s"


class _Message:
    """One that the transport must start and wait for, since the C core cannot."""

    def __init__(self, transport: Transport, envelope: Envelope, made: Instruction) -> None:
        self._transport, self._outgoing = transport, envelope.outgoing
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
        self._request = self._transport.start(self._outgoing, memory, self._peer, tag)

    def wait(self, job: binding.Job) -> None:
        self._transport.wait(self._request)
        if self._landing:
            self._memory.copy_from(self._landing.part(0, job.bytes))
        self._request = self._landing = None
