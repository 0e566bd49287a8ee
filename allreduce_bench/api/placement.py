"""Which ranks share a host, and so which transport suits them."""

import contextlib
import itertools
import os
import socket
from dataclasses import dataclass

from allreduce_bench.errors import Unsupported
from allreduce_bench.runtime import shm
from allreduce_bench.runtime.backend import Backend
from allreduce_bench.runtime.native import binding
from allreduce_bench.system import machine


@dataclass(frozen=True)
class Placement:
    local: tuple[int, ...]  # the ranks on this rank's host
    hosts: tuple[int, ...]  # the lengths of the runs of ranks that share one
    oversubscribed: bool  # some host has more ranks than cores
    native: bool  # every rank has the C core
    neighbours: bool  # some ranks share a host


def survey(backend: Backend) -> Placement:
    """Every rank must call this."""
    facts = backend.gather([_host(), machine.affinity(), machine.cpu_quota(), _has_core()])
    names = [name for name, *_ in facts]
    cpus: dict[str, set[int]] = {}
    for name, affinity, *_ in facts:
        cpus.setdefault(name, set()).update(affinity)
    return Placement(
        local=tuple(rank for rank, name in enumerate(names) if name == names[backend.members.node]),
        hosts=tuple(len(list(run)) for _, run in itertools.groupby(names)),
        oversubscribed=any(
            names.count(name) > min(len(cpus[name]), quota or len(names))
            for name, _, quota, _ in facts
        ),
        native=all(has_core for *_, has_core in facts),
        neighbours=len(cpus) < len(names),
    )


def choose_transport(backend: Backend, placement: Placement, asked: str | None) -> str:
    """Shared memory where it helps and works, unless told otherwise. Every rank must call this."""
    if asked == "p2p" or not (asked or placement.neighbours):
        return "p2p"
    try:
        if not placement.native:
            raise Unsupported(
                "shared memory needs arb's C core on every rank; install a C compiler and install "
                'arb again, or use transport="p2p"'
            )
        shm.share(backend, 1, placement.local, None)
    except Unsupported:
        if asked:
            raise
        return "p2p"
    return "shm"


def _host() -> str:
    """Containers can share a host name, but memory is shared only within one PID namespace."""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{socket.gethostname()} {boot.read()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def _has_core() -> bool:
    with contextlib.suppress(Unsupported):
        return bool(binding.core())
    return False
