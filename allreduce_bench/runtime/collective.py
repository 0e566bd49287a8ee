"""A call that is ready to run, and how it is timed."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from allreduce_bench.collectives import ALLREDUCE, Kind
from allreduce_bench.elements import ITEMSIZE
from allreduce_bench.errors import ArbError
from allreduce_bench.runtime.buffers import Buffer, Operands
from allreduce_bench.runtime.recording import Recording


class Broken(ArbError):
    """A call could not finish. Its transport is unusable from then on."""


@dataclass(frozen=True)
class Reduction:
    """A reduction describes a call: its collective, element type, operator and rank count.

    An all-gather has the operator `sum`, and never applies it.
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
        """Allocate the operands for `count` elements, on the rank that owns block `index`."""
        kind, size = self.collective, count * self.itemsize
        block = size // self.ranks
        sizes = size if kind.reduces else block, size if kind.gathers else block
        offset = None
        if self.in_place:
            offset = index * block if kind.halves == 1 else 0
        return Operands.made(*sizes, offset, lambda size: Buffer.allocate(size, device))


class Collective(ABC):
    """A collective is a call that is bound to its operands, with nothing left to allocate."""

    def __init__(self, operands: Operands) -> None:
        self.operands, self.buffer = operands, operands.output
        self.began = 0.0  # when the last sample began, on the monotonic clock

    @abstractmethod
    def __call__(self) -> None: ...

    def carry(self, stamp: int) -> None:
        """Put `stamp` on the next call's messages, and accept only messages with the same stamp."""
        for part in self.parts:
            part.carry(stamp)

    @property
    def awaited(self) -> int | None:
        """The node that a call in progress is waiting for, if known. Any thread may ask."""
        return None

    @property
    def stalled(self) -> bool:
        """Whether a redundant copy has stopped arriving."""
        return False

    @property
    def parts(self) -> Sequence["Collective"]:
        """The inner collectives that replay this collective's tapes."""
        return ()

    @contextmanager
    def recording(self, into: Recording) -> Iterator[None]:
        """Trace the calls made in the `with` block, and keep the spans of the last call."""
        with ExitStack() as stack:
            for part in self.parts:
                stack.enter_context(part.recording(into))
            yield

    def time(
        self, samples: int, calls: int, barrier: Callable[[], None] | None, source: Buffer | None
    ) -> list[float]:
        """Return the seconds per call of each sample.

        A sample restores the input from `source`, passes `barrier`, and then times `calls` calls.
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
    """A collective that is one function, as the libraries' own are."""

    def __init__(self, operands: Operands, function: Callable[[], None]) -> None:
        super().__init__(operands)
        self._function = function

    def __call__(self) -> None:
        self._function()
