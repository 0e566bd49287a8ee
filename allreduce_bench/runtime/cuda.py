"""Pinned memory, streams, and the collectives that wrap another on a GPU: staging and graphs."""

import ctypes
import weakref

import torch

from allreduce_bench.runtime.buffers import Buffer
from allreduce_bench.runtime.collective import Collective

_NON_BLOCKING = 1  # a stream that does not take turns with the default one


def pin(memory: Buffer) -> None:
    """For as long as `memory` lives."""
    if memory.size:
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(memory.address, memory.size, 0))
        weakref.finalize(memory, runtime.cudaHostUnregister, memory.address)


def pinned(size: int) -> Buffer:
    """Not from torch, which would round it up to a power of two and keep it for good."""
    pin(memory := Buffer.allocate(size))
    return memory


def own_stream() -> torch.cuda.Stream:
    """torch hands out 32 streams in turn, so one of them may be NCCL's or the user's as well."""
    runtime, api = ctypes.CDLL(torch._C.__file__), "hip" if torch.version.hip else "cuda"
    if not (create := getattr(runtime, f"{api}StreamCreateWithFlags", None)):  # linked statically
        return torch.cuda.Stream(priority=-1)  # from another pool, which few use
    handle = ctypes.c_void_p()
    torch.cuda.check_error(create(ctypes.byref(handle), _NON_BLOCKING))
    stream = torch.cuda.ExternalStream(handle.value)
    weakref.finalize(stream, getattr(runtime, f"{api}StreamDestroy"), handle)
    return stream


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
