"""Buffers of raw bytes, on the host or on a GPU. Host buffers need no torch."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

_PAGE = 4096
_LARGE = 4 << 20  # from this size, numpy asks for huge pages, and so do we
_NOISE = np.random.default_rng(0)


def _on_new_pages(size: int) -> NDArray[np.uint8]:
    """Return `size` bytes that the process has never used, on huge pages where the system has them.

    malloc may instead return memory that already lies on small pages. Copies between processes are
    slower from small pages, so a case's time would depend on which cases ran before it.
    """
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError(f"cannot allocate {size:,} bytes") from None
    with contextlib.suppress(AttributeError, OSError):  # the system has no huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


class Buffer:
    """A buffer is a range of bytes in host memory."""

    device = "cpu"

    def __init__(self, data: Any) -> None:
        self.data = data
        self.size = len(data)

    @staticmethod
    def allocate(size: int, device: str = "cpu") -> Buffer:
        """Return `size` uninitialised bytes. Host memory starts at a page boundary."""
        if device == "cuda":
            import torch

            return CudaBuffer(torch.empty(size, dtype=torch.uint8, device="cuda"))
        room = size + _PAGE
        padded = _on_new_pages(room) if size >= _LARGE else np.empty(room, dtype=np.uint8)
        start = -padded.ctypes.data % _PAGE
        return Buffer(padded[start : start + size])

    @staticmethod
    def at(address: int, size: int) -> Buffer:
        """Wrap host memory that something else owns, without copying it."""
        return Buffer(np.asarray((ctypes.c_uint8 * size).from_address(address)))

    @property
    def address(self) -> int:
        return self.data.ctypes.data

    def part(self, start: int, end: int) -> Buffer:
        return type(self)(self.data[start:end])

    @functools.cached_property
    def raw(self) -> torch.Tensor:
        """The same memory as a tensor of bytes."""
        import torch

        return torch.from_numpy(self.data) if isinstance(self.data, np.ndarray) else self.data

    def tensor(self, dtype: str) -> torch.Tensor:
        """Return the same memory as a tensor of `dtype`, without any partial last element."""
        import torch

        raw, kind = self.raw, getattr(torch, dtype)
        whole = raw[: self.size - self.size % kind.itemsize]
        return whole.view(kind) if len(whole) else raw.new_empty(0, dtype=kind)

    def read(self, start: int, end: int) -> NDArray[np.uint8]:
        return self.data[start:end]

    def write(self, start: int, values: NDArray[np.uint8]) -> None:
        self.data[start : start + len(values)] = values

    def copy_from(self, other: Buffer) -> None:
        self.data[:] = other.data

    def zero(self) -> None:
        self.data[:] = 0

    def poison(self) -> None:
        """Fill the buffer with random bytes, so that no result can depend on its old contents."""
        page = _NOISE.integers(256, size=_PAGE, dtype=np.uint8)
        whole = self.size - self.size % _PAGE
        self.data[:whole].reshape(-1, _PAGE)[:] = page
        self.data[whole:] = page[: self.size - whole]

    def settle(self) -> None:
        """Wait until all work that was queued on this memory has finished."""

    def stopwatch(self) -> Callable[[], float]:
        """Start timing work on this memory, and return a function that gives the seconds so far."""
        began = time.perf_counter()
        return lambda: time.perf_counter() - began


class CudaBuffer(Buffer):
    """A byte tensor on the current GPU."""

    device = "cuda"

    @property
    def address(self) -> int:
        return self.data.data_ptr()

    def read(self, start: int, end: int) -> NDArray[np.uint8]:
        return self.data[start:end].cpu().numpy()

    def write(self, start: int, values: NDArray[np.uint8]) -> None:
        import torch

        self.data[start : start + len(values)].copy_(torch.tensor(values, device="cpu"))

    def poison(self) -> None:
        self.data.random_()

    def settle(self) -> None:
        import torch

        torch.cuda.synchronize()

    @functools.cached_property
    def _events(self) -> list[torch.cuda.Event]:
        import torch

        events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        for event in events:  # the first `record` creates the event, which must not be timed
            event.record()
        return events

    def stopwatch(self) -> Callable[[], float]:
        import torch

        (began, ended), stream = self._events, torch.cuda.current_stream()
        began.record(stream)

        def elapsed() -> float:
            ended.record(stream)
            ended.synchronize()
            return began.elapsed_time(ended) / 1e3

        return elapsed


@dataclass(eq=False)
class Operands:
    """Operands are the input buffer and the output buffer of a call.

    For a call in place, the shorter buffer lies inside the longer one.
    """

    input: Buffer
    output: Buffer
    offset: int | None = 0  # bytes from the longer buffer's start to the shorter's; None if apart
    mirror: Operands | None = None  # their pinned copy on the host, once they have been staged
    # For an uneven all-to-all, the number of elements in each block of the input, and in each block
    # of the output. It is None for any other call.
    splits: tuple[list[int], list[int]] | None = None

    @staticmethod
    def of(buffer: Buffer) -> Operands:
        """Return the operands of an allreduce in place on `buffer`."""
        return Operands(buffer, buffer)

    @staticmethod
    def made(
        given: int, owed: int, offset: int | None, allocate: Callable[[int], Buffer]
    ) -> Operands:
        """Allocate an input of `given` bytes and an output of `owed` bytes.

        With an `offset`, the shorter buffer starts that many bytes into the longer one.
        """
        if offset is None:
            return Operands(allocate(given), allocate(owed), None)
        whole = allocate(max(given, owed))
        parts = (
            whole if n == whole.size else whole.part(offset, offset + n) for n in (given, owed)
        )
        return Operands(next(parts), next(parts), offset)

    @property
    def footprint(self) -> int:
        """The bytes of memory that the two buffers take together."""
        sizes = self.input.size, self.output.size
        return sum(sizes) if self.offset is None else max(sizes)

    def like(self, allocate: Callable[[int], Buffer]) -> Operands:
        """Return new operands with the same sizes and overlap, in memory from `allocate`."""
        return Operands.made(self.input.size, self.output.size, self.offset, allocate)
