"""MPI through mpi4py. On CPUs the C core makes the calls; Python only hands it the handles."""

import contextlib
import ctypes
import os
import secrets
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from allreduce_bench import collectives
from allreduce_bench.bench.cluster.interfaces import Interface
from allreduce_bench.bench.cluster.launchers import Launcher
from allreduce_bench.bench.cluster.mpi import (
    initialize,
    installed,
    launcher,
    library,
    load,
    require_cuda,
    tolerant,
)
from allreduce_bench.bench.vendors.intel_mpi import IntelMpi
from allreduce_bench.bench.vendors.library import Forced, Library
from allreduce_bench.bench.vendors.mpich import Mpich
from allreduce_bench.bench.vendors.open_mpi import OpenMpi
from allreduce_bench.collectives import ALLGATHER, ALLREDUCE, REDUCE_SCATTER
from allreduce_bench.errors import InputError, Unsupported
from allreduce_bench.runtime.backend import Backend, Members, Needs, Store
from allreduce_bench.runtime.buffers import Buffer, Operands
from allreduce_bench.runtime.collective import Collective, Direct, Reduction, Within
from allreduce_bench.runtime.native import binding
from allreduce_bench.runtime.native.collective import Native
from allreduce_bench.runtime.native.instructions import (
    INPUT,
    OUTPUT,
    Instruction,
    Kind,
    Place,
    place,
)
from allreduce_bench.topology.graph import Costs

_TYPES = {"float32": "FLOAT", "float64": "DOUBLE"}
_KNOWN = {kind.vendor: kind for kind in (OpenMpi, Mpich, IntelMpi)}
_LEVELS = ("single", "funneled", "serialized", "multiple")


class Mpi(Backend):
    name = "mpi"
    preference = 2
    vendor_names: ClassVar = {
        ALLREDUCE: "MPI_Allreduce",
        REDUCE_SCATTER: "MPI_Reduce_scatter_block",
        ALLGATHER: "MPI_Allgather",
    }
    sends_from = ("cpu", "cuda")
    spins = mpi_job = True
    variables = "(OMPI_MCA|I_MPI|MPICH|MPIR_CVAR|UCX|UCC|FI|MV2|MVP|MPI4PY_RC)_"
    bookkeeping = (
        "^OMPI_MCA_(PREFIXES|initial_wdir|num_procs|cpu_type|mpi_oversubscribe|shmem_RUNTIME|orte_|"
        "ess|plm|pmix|prte|ras|rmaps|hwloc|schizo|mca_base_(env_list|component_path))|"
        "^I_MPI_(HYDRA|INFO|ROOT|MPIRUN|DEBUG|PMI|JOB|PIN_(INFO|MAP|DOM$|UNIT|UID))|"
        "^I_MPI_(BIND_WIN|INTERNAL|RETURN_WIN)|"
        "INTERFACE_HOSTNAME|_(DIR|HOME|PATH|ROOT|VERSION)$|verbose|LOG_LEVEL"
    )
    _world: ClassVar[Any] = None
    _latest: ClassVar["Mpi | None"] = None  # that was joined
    _idling = threading.Lock()

    def __init__(self, members: Members, everyone: Any) -> None:
        """`everyone` is a communicator in the members' order, for this backend's use alone."""
        super().__init__(members)
        self.library, self._mpi = library(), load()
        self.largest_tag = self._mpi.COMM_WORLD.Get_attr(self._mpi.TAG_UB)
        self._everyone = self._ranks = everyone
        if members.ranks < len(members.nodes):
            self._ranks = everyone.Split(members.is_helper)
        self._symbols = ctypes.CDLL(self._mpi.__file__)
        self._forced: dict[Forced, Any] = {}  # their communicators

    @classmethod
    def is_default(cls, launcher: Launcher | None, gpu_each: bool) -> bool:
        return launcher is not None and launcher.is_mpi

    @classmethod
    def require(cls, needs: Needs) -> None:
        binding.core()
        if needs.launcher and not needs.launcher.starts_mpi:
            raise InputError(
                f"{needs.launcher.name} starts no MPI job; use mpirun, or --backend gloo or nccl"
            )
        found = installed()
        if needs.launcher is None:
            launcher()
            if needs.device == "cuda":  # a launcher's ranks have started MPI, and ask it themselves
                installed("cuda")
        if needs.recover and not (found.is_open_mpi and found.version >= [5]):
            raise Unsupported(
                f"{found.library} cannot survive a fault: that takes Open MPI 5; "
                "or use --backend gloo"
            )
        if needs.recover and needs.launcher and not tolerant():
            raise Unsupported(
                "MPI survives a fault only under `mpirun --with-ft ulfm`; start it so"
            )

    @classmethod
    def own(cls, environment: Mapping[str, str]) -> Library:
        found, lacks = installed(), f"arb knows only those of {', '.join(_KNOWN)}"
        return _KNOWN.get(found.vendor, Library)(found.library, environment, lacks)

    @classmethod
    def local_costs(cls) -> Costs:
        """Open MPI's eager limit on shared memory is 4 KiB, with its headers."""
        vendor = load().get_vendor()[0] if "mpi4py.MPI" in sys.modules else installed().vendor
        eager = 4040 if vendor == OpenMpi.vendor else Costs.eager
        return Costs(reduce_rate=20e9, eager=eager, by_cores=True)

    @classmethod
    def fabric_obstacle(cls) -> str:
        if installed().is_open_mpi:
            return ""
        return f"the fabric carries Gloo and Open MPI, not {installed().library}"

    @classmethod
    def carriers(cls, interfaces: list[Interface], address: str) -> list[Interface]:
        """Only Open MPI's TCP layer is known to keep to some."""
        included, excluded = (
            [each for each in interfaces if each.is_among(os.environ.get(variable, ""))]
            for variable in ("OMPI_MCA_btl_tcp_if_include", "OMPI_MCA_btl_tcp_if_exclude")
        )
        return included or [each for each in interfaces if each not in excluded]

    @classmethod
    def join(cls, members: Members, needs: Needs, store: Store, address: str) -> "Mpi":
        first = cls._world is None
        world = cls._world = cls._world or initialize(needs.processes, needs.threads)
        if needs.recover:
            _require_threads("recovery")
        # The last group keeps calling MPI until all have come: some may still await its messages.
        group = None if len(members.nodes) == world.size else _gather(world, members, store)
        cls._latest = None
        comm = _among(world, *group, needs) if group else world.Split(0, members.node)
        if first and not group and (kind := _KNOWN.get(load().get_vendor()[0])):
            kind.started()
        if needs.device == "cuda":
            require_cuda()
        # A connection that is first tried during a fault waits a second for TCP's retry.
        for step in range(1, comm.size // 2 + 1) if first and tolerant() else ():
            ahead, behind = (comm.rank + step) % comm.size, (comm.rank - step) % comm.size
            comm.sendrecv(None, ahead, 0, None, behind)
        cls._latest = cls(members, comm)
        return cls._latest

    @classmethod
    def finish(cls) -> None:
        if "mpi4py.MPI" in sys.modules and load().Is_initialized():
            cls._idling.acquire()  # for good
            ctypes.CDLL(load().__file__).MPI_Finalize()  # mpi4py's keeps other threads waiting

    @classmethod
    def serves(cls, group: Any) -> tuple[str, ...]:
        mpi = sys.modules.get("mpi4py.MPI")  # whoever holds a communicator has imported it
        return cls.devices if mpi and isinstance(group, mpi.Intracomm) and group else ()

    @classmethod
    def adopt(cls, group: Any, timeout: float) -> "Mpi":
        binding.core()
        with _ThreadGuard():
            own, request = group.Idup()
            backend = cls(Members.of_group(group.rank, group.size, timeout), own)
            backend.poll(request.Test, own)
        return backend

    def thread_guard(self) -> Any:
        return _ThreadGuard() if _level() != "multiple" else None

    def close(self) -> None:
        self._everyone.free()  # unlike Free, harmless once MPI has been finalized

    def start(self, outgoing: bool, memory: Buffer, peer: int, tag: int) -> Any:
        memory.settle()  # MPI knows nothing of streams
        span = [self._mpi.buffer.fromaddress(memory.address, memory.size), self._mpi.BYTE]
        return (self._everyone.Isend if outgoing else self._everyone.Irecv)(span, peer, tag), memory

    def wait(self, request: Any) -> None:
        self.poll(request[0].Test, request, pause=0)

    def progress(self) -> bool:
        """A send can be complete while its last packet is still queued, as over Open MPI's TCP."""
        if not self.aborted.value:
            self._probe()
        return not self.aborted.value

    def _probe(self) -> None:
        with self._idling, contextlib.suppress(self._mpi.Exception):
            self._world.Iprobe(self._world.rank)

    def wire(self) -> binding.Wire:
        return self._wire(self._everyone)

    def _wire(self, comm: Any, kind: collectives.Kind = ALLREDUCE, *how: int) -> binding.Wire:
        names = (*(f"MPI_{name}" for name in binding.MPI_FUNCTIONS), self.vendor_names[kind])
        addresses = (ctypes.cast(getattr(self._symbols, n), ctypes.c_void_p) for n in names)
        return binding.Wire(*addresses, comm.handle, self._mpi.BYTE.handle, *how)

    def forced(self, forced: Forced, operands: Operands, reduction: Reduction) -> Collective:
        kind = _KNOWN[self._mpi.get_vendor()[0]]
        if forced not in self._forced:
            self._forced[forced] = kind.communicator(self._ranks, forced)
        collective = self._own(self._forced[forced], operands, reduction)
        kind.rehearse(forced, collective)
        return Within(collective, lambda: kind.calling(forced))

    def vendor(self, operands: Operands, reduction: Reduction) -> Collective:
        return self._own(self._ranks, operands, reduction)

    def _handles(self, reduction: Reduction) -> tuple[int, int]:
        """Of the type and the operator. To gather, any type of the right width will do."""
        mpi, dtype = self._mpi, reduction.dtype
        name = _TYPES.get(dtype, f"{dtype.upper()}_T")
        name = "UINT16_T" if reduction.itemsize == 2 and not reduction.collective.reduces else name
        kind = getattr(mpi, name, mpi.DATATYPE_NULL)
        op = getattr(mpi, reduction.combine.upper())
        try:
            kind.Get_size()  # raises for a null type, on which MPICH's reduction would abort
            op.Reduce_local([bytearray(8), 1, kind], [bytearray(8), 1, kind])
        except (mpi.Exception, ValueError):
            lacks = f"{reduction.combine} of {reduction.dtype}"
            raise Unsupported(f"{self.library} has no {lacks}") from None
        return kind.handle, op.handle

    def _own(self, comm: Any, operands: Operands, reduction: Reduction) -> Collective:
        kind, itemsize, size = reduction.collective, reduction.itemsize, operands.output.size
        wire = self._wire(comm, kind, *self._handles(reduction))
        if reduction.in_place and not kind.gathers:  # MPI leaves the block at the input's start
            operands = Operands(operands.input, operands.input.part(0, size))
        spans = [(0, min(size, operands.input.size))]
        if kind == ALLREDUCE:
            starts = range(0, size or 1, self.longest)
            spans = [(start, min(self.longest, size - start)) for start in starts]
        elif spans[0][1] // itemsize >= 1 << 31:
            raise Unsupported(f"{self.vendor_names[kind]} counts a block's elements in an int")
        on_host = operands.output.device == "cpu"
        collective = Native(self, operands, reduction, wire)
        in_place = place(int(self._mpi.IN_PLACE))
        calls = [
            Instruction(
                Kind.REDUCE if kind.reduces else Kind.GATHER,
                count=length // itemsize,
                target=place(start, OUTPUT),
                sources=(Place * 1)(in_place if reduction.in_place else place(start, INPUT)),
            )
            for start, length in spans
        ]
        collective.append(calls, size, divides=on_host and reduction.op == "avg")
        if on_host:
            return collective

        from allreduce_bench.runtime.executor import divide

        tensor = operands.output.tensor(reduction.dtype)

        def on_device() -> None:
            operands.input.settle()  # MPI knows nothing of streams
            collective()
            if reduction.op == "avg":
                divide(tensor, reduction.ranks)

        return Direct(operands, on_device)

    def barrier(self) -> Callable[[], None]:
        nothing = Reduction("int8", "sum", 1)
        collective = Native(self, Operands.of(Buffer.allocate(0)), nothing, self._wire(self._ranks))
        collective.append([Instruction(Kind.BARRIER)])
        return collective

    def allgather(self, mine: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
        found = np.empty((len(self.members.nodes), len(mine)), np.uint8)
        self.poll(self._everyone.Iallgather(mine, found).Test, (mine, found))
        return list(found)

    def duplicate(self) -> Backend:
        _require_threads("running copies side by side")
        return Mpi(self.members, self._everyone.Dup())

    def split(self, groups: Sequence[Sequence[int]]) -> Backend:
        number, members = self.members.among(groups)
        return Mpi(members, self._everyone.Split(number, members.node))

    def explain(self, code: int) -> str:
        return self._mpi.Get_error_string(code)

    def abort(self) -> None:
        super().abort()
        if tolerant():  # only a revoke frees a rank that is inside one of MPI's own collectives
            for comm in (self._everyone, self._ranks, *self._forced.values()):
                comm.Revoke()
            # A send that is under way ends only if its receiver calls MPI, even one left out.
            while self is Mpi._latest:
                self._probe()
                time.sleep(0.01)

    def play_dead(self) -> None:
        if not tolerant():  # a dead process revokes nothing
            self.abort()


def _gather(world: Any, members: Members, store: Store) -> tuple[Any, str]:
    """The members as a group of the world, and a tag that they agree on."""
    store.put(f"in world {members.node}", (world.rank, secrets.token_hex(8)))
    ranks, tags = zip(*store.get([f"in world {node}" for node in members.nodes]))
    return world.group.Incl(ranks), tags[0]


def _among(world: Any, group: Any, tag: str, needs: Needs) -> Any:
    """A communicator that its members make alone: a shrink would wait for a frozen process.

    Open MPI refuses Create_group once a process has ended. The other way is safe only among ranks
    that have made the same communicators, unlike those that played dead: a revoke would stray.
    """
    if not needs.ended:
        return world.Create_group(group, int(tag, 16) % 32768)
    mpi = load()
    return mpi.Intracomm.Create_from_group(group, tag, errhandler=mpi.ERRORS_RETURN)


def _level() -> str:
    """The thread support that MPI granted."""
    mpi = load()
    return next(n for n in _LEVELS if getattr(mpi, f"THREAD_{n.upper()}") == mpi.Query_thread())


def _require_threads(purpose: str) -> None:
    if _level() != "multiple":
        raise Unsupported(
            f"{purpose} needs MPI's thread level multiple, and {library()} granted {_level()}; set "
            "MPI4PY_RC_THREAD_LEVEL=multiple, or use an MPI built with threads, or --backend gloo"
        )


class _ThreadGuard:
    """A lock that refuses the threads which MPI's level does not allow, instead of waiting."""

    _busy = threading.Lock()

    def __init__(self) -> None:
        self._level, self._is_main = _level(), load().Is_thread_main

    def acquire(self) -> None:
        allowed = self._level == "serialized" or self._is_main()
        if self._level != "multiple" and not (allowed and self._busy.acquire(blocking=False)):
            rule = "one thread at a time" if allowed else "only the thread that started it"
            raise Unsupported(
                f"MPI was started at thread level {self._level}, so {rule} may call it; start it "
                "with THREAD_MULTIPLE, as mpi4py does unless mpi4py.rc says otherwise"
            )

    def release(self, *_: object) -> None:
        if self._level != "multiple":
            self._busy.release()

    __enter__, __exit__ = acquire, release
