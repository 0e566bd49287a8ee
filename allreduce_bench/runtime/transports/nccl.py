"""Messages over NCCL, which has no tags and no buffering: each step's start as one batch.

Apart from the abort, only torch.distributed's public calls are used. They work on Gloo too, which
is how this file's ordering is tested without a GPU.
"""

import contextlib
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.runtime.buffers import Buffer
from allreduce_bench.runtime.torch_groups import libraries_of
from allreduce_bench.runtime.transports.base import Members, Transport
from allreduce_bench.topology.graph import Costs

_DEFAULT_GROUP = threading.Lock()  # torch has one per process, and aborts come from other threads


class NcclTransport(Transport):
    name = "nccl"
    devices = sends_from = ("cuda",)
    transports = ("p2p",)
    # NCCL's own model of a kernel and of an NVLink hop: Ring, Simple in its src/graph/tuning.cc.
    costs = Costs(latency=8.4e-6, overhead=3.4e-6)
    tags = False

    def __init__(self, members: Members, group: Any) -> None:
        import torch
        import torch.distributed as dist

        super().__init__(members)
        self._dist, self.group = dist, group
        self._batch: list[Any] = []
        on_gpu = self.name in libraries_of(group)
        self.library = library_name(nccl_version() if on_gpu else ())
        # The least that can be reduced. A group's first operation must involve all of its ranks.
        self.token = torch.zeros(1, device="cuda" if on_gpu else "cpu")
        dist.all_reduce(self.token, group=group)
        self.token.item()

    @classmethod
    def serves(cls, group: Any) -> tuple[str, ...]:
        libraries = libraries_of(group)
        return ("cpu", "cuda") if libraries == {cls.name} else cls.devices * (cls.name in libraries)

    @classmethod
    def adopt(cls, group: Any, timeout: float) -> "NcclTransport":
        return cls(Members.of_group(group.rank(), group.size(), timeout), group)

    def start(self, outgoing: bool, memory: Buffer, peer: int, tag: int) -> None:
        dist, peer = self._dist, self._dist.get_global_rank(self.group, peer)
        operation = dist.isend if outgoing else dist.irecv
        self._batch.append(dist.P2POp(operation, memory.raw, peer, self.group))

    def wait(self, request: None) -> None:
        batch, self._batch = self._batch, []
        for work in self._dist.batch_isend_irecv(batch) if batch else ():
            work.wait()  # holds up the stream, not the CPU

    def allgather(self, mine: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
        found: list[Any] = [None] * len(self.members.nodes)
        self._dist.all_gather_object(found, mine, self.group)
        return found

    def abort(self) -> None:
        super().abort()
        end_default_group(self.group)


def nccl_version() -> tuple[int, ...]:
    """Empty where torch has no NCCL."""
    import torch

    return tuple(torch.cuda.nccl.version()[:3]) if torch.distributed.is_nccl_available() else ()


def library_name(version: tuple[int, ...]) -> str:
    import torch

    return f"NCCL {'.'.join(map(str, version)) or 'stand-in'} (torch {torch.__version__})"


def end_default_group(group: Any) -> None:
    """End `group` if it is still the default one. Returns only when no abort is under way."""
    import torch.distributed as dist

    with _DEFAULT_GROUP:
        if group is None or group is not dist.group.WORLD:
            return
        if NcclTransport.name in libraries_of(group):  # destroying it would wait for dead peers
            with contextlib.suppress(RuntimeError):
                dist.distributed_c10d._abort_process_group(group)
        if dist.is_initialized():
            dist.destroy_process_group()
