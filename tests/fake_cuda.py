"""Enough of a GPU for `arb run --backend nccl` on the CPU: host memory, Gloo and a log.

fake_streams.py has the streams, for code that uses more than one.
"""

import contextlib
import time
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

from allreduce_bench.bench.backends.nccl import Nccl
from allreduce_bench.bench.cluster.gpus import Gpu
from allreduce_bench.bench.launch.local import Local
from allreduce_bench.runtime.buffers import Buffer, CudaBuffer
from allreduce_bench.runtime.collective import Direct
from allreduce_bench.runtime.executor import Executor
from allreduce_bench.runtime.hosts import Host
from allreduce_bench.runtime.transports.nccl import NcclTransport

_on_host = Buffer.allocate


def allocate(size, device="cpu"):
    if device == "cuda":
        return CudaBuffer(torch.empty(size, dtype=torch.uint8, device="cpu"))
    return _on_host(size)


class Communicator:
    """Stands for torch's ProcessGroupNCCL. As there, messages match by their order alone."""

    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        self._gloo = dist.ProcessGroupGloo(store, rank, size, options._timeout)
        self.allreduce, self.allgather = self._gloo.allreduce, self._gloo.allgather
        self.timeout, self.ended = options._timeout, None
        self._batch = None  # so that a send or a receive outside a batch fails

    def _start_coalescing(self):
        self._batch = []

    def send(self, tensors, peer, tag):
        assert tensors[0].numel()
        self._batch.append(self._gloo.send(tensors, peer, 0))

    def recv(self, tensors, peer, tag):
        self._batch.append(self._gloo.recv(tensors, peer, 0))

    def _end_coalescing(self):
        works, self._batch = self._batch, None
        return SimpleNamespace(wait=lambda: [work.wait() for work in works])

    def _set_default_timeout(self, timeout):
        self.timeout = timeout

    def abort(self):
        self.ended = "aborted"

    def shutdown(self):
        self.ended = "shut down"


@contextlib.contextmanager
def as_nccl():
    """Within this, the Python API takes a Gloo group for an NCCL one. Gives its communicators."""
    made = []

    class Noted(Communicator):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            made.append(self)

    with (
        mock.patch.object(NcclTransport, "serves", lambda _: ("cpu", "cuda")),
        mock.patch.object(dist, "ProcessGroupNCCL", Noted, create=True),
    ):
        yield made


def install(patch, gpu_memory=80 << 30, host_memory=64 << 30):
    """`patch` is as `setattr`. Gives the log."""
    log, pinned = [], {}

    class Event:
        at = None

        def __init__(self, enable_timing):
            pass

        def record(self, stream=None):
            log.append("record" if self.at else "create")  # as torch's, on first use
            self.at = time.perf_counter()

        def synchronize(self):
            log.append("wait")

        def elapsed_time(self, other):
            return (other.at - self.at) * 1e3

    class Graph(list):
        def replay(self):
            log.append(f"replay {len(self)}")
            for call in self:
                call()

    @contextlib.contextmanager
    def capture(graph, capture_error_mode):
        log.append("capture")
        with contextlib.ExitStack() as stack:
            for kind in (Executor, Direct):

                def note(self, call=kind.__call__):
                    graph.append(partial(call, self))

                stack.enter_context(mock.patch.object(kind, "__call__", note))
            yield

    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: pinned.update({address: size}),
        cudaHostUnregister=pinned.pop,
        pinned=pinned,
    )
    for name, fake in {
        "Event": Event,
        "CUDAGraph": Graph,
        "graph": capture,
        "synchronize": lambda: log.append("wait"),
        "_sleep": lambda cycles: log.append("sleep"),
        "current_stream": lambda: None,
        "set_device": lambda index: None,
        "cudart": lambda: runtime,
        "check_error": lambda code: None,
    }.items():
        patch(torch.cuda, name, fake)
    patch(Buffer, "allocate", staticmethod(allocate))
    patch(Nccl, "join", partial(Nccl.join, library="gloo"))
    patch(Local, "_gpus", [Gpu("Fake", f"GPU-{n}", gpu_memory) for n in range(4)])
    patch(Local, "host", Host("box", "Fake", 4, host_memory))
    return log
