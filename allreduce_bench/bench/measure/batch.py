"""Validation of calls that follow each other with no barrier, each on a different input.

Calls that are timed back to back run on zeros, since repeated sums would overflow. But zeros hide
two bugs: a call that takes data from the call before it, and a call that overwrites data that a
slower rank still needs. A `Batch` runs on real data, to find these bugs.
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
    result: Buffer  # shares its memory with `input`, which the call has consumed by then


class Batch(Collective):
    """A collective that runs prepared call `number` once in each of `spaces`, back to back.

    Between two calls, a rank only saves the result and loads the next input, by local copies.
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
