"""From a user's process group or communicator to backends whose every wait has a deadline."""

from __future__ import annotations

import json
import sys
import time
from abc import ABC, abstractmethod
from datetime import timedelta
from typing import Any

import numpy as np

from allreduce_bench.backends.mpi import Mpi
from allreduce_bench.errors import InputError
from allreduce_bench.runtime.backend import Backend, Broken, Members
from allreduce_bench.runtime.native import binding


class Connection(ABC):
    control: Backend  # where the ranks compare notes

    @abstractmethod
    def device(self, wanted: str) -> str:
        """Where data that lives on `wanted` is reduced."""

    def backend(self, device: str) -> Backend:
        return self.control

    @abstractmethod
    def close(self) -> None: ...


def connect(group: Any, timeout: float) -> Connection:
    """Neither library is imported here: whoever holds one of its groups has imported it."""
    mpi, dist = sys.modules.get("mpi4py.MPI"), sys.modules.get("torch.distributed")
    if mpi and isinstance(group, mpi.Intracomm) and group:
        return _OverMpi(group, timeout)
    if dist and dist.is_initialized() and (group is None or isinstance(group, dist.ProcessGroup)):
        return _OverTorch(group or dist.group.WORLD, timeout)
    if group is None:
        raise InputError(
            "torch has no default process group; call torch.distributed.init_process_group "
            "first, or pass an mpi4py communicator"
        )
    raise InputError(
        f"{group!r} is not a group that this rank belongs to; pass a torch process group or an "
        "mpi4py intracommunicator, on its members only"
    )


def _members(rank: int, size: int, timeout: float) -> Members:
    return Members(rank, tuple(range(size)), size, timeout)


class _OverTorch(Connection):
    """Gloo gets connections of its own, since a timeout closes all of a group's. NCCL is shared."""

    def __init__(self, group: Any, timeout: float) -> None:
        import torch.distributed as dist

        from allreduce_bench.backends.gloo import Gloo

        self._group, self._members = group, _members(group.rank(), group.size(), timeout)
        libraries = {part.partition(":")[2] for part in dist.get_backend_config(group).split(",")}
        self._has_nccl, self._nccl_only = "nccl" in libraries, libraries == {"nccl"}
        self._nccl: Backend | None = None
        if self._nccl_only:
            self.control = self.backend("cuda")
            return
        store = dist.distributed_c10d._get_process_group_store(group)
        number = store.add(f"arb/connections/{group.rank()}", 1)
        store = dist.PrefixStore(f"arb/{number}", store)
        own = dist.ProcessGroupGloo(store, group.rank(), group.size(), timedelta(seconds=timeout))
        self.control = Gloo(self._members, own, own)

    def device(self, wanted: str) -> str:
        return "cuda" if self._nccl_only or (self._has_nccl and wanted == "cuda") else "cpu"

    def backend(self, device: str) -> Backend:
        if device == "cpu":
            return self.control
        from allreduce_bench.backends.nccl import Nccl

        self._nccl = self._nccl or Nccl(self._members, self._group)
        return self._nccl

    def close(self) -> None:
        del self.control


class _OverMpi(Connection):
    def __init__(self, communicator: Any, timeout: float) -> None:
        binding.core()
        self._own, request = communicator.Idup()
        _finish(request, timeout)
        self.control = _TimedMpi(_members(communicator.rank, communicator.size, timeout), self._own)

    def device(self, wanted: str) -> str:
        return "cpu"

    def close(self) -> None:
        self._own.free()  # unlike Free, harmless once MPI has been finalized


class _TimedMpi(Mpi):
    """No coordinator watches over these ranks, so a gather must end by itself."""

    def gather(self, value: Any) -> list[Any]:
        def everyones(mine: np.ndarray) -> np.ndarray:
            found = np.empty((self.members.ranks, len(mine)), mine.dtype)
            self.abandoned.append((mine, found))  # after a timeout, MPI may still write to them
            _finish(self._everyone.Iallgather(mine, found), self.members.timeout)
            self.abandoned.pop()
            return found

        text = json.dumps(value).encode()
        longest = everyones(np.array([len(text)])).max()
        padded = np.frombuffer(text.ljust(longest), np.uint8)
        return [json.loads(each.tobytes()) for each in everyones(padded)]


def _finish(request: Any, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not request.Test():
        if time.monotonic() > deadline:
            raise Broken(f"not all ranks answered in {timeout:g} s")
        time.sleep(50e-6)
