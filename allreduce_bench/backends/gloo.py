"""Gloo, through torch.distributed's process groups."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import json
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from allreduce_bench.runtime.backend import Backend, Collective, Direct, Members, Reduction, Store
from allreduce_bench.runtime.buffers import Buffer
from allreduce_bench.runtime.executor import Executor, divide
from allreduce_bench.runtime.native import binding
from allreduce_bench.runtime.native.collective import Native
from allreduce_bench.schedule.tape import TAGS, Tape

REDUCE_OPS = {
    "sum": dist.ReduceOp.SUM,
    "prod": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
    "avg": dist.ReduceOp.AVG,
}


class _TorchStore(dist.Store):
    """Gloo's rendezvous, over the control channel: no port to open, and no rank to outlive."""

    def __init__(self, store: Store, prefix: str) -> None:
        super().__init__()
        self._store, self._prefix = store, prefix

    def set(self, key: str, value: Any) -> None:
        self._store.put(self._prefix + key, value.hex())

    def get(self, key: str) -> bytes:
        return bytes.fromhex(self._store.get([self._prefix + key])[0])

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        self._store.get([self._prefix + key for key in keys])


class Gloo(Backend):
    library = f"Gloo (torch {torch.__version__})"

    def __init__(self, members: Members, everyone: Any, ranks: Any) -> None:
        """`everyone` and `ranks` are process groups; a helper has no `ranks`."""
        super().__init__(members)
        self._everyone, self._ranks = everyone, ranks
        self._again: Callable[[], Gloo] | None = None
        self._stores: list[_TorchStore] = []  # C++ holds them without keeping their Python half

    @staticmethod
    def connect(members: Members, store: Store, prefix: str = "gloo") -> Gloo:
        stores = [_TorchStore(store, f"{prefix}/{name}/") for name in ("everyone", "ranks")]

        def group(store: _TorchStore, size: int) -> Any:
            limit = timedelta(seconds=members.timeout)
            return dist.ProcessGroupGloo(store, members.index[members.node], size, limit)

        ranks = everyone = group(stores[0], len(members.nodes))
        if members.ranks < len(members.nodes):
            ranks = None if members.is_helper else group(stores[1], members.ranks)
        backend, numbers = Gloo(members, everyone, ranks), itertools.count()
        backend._stores = stores
        backend._again = lambda: Gloo.connect(members, store, f"{prefix}/{next(numbers)}")
        return backend

    def start(self, outgoing: bool, tensor: torch.Tensor, peer: int, tag: int) -> Any:
        return (self._everyone.send if outgoing else self._everyone.recv)([tensor], peer, tag)

    def wait(self, request: Any) -> None:
        request.wait(timedelta(seconds=self.members.timeout))

    def bind(self, tape: Tape, buffer: Buffer, scratch: Buffer, reduction: Reduction) -> Collective:
        return Executor(self, self.members, tape, buffer, scratch, reduction)

    def vendor(self, buffer: Buffer, reduction: Reduction) -> Collective:
        tensors, options = [buffer.tensor(reduction.dtype)], dist.AllreduceOptions()
        options.reduceOp = REDUCE_OPS[reduction.combine]  # type: ignore[assignment]

        def allreduce() -> None:
            self._ranks.allreduce(tensors, options).wait()
            if reduction.op == "avg":  # as Gloo's own average does, in the versions that have one
                divide(tensors[0], reduction.ranks)

        return Direct(buffer, allreduce)

    def barrier(self) -> Callable[[], None]:
        return lambda: self._ranks.barrier().wait()

    def gather(self, value: Any) -> list[Any]:
        def everyones(mine: torch.Tensor) -> list[torch.Tensor]:
            found = [torch.empty_like(mine) for _ in self.members.nodes]
            self._everyone.allgather([found], [mine]).wait()
            return found

        text = json.dumps(value).encode()
        longest = max(map(int, everyones(torch.tensor([len(text)]))))
        padded = torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8)
        return [json.loads(each.numpy().tobytes()) for each in everyones(padded)]

    def native(self, buffer: Buffer, reduction: Reduction) -> Native:
        """Gloo dressed as MPI's Isend, Irecv and Test, for the peers that share no memory."""
        collective, requests = Native(self, buffer, reduction, binding.Wire()), {}

        def starter(outgoing: bool) -> Callable[..., None]:
            def start(at: int, size: int, _: int, peer: int, tag: int, __: int, key: int) -> None:
                memory = (ctypes.c_char * size).from_address(at)
                tensor = torch.frombuffer(memory, dtype=torch.uint8)
                requests[key] = self.start(outgoing, tensor, peer, tag)

            return start

        def test(key: int, done: Any, _: int) -> None:
            self.wait(requests.pop(key))
            done[0] = 1

        wire = collective.job.wire
        wire.isend = collective.callback(binding.StartFunction, starter(True))
        wire.irecv = collective.callback(binding.StartFunction, starter(False))
        wire.test = collective.callback(binding.TestFunction, test)
        return collective

    def duplicate(self) -> Backend:
        return self._again() if self._again else super().duplicate()

    def abort(self) -> None:
        # A stuck wait ignores the group's abort(). But any timeout closes all of the group's
        # connections, so a receive that nobody answers frees it. Closed peers refuse at once.
        super().abort()
        groups = {self._everyone, self._ranks} - {None}
        for group in groups:
            for peer in set(range(group.size())) - {group.rank()}:
                with contextlib.suppress(RuntimeError):
                    group.recv([torch.empty(1)], peer, TAGS).wait(timedelta(milliseconds=1))
