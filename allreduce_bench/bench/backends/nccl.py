"""NCCL: no tags and no buffering, so each step's messages start as one batch, in one order.

Apart from the abort and the allreduce out of place, only torch.distributed's public calls are used.
They work on Gloo too, which is how this file's ordering is tested without a GPU.
"""

import contextlib
import ctypes
import os
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.bench.cluster.launchers import Launcher
from allreduce_bench.bench.vendors.library import Forced, Library
from allreduce_bench.bench.vendors.nccl import NcclLibrary
from allreduce_bench.collectives import ALLGATHER, ALLREDUCE, REDUCE_SCATTER
from allreduce_bench.errors import Unsupported, one_line
from allreduce_bench.runtime.backend import Backend, Members, Needs, Store
from allreduce_bench.runtime.buffers import Buffer, Operands
from allreduce_bench.runtime.collective import Broken, Collective, Direct, Reduction
from allreduce_bench.runtime.torch_groups import libraries_of, reduce_op, require_torch
from allreduce_bench.topology.graph import Costs

_DEFAULT_GROUP = threading.Lock()  # torch has one per process, and aborts come from other threads
# Their numbers in nccl.h
_TYPES = {"int8": 0, "uint8": 1, "int32": 2, "int64": 4}
_TYPES |= {"float16": 6, "float32": 7, "float64": 8, "bfloat16": 9}
_OPS = ("sum", "prod", "max", "min", "avg")


class Nccl(Backend):
    name = "nccl"
    preference = 3
    vendor_names: ClassVar = {
        ALLREDUCE: "ncclAllReduce",
        REDUCE_SCATTER: "ncclReduceScatter",
        ALLGATHER: "ncclAllGather",
    }
    devices = sends_from = ("cuda",)
    transports = ("p2p",)
    # NCCL's own model of a kernel and of an NVLink hop: Ring, Simple in its src/graph/tuning.cc.
    costs = Costs(latency=8.4e-6, overhead=3.4e-6)
    tags = False
    graphs = averages = True
    variables = "(TORCH_)?NCCL_"
    bookkeeping = "^NCCL_(DEBUG|HOSTID|VERSION|HOME|ROOT|(LIB|INCLUDE)_DIR)|ASYNC_ERROR_HANDLING"

    def __init__(self, members: Members, group: Any, siblings: Sequence[list[int]] = ()) -> None:
        """`siblings` are the ranks of all groups that call at once, as torch numbers them."""
        import torch
        import torch.distributed as dist

        super().__init__(members)
        self._dist, self._group, self._siblings = dist, group, siblings
        self._batch: list[Any] = []
        on_gpu = self.name in libraries_of(group)
        self.library = _named(_version() if on_gpu else ())
        self._forced: dict[Forced, Any] = {}  # their groups
        self._token = torch.zeros(1, device="cuda" if on_gpu else "cpu")
        self.barrier()()  # a group's first operation must involve all of its ranks
        self._token.item()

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
        return NcclLibrary(_named(_version()), environment, _version())

    @classmethod
    def join(
        cls, members: Members, needs: Needs, store: Store, address: str, library: str = "nccl"
    ) -> "Nccl":
        """Form torch's default group, through a store that the first node hosts at `address`."""
        import torch.distributed as dist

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
        return cls(members, dist.group.WORLD)

    @classmethod
    def serves(cls, group: Any) -> tuple[str, ...]:
        libraries = libraries_of(group)
        return ("cpu", "cuda") if libraries == {cls.name} else cls.devices * (cls.name in libraries)

    @classmethod
    def adopt(cls, group: Any, timeout: float) -> "Nccl":
        return cls(Members.of_group(group.rank(), group.size(), timeout), group)

    def start(self, outgoing: bool, memory: Buffer, peer: int, tag: int) -> None:
        dist, peer = self._dist, self._dist.get_global_rank(self._group, peer)
        operation = dist.isend if outgoing else dist.irecv
        self._batch.append(dist.P2POp(operation, memory.raw, peer, self._group))

    def wait(self, request: None) -> None:
        batch, self._batch = self._batch, []
        for work in self._dist.batch_isend_irecv(batch) if batch else ():
            work.wait()  # holds up the stream, not the CPU

    def vendor(self, operands: Operands, reduction: Reduction) -> Collective:
        return self._own(self._group, operands, reduction)

    def forced(self, forced: Forced, operands: Operands, reduction: Reduction) -> Collective:
        """A group's communicator is made at its first call. NCCL refuses one that it cannot run."""
        before = {name: os.environ.get(name) for name, _ in forced.variables}
        try:
            os.environ.update({name: str(value) for name, value in forced.variables})
            if forced not in self._forced:
                self._forced[forced] = self._new_group(self._siblings)
                self._dist.all_reduce(self._token, group=self._forced[forced])
            collective = self._own(self._forced[forced], operands, reduction)
            collective()
        except self._dist.DistBackendError as error:
            raise Unsupported(one_line(error)) from None
        finally:
            for name, value in before.items():
                os.environ.pop(name) if value is None else os.environ.update({name: value})
        return collective

    def _new_group(self, siblings: Sequence[list[int]]) -> Any:
        limit = timedelta(seconds=self.members.timeout)
        if not siblings:
            return self._dist.new_group(timeout=limit)
        return self._dist.new_subgroups_by_enumeration(siblings, timeout=limit)[0]

    def split(self, groups: Sequence[Sequence[int]]) -> Backend:
        siblings = [[self.members.index[node] for node in group] for group in groups]
        return Nccl(self.members.among(groups)[1], self._new_group(siblings), siblings)

    def _own(self, group: Any, operands: Operands, reduction: Reduction) -> Collective:
        dist, kind, op = self._dist, reduction.collective, reduce_op(reduction.op)
        given, owed = (each.tensor(reduction.dtype) for each in (operands.input, operands.output))
        if kind == REDUCE_SCATTER:  # torch has renamed both
            scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
            call = partial(scatter, owed, given, op, group)
        elif kind == ALLGATHER:
            gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
            call = partial(gather, owed, given, group)
        elif reduction.in_place:
            call = partial(dist.all_reduce, owed, op, group)
        else:
            return Direct(operands, _out_of_place(group, operands, reduction))
        return Direct(operands, call)

    def barrier(self) -> Callable[[], None]:
        """It holds up the stream, not the CPU: the GPUs leave it together, with work in hand."""
        return lambda: self._dist.all_reduce(self._token, group=self._group)

    def allgather(self, mine: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
        found: list[Any] = [None] * len(self.members.nodes)
        self._dist.all_gather_object(found, mine, self._group)
        return found

    def abort(self) -> None:
        super().abort()
        _end(self._group)


def _out_of_place(group: Any, operands: Operands, reduction: Reduction) -> Callable[[], None]:
    """torch's allreduce works only in place, so this calls NCCL's, on the group's communicator."""
    import torch

    try:
        comm = group._get_backend(torch.device("cuda"))._comm_ptr()
        allreduce = ctypes.CDLL(torch._C.__file__).ncclAllReduce
    except AttributeError:
        raise Unsupported(f"torch {torch.__version__} gives no way to NCCL's own call") from None
    pointer, number = ctypes.c_void_p, ctypes.c_int
    allreduce.argtypes = [pointer, pointer, ctypes.c_size_t, number, number, pointer, pointer]
    count, how = operands.input.size // reduction.itemsize, _TYPES[reduction.dtype]
    given = operands.input.address, operands.output.address, count, how, _OPS.index(reduction.op)

    def call() -> None:
        if code := allreduce(*given, comm, torch.cuda.current_stream().cuda_stream):
            raise Broken(f"ncclAllReduce returned error {code}")

    return call


def _version() -> tuple[int, ...]:
    """Empty where torch has no NCCL."""
    import torch

    return tuple(torch.cuda.nccl.version()[:3]) if torch.distributed.is_nccl_available() else ()


def _named(version: tuple[int, ...]) -> str:
    import torch

    return f"NCCL {'.'.join(map(str, version)) or 'stand-in'} (torch {torch.__version__})"


def _end(group: Any) -> None:
    """End `group` if it is still the default one. Returns only when no abort is under way."""
    import torch.distributed as dist

    with _DEFAULT_GROUP:
        if group is None or group is not dist.group.WORLD:
            return
        if Nccl.name in libraries_of(group):  # destroying it would wait for dead peers
            with contextlib.suppress(RuntimeError):
                dist.distributed_c10d._abort_process_group(group)
        if dist.is_initialized():
            dist.destroy_process_group()
