"""A user's process group or communicator: its backends, its hosts, and how its ranks agree."""

import contextlib
import ctypes
import itertools
import os
import socket
import sys
from dataclasses import replace
from typing import Any, Self

from allreduce_bench.errors import ArbError, InputError, Unsupported, one_line
from allreduce_bench.plan.planner import Target
from allreduce_bench.runtime import machine
from allreduce_bench.runtime.collective import Broken
from allreduce_bench.runtime.hosts import View, hosts_of, is_oversubscribed
from allreduce_bench.runtime.native import binding
from allreduce_bench.runtime.transports import shm
from allreduce_bench.runtime.transports.base import Transport
from allreduce_bench.runtime.transports.registry import transports_for


class Connection:
    """Every rank of the group must make the same calls on this."""

    def __init__(self, control: Transport) -> None:
        self.control = control  # where the ranks compare notes
        self._kinds = dict.fromkeys(control.devices, type(control))
        self._backends = {type(control): control}
        self._group: Any = None
        self.ended = ""  # why no call can be made any more
        found = control.gather(
            (replace(View.here(), name=_host()), binding.is_built(), os.getpid())
        )
        hosts = hosts_of([view for view, _, _ in found])
        self.is_native = all(built for _, built, _ in found)
        self._shares = len(set(hosts)) < len(hosts)
        self.local = [n for n, host in enumerate(hosts) if host == hosts[control.members.node]]
        self._pids = {node: found[node][2] for node in self.local}
        self._host_of = tuple(map(hosts.index, hosts))
        self.hosts = [len(list(run)) for _, run in itertools.groupby(hosts)]  # ranks on each
        control.members = replace(control.members, oversubscribed=is_oversubscribed(hosts))

    @classmethod
    def over(cls, group: Any, timeout: float) -> Self:
        dist = sys.modules.get("torch.distributed")
        if group is None and not (dist and (group := dist.group.WORLD)):
            raise InputError(
                "torch has no default process group; call torch.distributed.init_process_group "
                "first, or pass an mpi4py communicator"
            )
        meshes = sys.modules.get("torch.distributed.device_mesh")
        if meshes and isinstance(group, meshes.DeviceMesh):
            if group.ndim > 1:
                raise InputError(f"the mesh has {group.ndim} dimensions; pass one, as mesh[name]")
            group = group.get_group()
        kinds = transports_for(group)
        if not kinds:
            raise InputError(
                f"{group!r} is not a group that this rank belongs to; pass a torch process group "
                "or an mpi4py intracommunicator, on its members only"
            )
        made = cls(kinds["cpu"].adopt(group, timeout))
        made._kinds, made._group = kinds, group
        return made

    @property
    def is_world(self) -> bool:
        dist = sys.modules.get("torch.distributed")
        return dist is not None and self._group is dist.group.WORLD

    @property
    def has_even_hosts(self) -> bool:
        """Whether several hosts each have a run of ranks, all as long."""
        return len(self.hosts) == len(set(self._host_of)) > 1 and len(set(self.hosts)) == 1

    def has_ended(self, node: int) -> bool:
        """Whether it ran on this host, and does no longer."""
        return node in self._pids and machine.has_ended(self._pids[node])

    def backend(self, device: str) -> Transport:
        """The backend for data on `device`. It connects on first use."""
        if (kind := self._kinds[device]) not in self._backends:
            self._backends[kind] = kind.adopt(self._group, self.control.members.timeout)
        return self._backends[kind]

    def target(self, backend: Transport, transport: str) -> Target:
        transport = transport if transport in backend.transports else "p2p"
        hosts = self._host_of, self.control.members.oversubscribed
        return Target(backend.traits(), transport, backend.devices[0], "", *hosts)

    def choose_transport(self, asked: str | None) -> str:
        """Shared memory where it helps and works, unless told otherwise."""
        if asked == "p2p" or not (asked or self._shares):
            return "p2p"
        try:
            if "shm" not in self.control.transports:
                raise Unsupported(
                    f"{self.control.library} has its own transport; for shm, pass a Gloo group"
                )
            if not self.is_native:
                raise Unsupported(
                    "shared memory needs arb's C core on every rank; install a C compiler and "
                    'install arb again, or use transport="p2p"'
                )
            shm.share(self.control, 1, self.local, None)
        except Unsupported:
            if asked:
                raise
            return "p2p"
        return "shm"

    def agree(self, intention: str | ArbError) -> None:
        """Raise on every rank, unless all of them have the same `intention` and none an error."""
        everyone = self.control.gather((isinstance(intention, ArbError), str(intention)))
        if isinstance(intention, ArbError):
            raise intention
        for rank, (failed, text) in enumerate(everyone):
            if failed:
                raise InputError(f"on rank {rank}: {text}")
        for rank, (_, text) in enumerate(everyone):
            if text != everyone[0][1]:
                raise InputError(
                    f"rank 0 asked for {everyone[0][1]}, but rank {rank} for {text}; "
                    "every rank must make the same calls in the same order"
                )

    def fail(self, error: BaseException, *memory: object) -> BaseException:
        """The ranks are out of step for good. Pending messages may still land in `memory`."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self, memory)))  # never freed
        self.ended = self.ended or f"an earlier call failed ({one_line(error)})"
        if not isinstance(error, Broken | RuntimeError):
            return error
        return Broken(
            f"a collective failed on rank {self.control.members.node}: {one_line(error)}; a rank "
            "has died, is slower than the timeout, or made a different call"
        )

    def close(self) -> None:
        if not self.ended:  # what a broken call left may still have messages pending
            self.ended = "it has been closed"
            for backend in self._backends.values():
                backend.close()


def _host() -> str:
    """Containers can share a host name, but memory is shared only within one PID namespace."""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{socket.gethostname()} {boot.read()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()
