"""A collective that the C core runs and times."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from allreduce_bench.elements import ITEMSIZE, OPS
from allreduce_bench.runtime.backend import Backend, Broken, Collective, Reduction
from allreduce_bench.runtime.buffers import Buffer
from allreduce_bench.runtime.native import binding
from allreduce_bench.runtime.native.binding import Instruction, Kind, Place
from allreduce_bench.schedule.lowering import OWN, Fold
from allreduce_bench.schedule.tape import Hook, Start, Tape


class Slot(NamedTuple):
    """The two addresses of a shared envelope's flag, and of its data."""

    flags: tuple[int, int]
    data: tuple[int, int]


@dataclass(frozen=True)
class Tile:
    """A tape that is replayed over `passes` successive spans of `count` elements."""

    tape: Tape
    count: int
    passes: int = 1
    slots: Mapping[int, Slot] = field(default_factory=dict)  # by envelope


def in_buffer(offset: int) -> Place:
    return Place((offset, offset), ctypes.c_size_t(-1))


class Native(Collective):
    """Add tiles, or raw instructions, in the order of their spans; then call it."""

    def __init__(
        self, backend: Backend, buffer: Buffer, reduction: Reduction, wire: binding.Wire
    ) -> None:
        super().__init__(buffer)
        self._backend, self._reduction = backend, reduction
        self._core = binding.core()
        self._tapes: list[binding.Tape] = []
        self._failure: BaseException | None = None
        self.kept: list[object] = []  # whatever C holds an address of
        kind = list(ITEMSIZE).index(reduction.dtype)
        self.job = binding.Job(
            wire=wire,
            kernel=self._core.arb_kernel_for(kind, OPS.index(reduction.combine)),
            type=kind,
            ranks=reduction.ranks,
            oversubscribed=backend.members.oversubscribed,
            timeout=backend.members.timeout,
            abort=ctypes.pointer(backend.aborted),
            awaited=-1,
        )
        self.address = ctypes.c_void_p(ctypes.addressof(self.job))
        # For a caller that counts microseconds: aim `target` at any memory as long as the buffer,
        # call `run`, and raise `error` of a status that is not 0.
        self.target = ctypes.c_void_p(buffer.address)
        self.run = partial(self._core.arb_call, self.address, self.target)

    def append(self, instructions: Sequence[Instruction], size: int = 0, passes: int = 1) -> None:
        """Add instructions that cover the next `size` bytes, `passes` times over."""
        if self._reduction.op == "avg" and not self._backend.members.is_helper:
            instructions = [
                *instructions,
                Instruction(Kind.DIVIDE, bytes=size, target=in_buffer(0)),
            ]
        array = (Instruction * len(instructions))(*instructions)
        self._tapes.append(binding.Tape(array, len(array), passes, size))
        self.job.tapes = (binding.Tape * len(self._tapes))(*self._tapes)
        self.job.length = len(self._tapes)
        self.kept += [instructions, array]

    def append_tile(self, tile: Tile, scratch: Buffer) -> None:
        itemsize, envelopes = self._reduction.itemsize, tile.tape.envelopes
        requests = (ctypes.c_int64 * len(envelopes))()
        self.kept += [requests, scratch]
        filled: set[Slot] = set()

        def place(number: int, lo: int) -> Place:
            envelope = envelopes[number] if number != OWN else None
            if envelope and envelope.shared:
                skip = (lo - envelope.lo) * itemsize
                return Place(tuple(at + skip for at in tile.slots[number].data))
            if envelope and envelope.scratch is not None:
                at = scratch.address + (envelope.scratch + lo - envelope.lo) * itemsize
                return Place((at, at))
            return in_buffer(lo * itemsize)

        def move(number: int, starts: bool) -> Instruction | None:
            envelope = envelopes[number]
            made = Instruction(
                peer=self._backend.members.index[envelope.peer],
                tag=envelope.tag,
                bytes=(envelope.hi - envelope.lo) * itemsize,
                target=place(number, envelope.lo),
            )
            if not envelope.shared:
                made.kind = (
                    (Kind.SEND if envelope.outgoing else Kind.RECEIVE) if starts else Kind.TEST
                )
                made.cell = (ctypes.addressof(requests) + 8 * number, None)
                return made
            slot = tile.slots[number]
            if starts != envelope.outgoing or slot in filled:
                return None
            made.kind, made.cell = Kind.PUT if starts else Kind.AWAIT, slot.flags
            if starts:
                filled.add(slot)
                made.sources = (Place * 1)(in_buffer(envelope.lo * itemsize))
            return made

        instructions = []
        for each in tile.tape.instructions:
            if isinstance(each, Fold):
                sources = (Place * len(each.sources))(*(place(s, each.lo) for s in each.sources))
                size, target = (each.hi - each.lo) * itemsize, place(OWN, each.lo)
                instructions.append(
                    Instruction(Kind.FOLD, 0, 0, len(sources), size, target, sources)
                )
            elif isinstance(each, Hook):
                hook = self.callback(binding.HookFunction, each.call)
                instructions.append(Instruction(Kind.HOOK, cell=(hook, None)))
            elif made := move(each.envelope, isinstance(each, Start)):
                instructions.append(made)
        self.append(instructions, tile.count * itemsize, tile.passes)

    def callback(self, signature: Any, function: Callable[..., object]) -> int | None:
        """The address of a C function that calls `function`; what it raises ends the call."""

        def guarded(*arguments: Any) -> int:
            try:
                function(*arguments)
            except BaseException as error:
                self._failure = error
                return 1
            return 0

        self.kept.append(pointer := signature(guarded))
        return ctypes.cast(pointer, ctypes.c_void_p).value

    @property
    def awaited(self) -> int | None:
        index = self.job.awaited
        return None if index < 0 else self._backend.members.nodes[index]

    def __call__(self) -> None:
        self.target.value = self.buffer.address
        if status := self.run():
            raise self.error(status)

    def time(
        self, samples: int, calls: int, barrier: Callable[[], None] | None, source: Buffer | None
    ) -> list[float]:
        if barrier and not isinstance(barrier, Native):
            return super().time(samples, calls, barrier, source)
        seconds = (ctypes.c_double * samples)()
        gate = barrier.address if isinstance(barrier, Native) else None
        input_, buffer = source and source.address, self.buffer
        if status := self._core.arb_time(
            self.address, buffer.address, gate, input_, buffer.size, samples, calls, seconds
        ):
            raise self.error(status)
        return list(seconds)

    def _time_calls(self, calls: int) -> float:
        return self.time(1, calls, None, None)[0]

    def error(self, status: int) -> BaseException:
        # Requests may still be pending on this memory, so it must outlive the backend's use.
        self._backend.abandoned.append(self)
        if self._failure:
            return self._failure
        if status == binding.TIMED_OUT:
            return Broken(f"no answer from node {self.awaited} in {self.job.timeout:g} s")
        return Broken("aborted" if status == binding.ABORTED else self._backend.explain(status))
