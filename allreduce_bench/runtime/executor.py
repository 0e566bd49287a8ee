"""The Python executor, which runs a tape (a node's list of instructions) with torch calls.

It is used on GPUs, and where the C core is missing. Tests compare the C core's results with this
executor's.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from allreduce_bench.model.timeline import REDUCE, Span
from allreduce_bench.runtime.buffers import Buffer, Operands
from allreduce_bench.runtime.collective import Collective, Reduction
from allreduce_bench.runtime.folds import Folder
from allreduce_bench.runtime.native import binding, instructions
from allreduce_bench.runtime.recording import Recording, span_of
from allreduce_bench.runtime.tape.layout import Tile
from allreduce_bench.runtime.transports.base import Transport
from allreduce_bench.schedule.tape import Area, Combine, Hook, Location, Start, Wait, room_for


def divide(tensor: torch.Tensor, ranks: int) -> None:
    """Divide a sum by `ranks` in place, to make it an average.

    Integers are rounded toward zero, as in NCCL. The function allocates no memory, because a CUDA
    graph would keep such memory in a private pool.
    """
    if tensor.is_floating_point():
        tensor.div_(ranks)
    elif ranks <= torch.iinfo(tensor.dtype).max:
        tensor.div_(ranks, rounding_mode="trunc")
    elif -ranks == torch.iinfo(tensor.dtype).min:
        tensor.div_(-ranks, rounding_mode="trunc").neg_()
    else:
        tensor.zero_()


def divider(result: Buffer, reduction: Reduction) -> Callable[[], None]:
    """Return a function that quickly turns a library's own sum in `result` into an average.

    The function uses the C core where possible, because torch divides integers slowly.
    """
    if result.device != "cpu" or reduction.ranks == 1 or not binding.is_built():
        return partial(divide, result.tensor(reduction.dtype), reduction.ranks)
    kernel = binding.kernels(reduction.dtype)[instructions.SHARE]
    return partial(kernel, *[result.address] * 3, result.size, reduction.ranks, None)


class _Requests:
    """This class holds an executor's sends and receives in progress.

    The executor's actions refer to this object rather than to the executor. That avoids a reference
    cycle, which would keep the memory of an unused executor alive.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._started: dict[int, Any] = {}
        self.awaited: int | None = None
        self.stamp = 0

    def start(self, number: int, outgoing: bool, memory: Buffer, peer: int, tag: int) -> None:
        tag = self._transport.tag(self.stamp, tag)
        self._started[number] = self._transport.start(outgoing, memory, peer, tag)

    def wait(self, number: int, peer: int) -> None:
        self.awaited = peer
        self._transport.wait(self._started[number])
        self.awaited = self._started[number] = None


class Executor(Collective):
    """An executor turns a tape's instructions into Python functions, and calls them in order."""

    def __init__(
        self,
        transport: Transport,
        tile: Tile,
        operands: Operands,
        scratch: Buffer,
        reduction: Reduction,
    ) -> None:
        super().__init__(operands)
        self._reduction = reduction
        members, tape = transport.members, tile.tape
        self._areas = {Area.INPUT: operands.input, Area.OUTPUT: self.buffer, Area.SCRATCH: scratch}
        self._requests = requests = _Requests(transport)
        self._actions: list[Callable[[], object]] = []
        self._tape = tape
        self._firsts: list[int] = []  # the index of each instruction's first action
        folds = [each for each in tape.instructions if isinstance(each, Combine)]
        rooms = (each.scratch + each.room for each in tape.envelopes if each.scratch is not None)
        folder = Folder(
            reduction, folds, self.buffer.tensor(reduction.dtype), max(rooms, default=0)
        )
        for each in tape.instructions:
            self._firsts.append(len(self._actions))
            if isinstance(each, Hook):
                self._actions.append(each.call)
            elif isinstance(each, Combine):
                sources = [self._tensor(location, each.length) for location in each.sources]
                target = self._tensor(each.target, each.length)
                self._actions += folder.actions(each, target, sources)
            elif isinstance(each, Start):
                envelope = tape.envelopes[each.envelope]
                memory = self._memory(envelope.location, envelope.room)
                peer = members.index[envelope.peer]
                start = partial(
                    requests.start, each.envelope, envelope.outgoing, memory, peer, envelope.tag
                )
                self._actions.append(start)
            elif isinstance(each, Wait):
                peer = tape.envelopes[each.envelope].peer
                self._actions.append(partial(requests.wait, each.envelope, peer))
        if tile.divides:
            self._firsts.append(len(self._actions))
            result = self.buffer.tensor(reduction.dtype)
            self._actions.append(partial(divide, result, reduction.ranks))

    def __call__(self) -> None:
        for action in self._actions:
            action()

    def carry(self, stamp: int) -> None:
        self._requests.stamp = stamp

    @property
    def awaited(self) -> int | None:
        return self._requests.awaited

    @contextmanager
    def recording(self, into: Recording) -> Iterator[None]:
        if not into.reserve(len(self._firsts)):
            yield
            return
        actions, readings = self._actions, [0.0] * (len(self._actions) + 1)

        def read(index: int) -> None:
            readings[index] = time.monotonic()

        after = (each for n, one in enumerate(actions, 1) for each in (one, partial(read, n)))
        self._actions = [partial(read, 0), *after]
        try:
            yield
        finally:
            self._actions = actions
        tape, edges = self._tape, [readings[n] for n in (*self._firsts, -1)]
        spans = [span_of(each, tape, self._reduction.itemsize) for each in tape.instructions]
        spans.append(Span(REDUCE, bytes=self.buffer.size))  # an average's division, if it has one
        into.spans += (s._replace(start=a, end=b) for s, a, b in zip(spans, edges, edges[1:]))
        into.queued = self.buffer.device != "cpu"

    def _memory(self, location: Location | None, length: int) -> Buffer:
        assert location
        itemsize = self._reduction.itemsize
        return self._areas[location.area].part(
            location.at * itemsize, (location.at + length) * itemsize
        )

    def _tensor(self, location: Location, length: int) -> torch.Tensor:
        return self._memory(location, room_for(length, location.wide)).tensor(self._reduction.dtype)
