"""The NCCL transport. NCCL has no tags or buffering, so a step's messages start as one batch.

NCCL matches a send with a receive by their order alone. So in a user's program the transport makes
a separate NCCL communicator, where its messages cannot be mixed up with the user's.
"""

import ctypes
from datetime import timedelta
from typing import Any

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.runtime import torch_private
from allreduce_bench.runtime.buffers import Buffer
from allreduce_bench.runtime.collective import Broken
from allreduce_bench.runtime.side_channels import SideChannel, StoreChannel
from allreduce_bench.runtime.torch_groups import libraries_of, own_store
from allreduce_bench.runtime.transports.base import Members, Transport
from allreduce_bench.topology.graph import Costs

_BACKENDS = {"nccl", "nccl2", "nccl-lazy", "nccl-legacy"}  # torch's names for its implementations


class NcclTransport(Transport):
    name = "nccl"
    devices = sends_from = ("cuda",)
    transports = ("p2p",)
    # NCCL's own model of a kernel and of an NVLink hop: Ring, Simple in its src/graph/tuning.cc.
    costs = Costs(latency=8.4e-6, overhead=3.4e-6)
    tags = False

    def __init__(self, members: Members, communicator: Any, device: str) -> None:
        """Take over `communicator`, which is one of torch's backends for tensors on `device`.

        All members must construct their transport together. Without a GPU, tests pass Gloo and
        "cpu".
        """
        import torch

        super().__init__(members)
        self._communicator, self._device = communicator, device
        self._store: Any = None  # the store through which `adopt` made the communicator
        self._batch: list[tuple[bool, Any, int]] = []  # whether it is a send, its tensor, its peer
        self.library = library_name(nccl_version() if device == "cuda" else ())
        # A communicator's first call must involve all of its ranks, so reduce a single element.
        self.token = torch.zeros(1, device=device)
        self._complete(communicator.allreduce([self.token]))

    @classmethod
    def serves(cls, group: Any) -> tuple[str, ...]:
        if not uses_nccl(group):
            return ()
        return ("cpu", "cuda") if libraries_of(group) <= _BACKENDS else cls.devices

    @classmethod
    def adopt(cls, group: Any, timeout: float) -> "NcclTransport":
        """Return a transport over a new NCCL communicator among the members of `group`.

        Only the members call this. They meet through the group's store, and send nothing on
        `group`.
        """
        import torch.distributed as dist

        rank, size, limit = group.rank(), group.size(), timedelta(seconds=timeout)
        store = own_store(group, timeout)
        # NCCL's own start would wait for a missing rank for ever, so the ranks meet here first.
        if store.add("arrived", 1) == size:
            store.set("all have arrived", "")
        store.wait(["all have arrived"], limit)
        name, ranks = f"{group.group_name}:arb", dist.get_process_group_ranks(group)
        communicator = dist.ProcessGroupNCCL(
            store, rank, size, torch_private.nccl_options(limit, name, ranks)
        )
        try:
            made = cls(Members.of_group(rank, size, timeout), communicator, device_of(group))
        except BaseException:
            communicator.abort()
            raise
        made._store = store
        return made

    def side_channel(self, token: str) -> SideChannel:
        return StoreChannel(self._store, token, self.members.ranks)

    def set_timeout(self, seconds: float) -> None:
        super().set_timeout(seconds)
        if (communicator := self._communicator) is not None:
            torch_private.set_timeout(communicator, timedelta(seconds=seconds))

    def start(self, outgoing: bool, memory: Buffer, peer: int, tag: int) -> None:
        """Add a message to the batch. Nothing is sent or received until the next `wait`."""
        self._batch.append((outgoing, memory.raw, peer))

    def wait(self, request: None) -> None:
        """Launch the batch of messages, if there is one, and make the stream wait for it."""
        import torch.distributed as dist

        batch, self._batch = self._batch, []
        if not batch:
            return
        communicator = self._usable()
        coalesces = not isinstance(communicator, dist.ProcessGroupGloo)
        if coalesces:
            torch_private.start_batch(communicator)
        works = [
            (communicator.send if outgoing else communicator.recv)([tensor], peer, 0)
            for outgoing, tensor, peer in batch
        ]
        if coalesces:
            works = [torch_private.end_batch(communicator)]
        for work in works:
            work.wait()  # holds up the stream, not the CPU

    def allgather(self, mine: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
        import torch

        given = torch.tensor(mine, device=self._device)
        found = [torch.empty_like(given) for _ in self.members.nodes]
        self._complete(self._usable().allgather([found], [given]))
        return [each.cpu().numpy() for each in found]

    def abort(self) -> None:
        super().abort()
        communicator, self._communicator = self._communicator, None
        if communicator is not None:
            communicator.abort()

    def close(self) -> None:
        """End the communicator, after the calls that are still queued on the GPU."""
        communicator, self._communicator = self._communicator, None
        if communicator is not None:
            torch_private.shut_down(communicator)
        self._store = None
        super().close()

    def _usable(self) -> Any:
        if (communicator := self._communicator) is None:
            raise Broken("the NCCL communicator has been aborted or closed")
        return communicator

    def _complete(self, work: Any) -> None:
        """Wait on the CPU until `work` is done, within the timeout."""
        self.poll(work.is_completed, work)
        work.wait()


def uses_nccl(group: Any) -> bool:
    return bool(libraries_of(group) & _BACKENDS)


def device_of(group: Any) -> str:
    """Return "cuda" if the torch process group `group` uses NCCL, and "cpu" otherwise."""
    return "cuda" if uses_nccl(group) else "cpu"


def nccl_version() -> tuple[int, ...]:
    """Return the version of the NCCL that is loaded, or () where torch has none.

    torch itself reports the version that it was compiled against, which need not be the same.
    """
    import torch

    if not torch.distributed.is_nccl_available():
        return ()
    get_version = getattr(ctypes.CDLL(torch._C.__file__), "ncclGetVersion", None)
    if get_version is None:  # NCCL is linked into torch, so it is the version that torch reports
        return tuple(torch.cuda.nccl.version()[:3])
    code = ctypes.c_int()
    get_version(ctypes.byref(code))
    return code.value // 10000, code.value // 100 % 100, code.value % 100


def library_name(version: tuple[int, ...]) -> str:
    import torch

    return f"NCCL {'.'.join(map(str, version)) or 'stand-in'} (torch {torch.__version__})"
