"""This backend starts MPI, and regroups the survivors of a fault with ULFM (fault-tolerant MPI)."""

import ctypes
import os
import secrets
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from allreduce_bench.bench.backends.base import Backend, Needs, Store
from allreduce_bench.bench.cluster.interfaces import Interface
from allreduce_bench.bench.cluster.launchers import Launcher
from allreduce_bench.bench.cluster.mpi import (
    initialize,
    installed,
    launcher,
    require_cuda,
)
from allreduce_bench.bench.vendors.library import Library
from allreduce_bench.bench.vendors.mpi_calls import LIBRARIES, MpiCalls
from allreduce_bench.errors import InputError, Unsupported
from allreduce_bench.plan.planner import Traits
from allreduce_bench.runtime.native import binding
from allreduce_bench.runtime.transports.base import Members
from allreduce_bench.runtime.transports.mpi import MpiTransport
from allreduce_bench.runtime.transports.mpi_library import library, load, thread_level, tolerant


class Mpi(Backend):
    """This is the MPI library that mpi4py loads."""

    name = "mpi"
    preference = 2
    transport_type, calls_type = MpiTransport, MpiCalls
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
    _latest: ClassVar["Mpi | None"] = None  # the backend that `join` returned last

    transport: MpiTransport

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
                f"{found.library} cannot survive a fault; use Open MPI 5, or --backend gloo"
            )
        if needs.recover and needs.launcher and not tolerant():
            raise Unsupported(
                "MPI survives a fault only under `mpirun --with-ft ulfm`; add that option"
            )

    @classmethod
    def own(cls, environment: Mapping[str, str]) -> Library:
        found, lacks = installed(), f"arb knows only those of {', '.join(LIBRARIES)}"
        return LIBRARIES.get(found.vendor, Library)(found.library, environment, lacks)

    @classmethod
    def traits(cls) -> Traits:
        """Return the properties of the MPI transport that the planning of schedules needs.

        They depend on which MPI is installed. If this process has not loaded MPI, a child process
        finds that out, because loading MPI may start threads.
        """
        return MpiTransport.traits("" if "mpi4py.MPI" in sys.modules else installed().vendor)

    @classmethod
    def fabric_obstacle(cls) -> str:
        if installed().is_open_mpi:
            return ""
        return f"the fabric carries Gloo and Open MPI, not {installed().library}"

    @classmethod
    def carriers(cls, interfaces: list[Interface], address: str) -> list[Interface]:
        """Return those of this host's `interfaces` on which MPI may send data.

        This follows OMPI_MCA_btl_tcp_if_include and OMPI_MCA_btl_tcp_if_exclude. If neither
        variable is set, MPI may use any interface.
        """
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
        # The previous group keeps calling MPI until all members have arrived here, because some
        # may still be waiting for its messages.
        group = None if len(members.nodes) == world.size else _gather(world, members, store)
        cls._latest = None
        comm = _among(world, *group, needs) if group else world.Split(0, members.node)
        if first and not group and (kind := LIBRARIES.get(load().get_vendor()[0])):
            kind.started()
        if needs.device == "cuda":
            require_cuda()
        if first and tolerant():
            # Connect all pairs now. A connection that is first tried during a fault waits a
            # second for TCP's retry.
            for step in range(1, comm.size // 2 + 1):
                ahead, behind = (comm.rank + step) % comm.size, (comm.rank - step) % comm.size
                comm.sendrecv(None, ahead, 0, None, behind)
        cls._latest = cls(MpiTransport(members, comm))
        return cls._latest

    @classmethod
    def finish(cls) -> None:
        if "mpi4py.MPI" in sys.modules and load().Is_initialized():
            MpiTransport.stop_probing()
            ctypes.CDLL(load().__file__).MPI_Finalize()  # mpi4py's Finalize blocks other threads

    def duplicate(self) -> Backend:
        _require_threads("running copies side by side")
        return Mpi(MpiTransport(self.members, self.transport.comm.Dup()))

    def split(self, groups: Sequence[Sequence[int]]) -> Backend:
        number, members = self.members.among(groups)
        return Mpi(MpiTransport(members, self.transport.comm.Split(number, members.node)))

    def abort(self) -> None:
        super().abort()
        # A send that is under way ends only if its receiver calls MPI. So keep calling MPI, even
        # if this node is left out of the next group.
        while tolerant() and self is Mpi._latest:
            self.transport.probe()
            time.sleep(0.01)

    def play_dead(self) -> None:
        if not tolerant():  # a dead process revokes nothing
            self.abort()


def _gather(world: Any, members: Members, store: Store) -> tuple[Any, str]:
    """Return the members as an MPI group, and a random tag that all members agree on."""
    store.put(f"in world {members.node}", (world.rank, secrets.token_hex(8)))
    ranks, tags = zip(*store.get([f"in world {node}" for node in members.nodes]))
    return world.group.Incl(ranks), tags[0]


def _among(world: Any, group: Any, tag: str, needs: Needs) -> Any:
    """Create a communicator for `group`, without the help of any process outside the group.

    MPIX_Comm_shrink is not used, because it would wait for a frozen process. The usual call here is
    Create_group, but Open MPI refuses that call once any process has ended. Then Create_from_group
    is used instead.

    Create_from_group cannot be used every time. It is safe only if all members have created the
    same communicators so far, and a rank that imitated a crash has missed some. A later revoke
    could then hit the wrong communicator.
    """
    if not needs.ended:
        return world.Create_group(group, int(tag, 16) % 32768)
    mpi = load()
    return mpi.Intracomm.Create_from_group(group, tag, errhandler=mpi.ERRORS_RETURN)


def _require_threads(purpose: str) -> None:
    if (level := thread_level()) != "multiple":
        raise Unsupported(
            f"{purpose} needs MPI's thread level multiple, and {library()} granted {level}; set "
            "MPI4PY_RC_THREAD_LEVEL=multiple, or use an MPI built with threads, or --backend gloo"
        )
