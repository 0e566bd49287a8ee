"""This backend starts NCCL as torch's default process group, with a GPU for each rank."""

import os
import socket
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from allreduce_bench.bench.backends.base import Backend, Needs, Store
from allreduce_bench.bench.cluster.interfaces import is_loopback
from allreduce_bench.bench.cluster.launchers import Launcher
from allreduce_bench.bench.cluster.torch_loading import require_torch
from allreduce_bench.bench.vendors.library import Library
from allreduce_bench.bench.vendors.nccl import NcclLibrary
from allreduce_bench.bench.vendors.nccl_calls import NcclCalls, new_group
from allreduce_bench.bench.vendors.nccl_group import GroupTransport, end_default_group
from allreduce_bench.errors import Unsupported
from allreduce_bench.runtime import machine
from allreduce_bench.runtime.transports.base import Members
from allreduce_bench.runtime.transports.nccl import library_name, nccl_version


class Nccl(Backend):
    """This is the NCCL library that torch was built with."""

    name = "nccl"
    preference = 3
    transport_type, calls_type = GroupTransport, NcclCalls
    graphs = True
    variables = "(TORCH_)?NCCL_|RCCL_|TORCH_DIST_USE_NCCL2"
    bookkeeping = "^NCCL_(DEBUG|HOSTID|VERSION|HOME|ROOT|(LIB|INCLUDE)_DIR)|ASYNC_ERROR_HANDLING"

    calls: NcclCalls

    @classmethod
    def is_default(cls, launcher: Launcher | None, gpu_each: bool) -> bool:
        return gpu_each

    @classmethod
    def require(cls, needs: Needs) -> None:
        require_torch()
        shares = "1" in map(os.environ.get, ("ARB_SHARE_GPU", "NCCL_MULTI_RANK_GPU_ENABLE"))
        if needs.gpus < needs.processes and not shares:
            raise Unsupported(
                f"NCCL needs a GPU per rank, and {needs.processes} ranks would share {needs.gpus}; "
                f"use {needs.gpus} ranks, or --backend gloo --device cuda"
            )

    @classmethod
    def own(cls, environment: Mapping[str, str]) -> Library:
        require_torch()
        return NcclLibrary(library_name(nccl_version()), environment, nccl_version())

    @classmethod
    def join(
        cls, members: Members, needs: Needs, store: Store, address: str, library: str = "nccl"
    ) -> "Nccl":
        """Create torch's default process group for the members, and return a backend on it.

        The members meet at a TCPStore that the first node opens at its `address`.
        """
        import torch.distributed as dist

        os.environ.update(cls.own(os.environ).settings())  # the settings that the results record
        if is_loopback(address):  # by itself NCCL would listen on the host's network
            os.environ.setdefault("NCCL_SOCKET_IFNAME", machine.loopback())
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"  # arb ends or aborts calls itself
        if os.environ.get("ARB_SHARE_GPU") == "1":  # NCCL lets ranks share a GPU only across hosts
            os.environ["NCCL_HOSTID"] = f"arb-{members.node}"
        end_default_group(dist.group.WORLD)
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
            library,
            store=shared,
            rank=index,
            world_size=len(members.nodes),
            timeout=limit,
            device_id=_device_to_bind() if library == cls.name else None,
        )
        return cls(GroupTransport(members, dist.group.WORLD))

    def split(self, groups: Sequence[Sequence[int]]) -> Backend:
        siblings = [[self.members.index[node] for node in group] for group in groups]
        group = new_group(siblings, self.members.timeout)
        part = Nccl(GroupTransport(self.members.among(groups)[1], group))
        part.calls.siblings = siblings
        return part


def _device_to_bind() -> Any:
    """Return the `device_id` for torch's `init_process_group`: this rank's GPU, or None.

    torch's new NCCL backend, the default from torch 2.15, must be told the GPU, or it would pick
    one by itself. The old backend gets None. It uses the GPU of the first tensor, and some of its
    versions stop blocking once they are bound to a device.
    """
    import torch

    usual = "1" if torch.__version__ >= "2.15.0.dev0" else "0"
    if os.environ.get("TORCH_DIST_USE_NCCL2", usual) != "1":
        return None
    return torch.device("cuda", torch.cuda.current_device())
