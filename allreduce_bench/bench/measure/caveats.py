"""Notes that warn when a row's time may be due to the machine, and not to the algorithm."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from allreduce_bench.bench.cluster.fabric.relay import Lag
from allreduce_bench.bench.measure.coordinator import Coordinator
from allreduce_bench.bench.measure.series import Series
from allreduce_bench.model.emulation import FabricCosts
from allreduce_bench.model.simulate import simulate
from allreduce_bench.runtime.hosts import Host
from allreduce_bench.schedule.traffic import link_seconds
from allreduce_bench.topology.graph import Costs
from allreduce_bench.units import format_time

_REMEDY = "use larger sizes or a lower --emulate rate"
CPU_BOUND = f"the CPU limits this case: the cores were busy, and the links mostly idle; {_REMEDY}"
NOT_LINK_BOUND = f"the links' rates explain under half of this time; {_REMEDY}"
BEATS_LINKS = (
    "this is faster than real links of this rate, because an idle emulated link passes its first "
    "frame at once; use larger sizes"
)
_SHORT_CALL = 100_000  # bytes on the busiest link; beyond this, one frame gains under 10%
_BUSY = 0.7  # the cores count as busy above this share of their time
BEHIND = "the fabric's relay could not keep up"
_LATE = 0.1  # the relay counts as behind if more than this share of the frames is late


def of(series: Series, coordinator: Coordinator, contended: Sequence[Host]) -> Iterator[str]:
    """Yield the notes that warn that the machine may have distorted the time of one case.

    `contended` lists the hosts on which other programs took CPU time.
    """
    if contended:
        yield (
            f"other programs took CPU time on {', '.join(host.name for host in contended[:4])}, so "
            "the time may be off by more than its interval; stop them, or pool launches with --runs"
        )
    yield from behind(series.lag)
    if not coordinator.fabric or series.disturbed:
        return
    if _beats_its_links(series, coordinator):
        yield BEATS_LINKS
    elif not _is_link_bound(series, coordinator):
        setting = coordinator.setting
        available = sum(turn.wall for turn in series.turns) * setting.processes[0].host.cores
        # A library that polls keeps the cores busy whatever it is waiting for.
        busy = not setting.backend.spins and sum(t.cpu for t in series.turns) > _BUSY * available
        yield CPU_BOUND if busy else NOT_LINK_BOUND


def behind(lag: Lag) -> Iterator[str]:
    """Yield a warning if the emulated network dropped frames or delivered many of them late.

    `lag` holds the counters of the relay, the thread that delays and forwards the frames.
    """
    found = []
    if lag.spilled:
        found.append(f"dropped {lag.spilled:,} frames because its buffers were full")
    if lag.late > _LATE * lag.frames:
        mean = format_time(lag.lateness / lag.late)
        found.append(f"held {lag.late / lag.frames:.0%} of the frames {mean} too long on average")
    if found:
        yield f"{BEHIND}: it {' and '.join(found)}; use fewer ranks or a lower --emulate rate"


def _beats_its_links(series: Series, coordinator: Coordinator) -> bool:
    """Return whether a short call was over 10% quicker than its busiest link's rate allows."""
    assert series.link_bytes is not None
    if not series.case.size or series.link_bytes.max(initial=0) > _SHORT_CALL:
        return False
    least = link_seconds(series.link_bytes, coordinator.topology).max(initial=0)
    return bool(np.median(series.recent.max(axis=1)) < 0.9 * least)


def _is_link_bound(series: Series, coordinator: Coordinator) -> bool:
    """Return whether the emulated links' rates and delays explain at least half of the time.

    The case is simulated with free CPUs, so time in which its schedule leaves a link idle while it
    waits for another link counts as explained.
    """
    topology, case = coordinator.topology, series.case
    half = float(np.median(series.recent.max(axis=1))) / 2
    assert series.link_bytes is not None
    if not case.size or half <= link_seconds(series.link_bytes, topology).max(initial=0):
        return True
    costs, free = topology.costs, topology.with_costs(Costs(0.0, 0.0))
    if isinstance(costs, FabricCosts) and any(costs.delays):
        if not case.plans:  # nobody knows how many trips the library's own call makes
            return True
        free = topology.with_costs(replace(costs, latency=costs.delays.latency, overhead=0.0))
    plans = [(planned.as_cut, times) for planned, times in case.plans]
    return half <= sum(simulate(p.plan, free, p.itemsize) * p.parts[0].passes * n for p, n in plans)
