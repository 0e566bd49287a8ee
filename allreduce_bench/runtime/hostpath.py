"""Reduce a part of a GPU buffer on the host's CPUs, as a second path between the GPUs.

A schedule can send chunks to a host node. On GPUs, no process plays that node. Instead, each rank
copies those chunks into pinned shared memory, on a separate stream. The ranks' CPUs take turns to
reduce the chunks, and another stream copies the results back. Meanwhile the GPUs run the rest of
the schedule. One thread enqueues all of this work.
"""

import ctypes
from collections.abc import Sequence
from functools import partial

import torch

from allreduce_bench.elements import FLOATS
from allreduce_bench.runtime import cuda
from allreduce_bench.runtime.buffers import Buffer
from allreduce_bench.runtime.collective import Collective, Reduction
from allreduce_bench.runtime.executor import divide
from allreduce_bench.runtime.native.collective import Native
from allreduce_bench.runtime.native.instructions import (
    Instruction,
    Kind,
    Place,
    fold,
    place,
    signal,
)
from allreduce_bench.runtime.native.translate import recipe_for
from allreduce_bench.runtime.transports import shm
from allreduce_bench.runtime.transports.base import Transport
from allreduce_bench.schedule.tape import Area, Combine, Location, Mean

_FLAGS = 128  # bytes per chunk: "my input is here", then "its result is here"


class HostPath(Collective):
    """This collective reduces some chunks on the host's CPUs while the GPUs reduce the rest."""

    def __init__(
        self,
        transport: Transport,
        device_part: Collective,
        chunks: Sequence[tuple[int, int]],
        reduction: Reduction,
    ) -> None:
        """Set up shared memory for `chunks`, the element ranges that the CPUs reduce.

        All ranks must construct their `HostPath` together. `device_part` is the collective that
        reduces the other elements on the GPUs. For an average of floats, it must do its own
        division. For an average of integers it must leave the sum, because this class divides the
        whole buffer at the end.
        """
        super().__init__(device_part.operands)
        self._device_part, self._reduction = device_part, reduction
        self._torch = torch.get_device_module(self.buffer.device)
        on_gpu = self.buffer.device == "cuda"
        stream = cuda.own_stream if on_gpu else self._torch.Stream
        self._down, self._up = stream(), stream()
        self._tensor = self.buffer.tensor(reduction.dtype)
        members, given, owed = transport.members, self.operands.input.raw, self.buffer.raw
        total = sum(hi - lo for lo, hi in chunks) * reduction.itemsize
        offset = len(chunks) * _FLAGS
        shared = shm.share(transport, offset + 2 * total, members.nodes, None)
        self._segments = segments = {node: shared[node][0] for node in members.nodes}
        if on_gpu:
            for segment in segments.values():
                cuda.pin(segment)
        summed = Reduction(reduction.dtype, reduction.combine, reduction.ranks)
        self._cpu = Native(transport, self.operands, summed)
        self._downloads = []
        mine, instructions, uploads = segments[members.node], [], []
        for number, (lo, hi) in enumerate(chunks):
            at = slice(lo * reduction.itemsize, hi * reduction.itemsize)
            span = owed[at]
            size, reducer = len(span), members.nodes[number % len(members.nodes)]
            arrived, reduced = number * _FLAGS, number * _FLAGS + _FLAGS // 2
            event = self._torch.Event()
            self._downloads.append((mine.tensor("uint8")[offset:][:size], given[at], event))
            instructions += [self._cpu.hook(event.synchronize), _flag(Kind.PUT, mine, arrived)]
            if reducer == members.node:
                instructions += [_flag(Kind.AWAIT, s, arrived) for s in segments.values()]
                sources = [_at(segment, offset) for segment in segments.values()]
                instructions.append(_reduce(_at(mine, offset + total), sources, size, reduction))
                instructions.append(_flag(Kind.PUT, mine, reduced))
            result = segments[reducer].tensor("uint8")[offset + total :][:size]
            uploads.append(_flag(Kind.AWAIT, segments[reducer], reduced))
            uploads.append(self._cpu.hook(partial(span.copy_, result, non_blocking=True)))
            if reducer == members.nodes[-1]:  # every CPU has had a chunk: send that round back
                instructions, uploads = instructions + uploads, []
            offset += size
        self._cpu.append(instructions + uploads)

    @property
    def parts(self) -> list[Collective]:
        return [self._device_part]

    def __call__(self) -> None:
        main = self._torch.current_stream()
        self._down.wait_stream(main)
        with self._torch.stream(self._down):
            for staging, span, event in self._downloads:
                staging.copy_(span, non_blocking=True)
                event.record(self._down)
        self._device_part()
        with self._torch.stream(self._up):
            self._cpu()
        main.wait_stream(self._up)
        if self._reduction.op == "avg" and self._reduction.dtype not in FLOATS:
            divide(self._tensor, self._reduction.ranks)


def _reduce(target: Place, sources: list[Place], size: int, reduction: Reduction) -> Instruction:
    """Return the instruction that reduces all ranks' copies of one chunk into `target`.

    For an average of floats, the same instruction also divides. A separate division would come too
    late, because the sum may overflow even where the mean fits the type.
    """
    instruction = fold(target, sources, size)
    if reduction.op == "avg" and reduction.dtype in FLOATS and len(sources) > 1:
        plain = Location(Area.SCRATCH, 0)  # a placeholder: `recipe_for` reads only its `wide`
        mean = Mean(factors=(1,) * len(sources), divisor=reduction.ranks)
        combine = Combine(size // reduction.itemsize, plain, (plain,) * len(sources), mean=mean)
        recipe = recipe_for(combine, reduction.scale)
        assert recipe
        instruction.recipe = ctypes.pointer(recipe)
    return instruction


def _at(segment: Buffer, offset: int) -> Place:
    return place(segment.address + offset)


def _flag(kind: Kind, segment: Buffer, offset: int) -> Instruction:
    """Return an instruction that sets or waits for the flag at `offset` in `segment`."""
    return signal(kind, (segment.address + offset,) * 2)
