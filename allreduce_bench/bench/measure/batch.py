"""Validation of calls that follow each other with no barrier, each on a different input.

Timed batches and replays run on zeros, since repeated sums overflow. On zeros, nobody would see
that a call takes data from the call before it, or overwrites what a slower rank still needs.
"""

from collections.abc import Sequence
from typing import NamedTuple

from allreduce_bench.bench.measure.validation import Finding
from allreduce_bench.bench.measure.workspace import Workspace
from allreduce_bench.runtime.buffers import Buffer
from allreduce_bench.runtime.collective import Collective


class _Call(NamedTuple):
    space: Workspace
    collective: Collective
    input: Buffer
    result: Buffer  # it shares its memory with the input, which has been used by then


class Batch(Collective):
    """A batch makes one call of case `number` in each of `spaces`, back to back.

    Between two calls there are only two local copies: of the result, and of the next input.
    """

    def __init__(self, spaces: Sequence[Workspace], number: int) -> None:
        self._calls: list[_Call] = []
        for index, space in enumerate(spaces):
            collective = space.collectives[number]
            sizes = space.operands.input.size, collective.buffer.size
            memory = Buffer.allocate(max(sizes), collective.buffer.device)
            given, result = (memory.part(0, size) for size in sizes)
            space.fill_for_batch(index, given)
            self._calls.append(_Call(space, collective, given, result))
        self._running = self._calls[0].collective
        super().__init__(self._running.operands)

    @property
    def awaited(self) -> int | None:
        return self._running.awaited

    def __call__(self) -> None:
        for call in self._calls:
            self._running = call.collective
            call.space.operands.input.copy_from(call.input)
            call.collective()
            call.result.copy_from(call.collective.buffer)

    def inspect(self, index: int, whole: bool) -> Finding:
        """Check the result of call `index` of the batch."""
        call = self._calls[index]
        return call.space.inspect_in_batch(index, call.result, whole)
