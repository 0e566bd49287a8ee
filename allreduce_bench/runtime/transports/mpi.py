"""The MPI transport, over mpi4py. For data on the CPU, the C core calls MPI directly."""

import contextlib
import ctypes
import sys
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.errors import Unsupported
from allreduce_bench.plan.planner import Traits
from allreduce_bench.runtime.buffers import Buffer
from allreduce_bench.runtime.native import binding
from allreduce_bench.runtime.native.collective import Native
from allreduce_bench.runtime.side_channels import SideChannel
from allreduce_bench.runtime.transports.base import Members, Transport
from allreduce_bench.runtime.transports.mpi_channel import MpiChannel
from allreduce_bench.runtime.transports.mpi_library import (
    OPEN_MPI,
    library,
    load,
    thread_level,
    tolerant,
)
from allreduce_bench.topology.graph import Costs

_NEVER_FREED: list["MpiTransport"] = []


class MpiTransport(Transport):
    name = "mpi"
    interfaces_variable = "OMPI_MCA_btl_tcp_if_include"
    sends_from = ("cpu", "cuda")
    allows_threads = False  # MPI's thread level may forbid them
    _probing = threading.Lock()

    def __init__(self, members: Members, comm: Any) -> None:
        """Take over `comm`, an MPI communicator that nothing else uses.

        Its ranks must be in the same order as `members.nodes`.
        """
        self.library, self._mpi, self.comm = library(), load(), comm
        super().__init__(members, self._mpi.COMM_WORLD.Get_attr(self._mpi.TAG_UB))
        self._has_failed = False
        self._channel: MpiChannel | None = None
        self._symbols = ctypes.CDLL(self._mpi.__file__)

    @classmethod
    def traits(cls, vendor: str = "") -> Traits:
        """Return what the planner needs to know about this transport.

        `vendor` is the MPI library's name as mpi4py gives it, such as "Open MPI". If it is empty,
        MPI is loaded to find the name.
        """
        is_open_mpi = (vendor or load().get_vendor()[0]) == OPEN_MPI
        # Open MPI's eager limit on shared memory is 4 KiB, with its headers.
        eager = 4040 if is_open_mpi else Costs.eager
        local_costs = Costs(reduce_rate=20e9, eager=eager, by_cores=True, cache=8 << 20)
        return Traits(cls.name, cls.costs, local_costs, cls.tags)

    @classmethod
    def serves(cls, group: Any) -> tuple[str, ...]:
        mpi = sys.modules.get("mpi4py.MPI")  # whoever holds a communicator has imported it
        return cls.devices if mpi and isinstance(group, mpi.Intracomm) and group else ()

    @classmethod
    def adopt(cls, group: Any, timeout: float) -> "MpiTransport":
        binding.core()
        with _ThreadGuard():
            own, request = group.Idup()
            transport = cls(Members.of_group(group.rank, group.size, timeout), own)
            transport.poll(request.Test, own)
        return transport

    def thread_guard(self) -> Any:
        return _ThreadGuard() if thread_level() != "multiple" else None

    def side_channel(self, token: str) -> SideChannel:
        self._channel = MpiChannel(self.comm)
        self.control.hears_of_failures, self.control.any_peer = True, self._mpi.ANY_SOURCE
        return self._channel

    def keep_for_late_messages(self, memory: object) -> None:
        if self._unfinished():
            self.abandoned.append(memory)

    def _unfinished(self) -> list[object]:
        """Return the objects whose memory MPI may still read or write.

        All of the C core's jobs are checked for pending messages, not only those in `abandoned`. A
        signal can interrupt a job before Python has added it to that list. A job that uses only
        shared memory has no pending messages.
        """
        others = [each for each in self.abandoned if not isinstance(each, Native)]
        return [*others, *(native for native in self.jobs if native.job.pending)]

    def close(self) -> None:
        """Free the communicator, unless it has failed or a message may still be under way on it.

        MPI would reuse a freed communicator's context for a later communicator, which might then
        receive that message.
        """
        super().close()
        if self._mpi.Is_finalized():
            return
        self.abandoned = self._unfinished()
        if self.abandoned or self._has_failed:
            self._withdraw_receives()
            _NEVER_FREED.append(self)
        elif self._channel and self._channel.has_unread_messages:
            _NEVER_FREED.append(self)
        else:
            self.comm.free()

    def _withdraw_receives(self) -> None:
        """Cancel pending receives, to keep late messages out of the user's memory.

        MPI cannot cancel a send.
        """
        natives = [each for each in self.abandoned if isinstance(each, Native)]
        width = self._mpi._sizeof(self._mpi.Request)
        for address in (address for native in natives for address in native.receives):
            handle = int.from_bytes(ctypes.string_at(address, width), sys.byteorder)
            if handle and (request := self._mpi.Request.fromhandle(handle)):
                request.Cancel()
                request.Test()

    def start(self, outgoing: bool, memory: Buffer, peer: int, tag: int) -> Any:
        memory.settle()  # MPI knows nothing of streams
        span = [self._mpi.buffer.fromaddress(memory.address, memory.size), self._mpi.BYTE]
        return (self.comm.Isend if outgoing else self.comm.Irecv)(span, peer, tag), memory

    def wait(self, request: Any) -> None:
        self.poll(request[0].Test, request, pause=0)

    def progress(self) -> bool:
        """Let MPI send what it has queued, and return False once the transport is aborted.

        A send can be complete while its last packet is still queued, as over Open MPI's TCP.
        """
        if not self.control.aborted:
            self.probe()
        return not self.control.aborted

    def probe(self) -> None:
        """Call MPI once, only so that MPI makes progress on its queued messages."""
        world = self._mpi.COMM_WORLD
        with self._probing, contextlib.suppress(self._mpi.Exception):
            world.Iprobe(world.rank)

    @classmethod
    def stop_probing(cls) -> None:
        """Make `probe` block for ever on all threads, so that MPI can be finalized safely."""
        cls._probing.acquire()

    def wire(self) -> binding.Wire:
        return self.wire_on(self.comm)

    def wire_on(self, comm: Any, collective: str = "MPI_Allreduce", *handles: int) -> binding.Wire:
        """Return the MPI function addresses and handles that the C core needs to use `comm`.

        `collective` names the one MPI collective that the C core can call. `handles` are the MPI
        datatype and operator for that collective.
        """
        names = (*(f"MPI_{name}" for name in binding.MPI_FUNCTIONS), collective)
        addresses = (ctypes.cast(getattr(self._symbols, n), ctypes.c_void_p) for n in names)
        return binding.Wire(*addresses, comm.handle, self._mpi.BYTE.handle, *handles)

    def allgather(self, mine: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
        found = np.empty((len(self.members.nodes), len(mine)), np.uint8)
        self.poll(self.comm.Iallgather(mine, found).Test, (mine, found))
        return list(found)

    def explain(self, code: int) -> str:
        return self._mpi.Get_error_string(code)

    def abort(self) -> None:
        super().abort()
        self._has_failed = True
        if tolerant():  # only a revoke frees a rank that is inside one of MPI's own collectives
            self.comm.Revoke()


class _ThreadGuard:
    """This lock never waits. It raises Unsupported if MPI's thread level forbids the call."""

    _busy = threading.Lock()

    def __init__(self) -> None:
        self._level, self._mpi = thread_level(), load()

    def acquire(self, blocking: bool = False) -> bool:
        mpi = self._mpi
        allowed = self._level == "serialized" or mpi.Is_finalized() or mpi.Is_thread_main()
        if self._level != "multiple" and not (allowed and self._busy.acquire(blocking=False)):
            rule = "one thread at a time" if allowed else "only the thread that started it"
            raise Unsupported(
                f"MPI was started at thread level {self._level}, so {rule} may call it; start it "
                "with THREAD_MULTIPLE, as mpi4py does unless mpi4py.rc says otherwise"
            )
        return True

    def release(self, *_: object) -> None:
        if self._level != "multiple":
            self._busy.release()

    __enter__, __exit__ = acquire, release
