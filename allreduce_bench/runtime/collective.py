"""`Collective`, a call that is ready to run and to be timed, and the `Reduction` that it does."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np

from allreduce_bench.collectives import ALLREDUCE, Kind
from allreduce_bench.elements import ITEMSIZE
from allreduce_bench.errors import ArbError
from allreduce_bench.runtime.buffers import Buffer, Operands
from allreduce_bench.runtime.recording import Recording


class Broken(ArbError):
    """This error means that a call could not finish, and that its transport is now unusable."""


@dataclass(frozen=True)
class Reduction:
    """A reduction describes a call: its collective, element type, operator and rank count.

    A collective that does not reduce has the operator `sum`, and never applies it.
    """

    dtype: str
    op: str
    ranks: int
    collective: Kind = ALLREDUCE
    in_place: bool = True

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def combine(self) -> str:
        """The operator that combines two values. An average is a sum that is divided at the end."""
        return "sum" if self.op == "avg" else self.op

    @property
    def scale(self) -> float:
        """The power of two by which an average scales its values, so that their sum fits."""
        return 0.5 ** (self.ranks - 1).bit_length()

    def operands(self, count: int, index: int, device: str = "cpu") -> Operands:
        """Allocate the input and output buffers of a call on a vector of `count` elements.

        `index` is this rank's index among the ranks that take part.
        """
        kind, who = self.collective, (index, self.ranks)
        given, owed = kind.input_edges(*who, count), kind.output_edges(*who, count)
        sizes = int(given[-1]) * self.itemsize, int(owed[-1]) * self.itemsize
        offset = None
        if self.in_place:
            blocks_apart = abs(kind.input_blocks(*who).start - kind.output_blocks(*who).start)
            offset = blocks_apart * (count // kind.blocks(self.ranks)) * self.itemsize
        operands = Operands.made(*sizes, offset, lambda size: Buffer.allocate(size, device))
        if not kind.is_even:
            operands.splits = np.diff(given).tolist(), np.diff(owed).tolist()
        return operands


class Collective(ABC):
    """A collective is a call that is ready to run: its buffers and scratch memory are allocated."""

    def __init__(self, operands: Operands) -> None:
        self.operands, self.buffer = operands, operands.output
        self.began = 0.0  # when the last sample began, on the monotonic clock

    @abstractmethod
    def __call__(self) -> None: ...

    def carry(self, stamp: int) -> None:
        """Mark the next call's messages with `stamp`, a hash of the call's number and arguments.

        The call then accepts only messages that have the same stamp.
        """
        for part in self.parts:
            part.carry(stamp)

    @property
    def awaited(self) -> int | None:
        """The node that a call in progress is waiting for, if known. Any thread may ask."""
        return None

    @property
    def stalled(self) -> bool:
        """Whether one copy has stopped making progress, in a plan that runs redundant copies."""
        return False

    @property
    def parts(self) -> Sequence["Collective"]:
        """The inner collectives that this one wraps, and to which it passes stamps and tracing."""
        return ()

    @contextmanager
    def recording(self, into: Recording) -> Iterator[None]:
        """Trace the calls in the `with` block, and add the last call's timed events to `into`."""
        with ExitStack() as stack:
            for part in self.parts:
                stack.enter_context(part.recording(into))
            yield

    def time(
        self, samples: int, calls: int, barrier: Callable[[], None] | None, source: Buffer | None
    ) -> list[float]:
        """Take `samples` timings, and return the seconds per call of each.

        Each sample restores the input from `source` and waits at `barrier`, if these are given. It
        then times `calls` calls in a row.
        """
        seconds = []
        for _ in range(samples):
            if source:
                self.operands.input.copy_from(source)
            self.buffer.settle()
            if barrier:
                barrier()
            self.began = time.monotonic()
            seconds.append(self._time_calls(calls))
        return seconds

    def _time_calls(self, calls: int) -> float:
        elapsed = self.buffer.stopwatch()
        for _ in range(calls):
            self()
        return elapsed() / calls


class Direct(Collective):
    """This collective just calls one function, such as a library's own allreduce."""

    def __init__(self, operands: Operands, function: Callable[[], object]) -> None:
        super().__init__(operands)
        self._function = function

    def __call__(self) -> None:
        self._function()
