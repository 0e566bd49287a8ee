"""Buffers of raw bytes, on the host or on a GPU. Host buffers need no torch."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

_PAGE = 4096


class Buffer:
    """Host memory."""

    device = "cpu"

    def __init__(self, data: Any) -> None:
        self.data = data
        self.size = len(data)

    @staticmethod
    def allocate(size: int, device: str = "cpu") -> Buffer:
        if device == "cuda":
            import torch

            return CudaBuffer(torch.empty(size, dtype=torch.uint8, device="cuda"))
        padded = np.empty(size + _PAGE, dtype=np.uint8)
        start = -padded.ctypes.data % _PAGE
        return Buffer(padded[start : start + size])

    @property
    def address(self) -> int:
        return self.data.ctypes.data

    def tensor(self, dtype: str) -> torch.Tensor:
        """The same memory as elements of `dtype`."""
        import torch

        raw, kind = torch.as_tensor(self.data), getattr(torch, dtype)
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

    def settle(self) -> None:
        """Wait until everything asked of this memory has happened."""

    def stopwatch(self) -> Callable[[], float]:
        """Start the clock that work on this memory is timed by; the result reads it in seconds."""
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

        self.data[start : start + len(values)].copy_(torch.tensor(values))

    def settle(self) -> None:
        import torch

        torch.cuda.synchronize()

    def stopwatch(self) -> Callable[[], float]:
        import torch

        began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        began.record()

        def elapsed() -> float:
            ended.record()
            ended.synchronize()
            return began.elapsed_time(ended) / 1e3

        return elapsed
