"""The hosts of a job, from what each of its processes sees."""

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
class View:
    """What one process sees of its host."""

    name: str
    cpu: str
    affinity: tuple[int, ...]
    quota: float | None
    memory: int

    @staticmethod
    def here() -> "View":
        limits = tuple(machine.affinity()), machine.cpu_quota(), machine.memory()
        return View(socket.gethostname(), machine.cpu_model(), *limits)


@dataclass(frozen=True)
class Placement:
    """How a group's ranks lie on hosts."""

    host_of: tuple[int, ...]  # for each rank, the lowest rank on its host
    pids: dict[int, int]  # of the ranks on this host
    oversubscribed: bool
    shares_loopback: bool  # all ranks are on one host, in one network namespace

    @property
    def local(self) -> list[int]:
        return list(self.pids)

    @property
    def runs(self) -> list[int]:
        """The lengths of the runs of consecutive ranks that share a host."""
        return [len(list(run)) for _, run in itertools.groupby(self.host_of)]

    @property
    def is_one_host(self) -> bool:
        return len(set(self.host_of)) == 1

    @property
    def has_even_hosts(self) -> bool:
        """Whether several hosts each have one run of ranks, and all runs are as long."""
        return len(self.runs) == len(set(self.host_of)) > 1 and len(set(self.runs)) == 1


def hosts_of(views: Sequence[View]) -> list[Host]:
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
    """Return whether any host has more processes than cores. `hosts` has one per process."""
    return any(count > host.cores for host, count in Counter(hosts).items())
