"""Collectives on GPU buffers that wrap another collective: staging, and CUDA graphs."""

import torch

from allreduce_bench.runtime.buffers import Buffer
from allreduce_bench.runtime.collective import Collective


def pinned(size: int) -> Buffer:
    return Buffer(torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy())


class Staged(Collective):
    """Copy to pinned host memory, run `inner` there, and copy back. Ranks may share a GPU."""

    def __init__(self, buffer: Buffer, inner: Collective) -> None:
        super().__init__(buffer)
        self._inner = inner
        self._device, self._host = buffer.tensor("uint8"), inner.buffer.tensor("uint8")

    @property
    def awaited(self) -> int | None:
        return self._inner.awaited

    def __call__(self) -> None:
        self._host.copy_(self._device)
        self._inner()
        self._device.copy_(self._host)


class Graphed(Collective):
    """Replay `inner` from a CUDA graph, so that small messages time the GPU and not Python.

    All ranks must construct theirs together.
    """

    def __init__(self, inner: Collective) -> None:
        super().__init__(inner.buffer)
        self._inner, self._graph = inner, torch.cuda.CUDAGraph()
        inner()  # NCCL connects to a peer on first use, which cannot be captured
        self.buffer.settle()
        with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
            inner()

    def __call__(self) -> None:
        self._graph.replay()
