"""Enough of a GPU for `arb run --backend nccl` on the CPU: host memory, Gloo and a log."""

import contextlib
import time
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch

from allreduce_bench.bench.backends.nccl import Nccl
from allreduce_bench.bench.cluster.gpus import Gpu
from allreduce_bench.bench.launch.local import Local
from allreduce_bench.runtime.buffers import Buffer, CudaBuffer
from allreduce_bench.runtime.collective import Direct
from allreduce_bench.runtime.executor import Executor
from allreduce_bench.runtime.hosts import Host

_on_host = Buffer.allocate


def allocate(size, device="cpu"):
    if device == "cuda":
        return CudaBuffer(torch.empty(size, dtype=torch.uint8, device="cpu"))
    return _on_host(size)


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
