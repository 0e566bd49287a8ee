"""Work out the hosts of a job, and which ranks share one, from what each process reports."""

import itertools
import socket
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from allreduce_bench.runtime import machine


@dataclass(frozen=True)
class Host:
    name: str
    cpu: str
    cores: int
    memory: int


@dataclass(frozen=True)
class HostView:
    """A view is what one process sees of its host: the name, CPU, usable cores and memory."""

    name: str
    cpu: str
    affinity: tuple[int, ...]
    quota: float | None
    memory: int

    @staticmethod
    def here() -> "HostView":
        limits = tuple(machine.affinity()), machine.cpu_quota(), machine.memory()
        return HostView(socket.gethostname(), machine.cpu_model(), *limits)


@dataclass(frozen=True)
class Placement:
    """A placement says which of a group's ranks share a host."""

    host_of: tuple[int, ...]  # for each rank, the lowest rank on its host
    pids: dict[int, int]  # the process id of each rank on this host
    oversubscribed: bool
    shares_loopback: bool  # all ranks are on one host, in one network namespace

    @property
    def local(self) -> list[int]:
        return list(self.pids)

    @property
    def runs(self) -> list[int]:
        """How many consecutive ranks share each host. Hosts A, A, B, A give [2, 1, 1]."""
        return [len(list(run)) for _, run in itertools.groupby(self.host_of)]

    @property
    def is_one_host(self) -> bool:
        return len(set(self.host_of)) == 1

    @property
    def has_even_hosts(self) -> bool:
        """Whether there are several hosts, each with the same number of consecutive ranks."""
        return len(self.runs) == len(set(self.host_of)) > 1 and len(set(self.runs)) == 1


def hosts_of(views: Sequence[HostView]) -> list[Host]:
    """Return each process's host. A host's cores are those that any of its processes may use."""
    cpus: dict[str, set[int]] = defaultdict(set)
    for view in views:
        cpus[view.name].update(view.affinity)
    hosts = {
        v.name: Host(v.name, v.cpu, machine.usable_cores(cpus[v.name], v.quota), v.memory)
        for v in views
    }
    return [hosts[view.name] for view in views]


def is_oversubscribed(hosts: Sequence[Host]) -> bool:
    """Return whether any host has more processes than cores. `hosts` gives each process's host."""
    return any(count > host.cores for host, count in Counter(hosts).items())
