"""NCCL: no tags and no buffering, so each step's messages start as one batch, in one order.

Apart from the abort, only torch.distributed's public calls are used. They work on Gloo too, which
is how this file's ordering is tested without a GPU.
"""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from allreduce_bench.backends.gloo import REDUCE_OPS
from allreduce_bench.runtime.backend import Backend, Collective, Direct, Members, Reduction, Store
from allreduce_bench.runtime.buffers import Buffer
from allreduce_bench.runtime.executor import Executor
from allreduce_bench.schedule.lowering import Program
from allreduce_bench.schedule.tape import Tape, assemble, batched

_DEFAULT_GROUP = threading.Lock()  # torch has one per process, and aborts come from other threads


class Nccl(Backend):
    def __init__(self, members: Members, group: Any) -> None:
        super().__init__(members)
        self._group = group
        self._batch: list[dist.P2POp] = []
        self._on_gpu = "nccl" in dist.get_backend_config(group)
        version = ".".join(map(str, torch.cuda.nccl.version())) if self._on_gpu else "stand-in"
        self.library = f"NCCL {version} (torch {torch.__version__})"
        self._token = torch.zeros(1, device="cuda" if self._on_gpu else "cpu")
        self.barrier()()  # a group's first operation must involve all of its ranks

    @staticmethod
    def connect(members: Members, store: Store, address: str, library: str = "nccl") -> Nccl:
        """Form torch's default group, through a store that the first node hosts at `address`."""
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"  # arb ends or aborts calls itself
        if os.environ.get("ARB_SHARE_GPU") == "1":  # NCCL lets ranks share a GPU only across hosts
            os.environ["NCCL_HOSTID"] = f"arb-{members.node}"
        _end(dist.group.WORLD)
        limit, index = timedelta(seconds=members.timeout), members.index[members.node]
        handle = None
        if index == 0:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            listener = socket.create_server((address, 0), family=family, backlog=len(members.nodes))
            store.put("nccl", listener.getsockname()[:2])
            handle = listener.detach()
        ((host, port),) = store.get(["nccl"])
        shared = dist.TCPStore(
            host,
            port,
            is_master=index == 0,
            timeout=limit,
            wait_for_workers=False,
            master_listen_fd=handle,
            use_libuv=False,  # whose server takes no socket in torch 2.6
        )
        dist.init_process_group(
            library, store=shared, rank=index, world_size=len(members.nodes), timeout=limit
        )
        return Nccl(members, dist.group.WORLD)

    def assemble(self, program: Program, count: int) -> Tape:
        return assemble(batched(program), room=0)

    def start(self, outgoing: bool, tensor: torch.Tensor, peer: int, tag: int) -> None:
        operation = dist.isend if outgoing else dist.irecv
        peer = dist.get_global_rank(self._group, peer)
        self._batch.append(dist.P2POp(operation, tensor, peer, self._group))

    def wait(self, request: None) -> None:
        batch, self._batch = self._batch, []
        for work in dist.batch_isend_irecv(batch) if batch else ():
            work.wait()  # holds up the stream, not the CPU

    def bind(self, tape: Tape, buffer: Buffer, scratch: Buffer, reduction: Reduction) -> Collective:
        return Executor(self, self.members, tape, buffer, scratch, reduction)

    def vendor(self, buffer: Buffer, reduction: Reduction) -> Collective:
        tensor, op = buffer.tensor(reduction.dtype), REDUCE_OPS[reduction.op]
        return Direct(buffer, lambda: dist.all_reduce(tensor, op, self._group))

    def barrier(self) -> Callable[[], None]:
        def meet() -> None:
            dist.all_reduce(self._token, group=self._group)
            self._token.item()

        return meet

    def gather(self, value: Any) -> list[Any]:
        found: list[Any] = [None] * len(self.members.nodes)
        dist.all_gather_object(found, value, self._group)
        return found

    def abort(self) -> None:
        super().abort()
        _end(self._group)


def _end(group: Any) -> None:
    """End `group` if it is still the default one. Returns only when no abort is under way."""
    with _DEFAULT_GROUP:
        if group is None or group is not dist.group.WORLD:
            return
        if "nccl" in dist.get_backend_config(group):  # destroying it would wait for dead peers
            with contextlib.suppress(RuntimeError):
                dist.distributed_c10d._abort_process_group(group)
        if dist.is_initialized():
            dist.destroy_process_group()
