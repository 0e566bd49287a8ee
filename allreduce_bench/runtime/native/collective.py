"""A collective that the C core runs and times."""

import copy
import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from allreduce_bench.runtime.buffers import Buffer, Operands
from allreduce_bench.runtime.collective import Broken, Collective, Reduction
from allreduce_bench.runtime.native import binding
from allreduce_bench.runtime.native.instructions import (
    FIXED,
    OUTPUT,
    BlockUse,
    Instruction,
    Kind,
    fold,
    place,
)
from allreduce_bench.runtime.native.instructions import Tape as CoreTape
from allreduce_bench.runtime.native.stamps import TapeSource, outline, stamped, timed
from allreduce_bench.runtime.native.translate import Translator, arithmetic
from allreduce_bench.runtime.recording import Recording
from allreduce_bench.runtime.tape.layout import Tile
from allreduce_bench.runtime.tape.slots import Slot
from allreduce_bench.runtime.transports.base import Transport
from allreduce_bench.runtime.transports.tcp import Sockets
from allreduce_bench.schedule.tape import Envelope

_REASONS = {
    binding.ABORTED: "aborted",
    binding.PEER_FAILED: "a peer has failed",
    binding.UNPREPARED: "its tensors could not be read",
}


class Native(Collective):
    """This is a collective that the C core runs.

    Its `job` is the C structure that holds the tapes, which are lists of instructions. Add the
    tapes with `append` or `append_tile`, in the order in which their data lies in the buffer. Then
    call the collective.
    """

    def __init__(
        self,
        transport: Transport,
        operands: Operands,
        reduction: Reduction,
        wire: binding.Wire | None = None,
        sockets: Sockets | None = None,
    ) -> None:
        """Messages go through `sockets` if they are given, and otherwise through the library."""
        super().__init__(operands)
        self.transport, self.reduction = transport, reduction
        self._core = binding.core()
        self._tapes: list[CoreTape] = []
        self._origins: dict[int, TapeSource] = {}  # keyed by the tape's index in `_tapes`
        self._wire = wire or transport.wire()
        self._sockets = sockets
        self.hooks: list[Callable[[binding.Job], object]] = []
        self.kept: list[object] = []  # keeps alive every object whose address C holds
        self.receives: set[int] = set()  # the address of each receive's MPI request
        self.job = binding.Job(
            wire=self._wire or binding.Wire(),
            sockets=sockets.native if sockets else None,
            arithmetic=arithmetic(reduction),
            control=ctypes.pointer(transport.control),
            awaited=-1,
        )
        self._addresses = operands.input.address, self.buffer.address
        transport.jobs.add(self)

    def append(
        self,
        instructions: Sequence[Instruction],
        size: int = 0,
        passes: int = 1,
        divides: bool = False,
        others: Sequence[Sequence[Instruction]] = (),
    ) -> None:
        """Add a tape whose `instructions` run `passes` times, each time on the next `size` bytes.

        If `divides` is set, each pass ends by dividing its bytes by the number of ranks. `others`
        are further versions of `instructions`, which differ only in the addresses of their slots in
        shared memory. The C core uses the versions in turn, each for two passes.
        """
        last = []
        if divides and size and self.reduction.ranks > 1:
            whole = place(0, OUTPUT)
            last = [fold(whole, [whole], size, divided=1)]
        every = [each for version in (instructions, *others) for each in (*version, *last)]
        array = (Instruction * len(every))(*every)
        length = len(instructions) + len(last)
        self._tapes.append(CoreTape(array, length, passes, size, last_version=len(others)))
        self.job.tapes = (CoreTape * len(self._tapes))(*self._tapes)
        self.job.length = len(self._tapes)
        self.kept += [every, array]

    def append_tile(
        self,
        tile: Tile,
        scratch: Buffer,
        slots: Sequence[Mapping[int, Slot]] = ({},),
        last: Sequence[Instruction] = (),
    ) -> None:
        """Translate the tape of `tile` for the C core, and add it to the job.

        The instructions in `last` are appended to the tape. `slots` has one mapping for each
        version of the tape (see `append`). A mapping gives each message's slot in shared memory, by
        the message's number.
        """
        envelopes = tile.tape.envelopes
        request = binding.Message if self._sockets else ctypes.c_int64  # an MPI request
        requests = (request * len(envelopes))()
        self.kept += [requests, scratch]
        messages: dict[int, _Message] = {}

        def message(number: int, starts: bool, made: Instruction) -> Instruction:
            envelope = envelopes[number]
            made.cell = (ctypes.addressof(requests) + ctypes.sizeof(request) * number, None)
            if self._sockets:
                kind = Kind.TCP_SEND if envelope.outgoing else Kind.TCP_RECEIVE
                made.kind = kind if starts else Kind.TCP_FINISH
                return made
            if self._wire:
                kind = Kind.SEND if envelope.outgoing else Kind.RECEIVE
                made.kind = kind if starts else Kind.TEST
                if made.kind == Kind.RECEIVE:
                    self.receives.add(made.cell[0])
                return made
            message = messages.setdefault(number, _Message(self.transport, envelope, made))
            if starts:
                return self._pause(message.start, made)
            return self._pause(message.wait, made, made.peer)

        index, footprint = self.transport.members.index, self.operands.footprint
        versions = []
        for own in slots:
            translator = Translator(tile, own, self.reduction, footprint, scratch.address, index)
            made = translator.translate(message, self.hook)
            versions.append([each for each in (*made, *last) if each is not None])
        kept = bytearray(each is not None for each in made)
        self._origins[len(self._tapes)] = TapeSource(tile.tape, kept)
        size = tile.count * self.reduction.itemsize
        self.append(versions[0], size, tile.passes, tile.divides, versions[1:])

    def take_uneven_blocks(self) -> None:
        """Prepare the job for uneven all-to-alls, in which each call says where each block lies.

        This lists every use that an instruction makes of the caller's memory, so that the queue can
        set the block's address and length before each call. Afterwards only the queue can start the
        job. The tapes must have been laid out to run shorter vectors too (`elastic`), must send
        each block straight to its receiver, and must have only one version.
        """
        uses = []
        for tape in self._tapes:
            for number in range(tape.length):
                each = tape.instructions[number]
                sources = [each.sources[n] for n in range(each.count)] if each.sources else []
                for where in (each.target, *sources):
                    if where.base != FIXED:
                        block = where.block + (self.reduction.ranks if where.base == OUTPUT else 0)
                        addresses = ctypes.addressof(each), ctypes.addressof(where)
                        uses.append(BlockUse(*addresses, block, where.at[0]))
        array = (BlockUse * len(uses))(*uses)
        self.kept.append(array)
        self.job.block_uses, self.job.block_use_count = ctypes.addressof(array), len(array)

    def on(self, operands: Operands) -> "Native":
        """Return a copy of this collective that runs the same tapes on other buffers."""
        other = copy.copy(self)
        other.operands, other.buffer = operands, operands.output
        other._addresses = operands.input.address, operands.output.address
        return other

    def hook(self, function: Callable[[], object]) -> Instruction:
        """Return an instruction that calls `function` in Python. An exception ends the call."""
        return self._pause(lambda _: function(), Instruction())

    def _pause(
        self, hook: Callable[[binding.Job], object], on: Instruction, peer: int = -1
    ) -> Instruction:
        """Return an instruction that pauses the C core, so that Python can call `hook(job)`.

        During the call, `job.memory` and `job.bytes` give the memory that the instruction `on`
        names.
        """
        self.hooks.append(hook)
        return Instruction(
            Kind.HOOK, peer, 0, len(self.hooks) - 1, 0, on.bytes, on.start, on.target
        )

    @property
    def awaited(self) -> int | None:
        index = self.job.awaited
        return None if index < 0 else self.transport.members.nodes[index]

    @contextmanager
    def recording(self, into: Recording) -> Iterator[None]:
        nodes, itemsize = self.transport.members.nodes, self.reduction.itemsize
        outlines = [
            list(outline(tape, self._origins.get(number), itemsize, nodes))
            for number, tape in enumerate(self._tapes)
        ]
        count = sum(len(each) * tape.passes for each, tape in zip(outlines, self._tapes))
        if not (self._origins and into.reserve(count)):  # `vendor` has no tape to trace
            yield
            return
        with stamped(self.job, self._tapes) as readings:
            yield
        into.spans += timed(self._tapes, outlines, readings)

    def carry(self, stamp: int) -> None:
        self.job.stamp = stamp

    def __call__(self) -> None:
        self.job.input, output = self._addresses
        if status := self._core.arb_start_job(self.job, output):
            self.finish(status)

    def finish(self, status: int, barrier: "Native | None" = None) -> None:
        """Continue a call for which the C core returned `status`, until the call ends or fails.

        The C core pauses when a hook must run, and at intervals during a long wait.
        """
        job, hooks, resume = self.job, self.hooks, self._core.arb_resume_job
        try:
            while status == binding.PAUSED:
                if (number := job.hook) >= 0:
                    hooks[number](job)
                else:
                    self.transport.while_waiting(job.awaited)
                status = resume(job)
            if status:
                raise Broken(self._explain(status, barrier))
        except BaseException:
            self.transport.abandoned.append(self)
            raise

    def can_time(self, barrier: Callable[[], None] | None) -> bool:
        """Return whether the C core can run this call and `barrier` without help from Python."""
        if self.hooks:
            return False
        return barrier is None or (isinstance(barrier, Native) and not barrier.hooks)

    def time(
        self,
        samples: int,
        calls: int,
        barrier: Callable[[], None] | None,
        source: Buffer | None,
        queued_as: binding.Call | None = None,
    ) -> list[float]:
        """Take `samples` timings of `calls` calls each, and return the seconds per call of each.

        Before each timing, the input is restored from `source` and `barrier` is called, if they are
        given. The timing loop runs in the C core if `can_time` allows it, and otherwise in Python.
        With `queued_as`, the loop in C submits each call to the C core's queue of calls, as an
        application's calls are submitted.
        """
        if not self.can_time(barrier):
            return super().time(samples, calls, barrier, source)
        gate = barrier if isinstance(barrier, Native) else None
        self.job.input, output = self._addresses
        if gate:
            gate.job.input = gate.operands.input.address
        seconds = (ctypes.c_double * samples)()
        status = self._core.arb_time(
            self.job,
            queued_as,
            output,
            gate.job if gate else None,
            source.address if source else None,
            self.operands.input.size,
            samples,
            calls,
            seconds,
        )
        self.finish(status, gate)
        self.began = self.job.began
        return list(seconds)

    def _time_calls(self, calls: int) -> float:
        return super()._time_calls(calls) if self.hooks else self.time(1, calls, None, None)[0]

    def _explain(self, status: int, barrier: "Native | None") -> str:
        """Return the error message for the C core's failure `status`."""
        if status == binding.PEER_ENDED:
            return f"rank {self.awaited} has left: its process ended, or it closed the group"
        if status == binding.DISCONNECTED:
            return f"the connection to rank {self.awaited} has ended: it has left, or has failed"
        if status == binding.GARBLED:
            return f"rank {self.awaited} sent a message of the wrong length"
        if status != binding.TIMED_OUT:
            return _REASONS.get(status) or self.transport.explain(status)
        stuck = barrier if barrier and barrier.awaited is not None else self
        where = " in the barrier" if stuck is barrier else ""
        seconds = stuck.job.timeout or self.transport.timeout
        return f"no answer from node {stuck.awaited}{where} within the timeout of {seconds:g} s"


class _Message:
    """This class starts and awaits a message in Python, for a transport that C cannot call."""

    def __init__(self, transport: Transport, envelope: Envelope, made: Instruction) -> None:
        self._transport, self._outgoing = transport, envelope.outgoing
        self._peer, self._tag = made.peer, made.tag
        self._span = 0, 0

    def start(self, job: binding.Job) -> None:
        if (span := (job.memory, job.bytes)) != self._span:
            self._span, self._memory = span, Buffer.at(*span)
        tag = self._transport.tag(job.stamp, self._tag)
        self._request = self._transport.start(self._outgoing, self._memory, self._peer, tag)

    def wait(self, job: binding.Job) -> None:
        self._transport.wait_within(self._request, job.timeout or self._transport.timeout)
        self._request = None
