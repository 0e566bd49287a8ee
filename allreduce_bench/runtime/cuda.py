"""CUDA helpers: pinned memory, streams, staging through the host, and CUDA graphs."""

import ctypes
import weakref
from collections.abc import Callable

import torch

from allreduce_bench.runtime.buffers import Buffer, Operands
from allreduce_bench.runtime.collective import Collective

_NON_BLOCKING = 1  # a stream that does not synchronise with the default stream
_HEAD_START = 500_000  # GPU cycles, in which Python enqueues the barrier, the clock and the graph


def pin(memory: Buffer) -> None:
    """Pin `memory` for the GPU's copies, for as long as the `Buffer` object lives."""
    if memory.size:
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(memory.address, memory.size, 0))
        weakref.finalize(memory, runtime.cudaHostUnregister, memory.address)


def pinned(size: int) -> Buffer:
    """Allocate `size` bytes of pinned host memory.

    torch's allocator would round the size up to a power of two, and never free the memory.
    """
    pin(memory := Buffer.allocate(size))
    return memory


def own_stream() -> torch.cuda.Stream:
    """Create a CUDA stream that no other code uses.

    torch hands out 32 pooled streams in turn, so a stream from torch may also be NCCL's or the
    user's. This function therefore calls the GPU runtime directly. If it cannot, it takes a stream
    from torch's high-priority pool, which few programs use.
    """
    runtime, api = ctypes.CDLL(torch._C.__file__), "hip" if torch.version.hip else "cuda"
    if not (create := getattr(runtime, f"{api}StreamCreateWithFlags", None)):  # linked statically
        return torch.cuda.Stream(priority=-1)  # from another pool, which few use
    handle = ctypes.c_void_p()
    torch.cuda.check_error(create(ctypes.byref(handle), _NON_BLOCKING))
    stream = torch.cuda.ExternalStream(handle.value)
    weakref.finalize(stream, getattr(runtime, f"{api}StreamDestroy"), handle)
    return stream


class Staged(Collective):
    """This collective copies GPU data to pinned host memory, runs `inner` there, and copies back.

    It also works when several ranks share a GPU.
    """

    def __init__(self, operands: Operands, inner: Collective) -> None:
        super().__init__(operands)
        self._inner = inner

    @property
    def awaited(self) -> int | None:
        return self._inner.awaited

    @property
    def parts(self) -> list[Collective]:
        return [self._inner]

    def __call__(self) -> None:
        self._inner.operands.input.raw.copy_(self.operands.input.raw)
        self._inner()
        self.buffer.raw.copy_(self._inner.buffer.raw)


class Graphed(Collective):
    """This collective replays `inner` from a CUDA graph, so that timings leave out Python.

    `inner` must have run once already, because a graph cannot capture connecting to a peer. All
    ranks must construct their `Graphed` together.
    """

    def __init__(self, inner: Collective) -> None:
        super().__init__(inner.operands)
        self._inner = inner
        self._graphs = {1: self._capture(1)}  # keyed by call count: 1, and the latest batch's

    def __call__(self) -> None:
        self._graphs[1].replay()

    def time(
        self, samples: int, calls: int, barrier: Callable[[], None] | None, source: Buffer | None
    ) -> list[float]:
        """Return the seconds per call of each sample, with a sample's calls captured in one graph.

        So each sample is a single graph launch, as with the -G flag of nccl-tests.
        """
        if calls not in self._graphs:
            self._graphs = {1: self._graphs[1], calls: self._capture(calls)}

        def held_back() -> None:
            torch.cuda._sleep(_HEAD_START)
            if barrier:
                barrier()

        return super().time(samples, calls, held_back, source)

    def _time_calls(self, calls: int) -> float:
        elapsed = self.buffer.stopwatch()
        self._graphs[calls].replay()
        return elapsed() / calls

    def _capture(self, calls: int) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            for _ in range(calls):
                self._inner()
        return graph
