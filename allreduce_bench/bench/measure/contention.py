"""Detect whether other programs took CPU time that the ranks needed."""

import os
import time
from collections import defaultdict
from typing import NamedTuple

from allreduce_bench.bench.measure.commands import ReadUsage, Usage
from allreduce_bench.bench.measure.coordinator import Coordinator
from allreduce_bench.runtime.hosts import Host

_WINDOW = 0.3  # the shortest period in seconds, since the kernel counts CPU time in coarse ticks
_NOTICEABLE = 0.3  # how many cores other programs must take for a host to be reported


class CpuTimes(NamedTuple):
    """The CPU time that the coordinator and each node had used at one moment."""

    clock: float
    coordinator: float  # its own seconds of CPU, its children's included
    nodes: dict[int, Usage]


class Meter:
    """Reads the nodes' CPU usage, and finds the hosts on which other programs competed."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._readings: list[CpuTimes] = []

    def read(self) -> CpuTimes:
        nodes = self._coordinator.ask(ReadUsage(), self._coordinator.nodes)
        return CpuTimes(time.monotonic(), sum(os.times()[:4]), nodes)

    def start(self) -> None:
        """Begin a new period of measurement, which `contended` will judge.

        Readings that reach back at least `_WINDOW` seconds are kept, in case the period is too
        short.
        """
        latest = self.read()
        alike = [each for each in self._readings if each.nodes.keys() == latest.nodes.keys()]
        recent = [each for each in alike if latest.clock - each.clock < _WINDOW]
        self._readings = [*alike[-len(recent) - 1 :], latest]

    def contended(self) -> list[Host]:
        """Return the hosts on which other programs took CPU time since `start`.

        The period must last at least `_WINDOW` seconds, so this may use an earlier reading, or
        sleep. If a host has more cores than ranks, other programs may use the spare cores without
        being reported.
        """
        time.sleep(max(0.0, self._readings[0].clock + _WINDOW - time.monotonic()))
        after, processes = self.read(), self._coordinator.setting.processes
        before = [r for r in self._readings if after.clock - r.clock >= _WINDOW][-1]
        nodes: dict[Host, list[int]] = defaultdict(list)
        for node in after.nodes:
            nodes[processes[node].host].append(node)

        def others(reading: CpuTimes, host: Host) -> float:
            """Return the CPU seconds that programs other than arb had used on `host`."""
            usages = [reading.nodes[node] for node in nodes[host]]
            busy = dict(core for usage in usages for core in usage.busy)
            own = sum(usage.own for usage in usages)
            coordinator = reading.coordinator if host == processes[0].host else 0.0
            return sum(busy.values()) - own - coordinator

        def is_contended(host: Host) -> bool:
            taken = (others(after, host) - others(before, host)) / (after.clock - before.clock)
            cores = len({core for node in nodes[host] for core, _ in after.nodes[node].busy})
            return taken - max(0, cores - len(nodes[host])) >= _NOTICEABLE

        return list(filter(is_contended, nodes))
