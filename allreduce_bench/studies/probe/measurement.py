"""This module runs `arb topo --probe`.

It times pairs of real ranks, finds what is slow, and fits a topology to the measurements.
"""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import NamedTuple

from allreduce_bench.bench.cluster.control.workers import Trouble
from allreduce_bench.bench.launch.allocation import Allocation
from allreduce_bench.bench.measure import pairs
from allreduce_bench.bench.measure.coordinator import Coordinator
from allreduce_bench.bench.measure.detector import Detector
from allreduce_bench.bench.measure.patterns import BURST
from allreduce_bench.bench.measure.setting import Setting
from allreduce_bench.bench.results.outputs import require_safe_outputs
from allreduce_bench.errors import ArbError, InputError
from allreduce_bench.studies.options import Options, Point
from allreduce_bench.studies.probe.analysis import (
    CONFIRMATIONS,
    Limits,
    ProbeFindings,
    Reading,
    Readings,
    investigate,
)
from allreduce_bench.studies.probe.fit import Fit, fit
from allreduce_bench.studies.probe.rounds import Pair, plan_rounds
from allreduce_bench.studies.settings import Resolved, resolve
from allreduce_bench.topology.graph import Link

MEASUREMENTS = 3 * (1 + CONFIRMATIONS)  # at most: three figures, and again for the suspects
_SMALL = 8  # bytes
_BULK = {"cpu": 4 << 20, "cuda": 64 << 20}


class _Sampling(NamedTuple):
    samples: int
    calls: int  # in each sample


@dataclass(frozen=True)
class Probe:
    setting: Setting
    library: str
    rounds: int
    size: int  # of the message that bandwidth is taken from
    limits: Limits
    findings: ProbeFindings
    fit: Fit
    notes: tuple[str, ...]

    @property
    def source(self) -> str:
        rate = self.setting.rate_mbit
        return f"emulated at {rate:g} Mbit/s" if rate else "measured"

    @property
    def hosts(self) -> dict[int, str]:
        return self.setting.host_names


def _require_writable(path: Path | None) -> None:
    """Raise InputError if `path` cannot be written. None stands for a file in the current folder.

    This is called before the probe starts, so that no time is wasted on measuring.
    """
    folder = path.parent if path else Path()
    if not os.access(path if path and path.exists() else folder, os.W_OK) or not folder.is_dir():
        raise InputError(f"cannot write {path or 'to this folder'}; give --save another place")


def probe(
    options: Options, allocation: Allocation, save: Path | None, progress: Callable[..., None]
) -> Probe:
    """Launch the ranks, time their pairs, and fit a topology to the readings.

    `save` is the file to which the caller will write that topology. It is checked before any work.
    """
    _require_writable(save)
    require_safe_outputs({"--save": save}, options.input_files)
    resolved = _resolve(options, allocation)
    setting = resolved.setting
    topology, size, limits = setting.topology, _bulk_size(setting), _limits(setting)
    hosts = [process.group for process in setting.processes[: topology.ranks]]
    planned = plan_rounds(topology, hosts, options.seed)
    with allocation.launch(setting) as coordinator:
        detector = Detector(coordinator)
        try:
            findings = investigate(
                topology, planned, partial(_read, coordinator, size, progress), limits
            )
        except Trouble as trouble:
            coordinator.broken = True
            raise ArbError(detector.explain(trouble)[1]) from None
    fitted = fit(topology, findings)
    done = Probe(
        setting, coordinator.library, len(planned), size, limits, findings, fitted, resolved.notes
    )
    described = replace(fitted.topology, notes=tuple(_origin(done, resolved.enforced)))
    return replace(done, fit=replace(fitted, topology=described))


def _origin(done: Probe, enforced: bool) -> Iterator[str]:
    """Yield the notes for the saved topology file, which say how its figures were measured."""
    setting = done.setting
    yield f"Probed on {date.today()}, {done.source}, with {done.library} on {setting.device}."
    yield "`reduce` and `hop` were not measured."
    if done.fit.unmeasured:
        yield f"Links that limit no pair of ranks keep their ratings: {done.fit.unmeasured}."
    if not enforced:
        yield "Topology not enforced, so all ranks talked directly."


def _resolve(options: Options, allocation: Allocation) -> Resolved:
    given, *others = options.points
    if others:
        raise InputError("--probe measures one setting at a time; give each flag one value")
    point = Point(given.topo, given.ranks, given.backend, given.device, emulate=given.emulate)
    found = resolve(point, replace(options, recover=False, no_graphs=True), allocation)
    if found.setting.topology.ranks < 2:
        raise InputError("--probe times pairs of ranks; use 2 ranks or more")
    return found


def _bulk_size(setting: Setting) -> int:
    """Return the size, in bytes, of the message that measures bandwidth.

    On a real network the size depends only on the device. On the emulated network it is a power of
    two that takes about 40 ms on the fastest link, which is far longer than a burst of the rate
    limiter. It is smaller if the slowest link would need over 200 ms. It is at least 128 KiB, and
    at most the size for a real network.
    """
    size, rates = _BULK[setting.device], setting.topology.bandwidth
    if setting.rate_mbit:
        fitting = min(0.04 * rates.max(), 0.2 * rates.min(), size)
        return 1 << max(17, round(math.log2(fitting)))
    return size


def _limits(setting: Setting) -> Limits:
    """Return how much slower than the median a pair of ranks must be to be reported as slow.

    By default the limit on bandwidth is strict between hosts, and loose within a host. It is strict
    everywhere if the links have known rates (emulated links, or rated links between GPUs).
    Otherwise it is loose everywhere if all ranks are on one machine. Delay is not judged if the
    ranks are oversubscribed.
    """
    limits = Limits(delay=math.inf) if setting.oversubscribed else Limits()
    if setting.rate_mbit or (setting.device == "cuda" and setting.topology.rated):
        return replace(limits, inside=limits.across)
    if len({process.host for process in setting.processes}) == 1:
        return replace(limits, across=limits.inside)
    return limits


def _read(
    coordinator: Coordinator, size: int, progress: Callable[..., None], planned: list[list[Pair]]
) -> Readings:
    """Measure the latency, cost per message and bandwidth of each pair in these rounds."""
    setting, schedule = coordinator.setting, [[pair.ranks for pair in each] for each in planned]

    def best(what: str, size: int, burst: bool, *ways: _Sampling) -> dict[Link, float]:
        progress(f"{what} of {sum(map(len, schedule)):,} pairs")
        times = [
            pairs.time_pairs(coordinator, schedule, size, way.samples, burst, way.calls)
            for way in ways
        ]
        progress(finished=1)
        return {ends: min(each[ends] for each in times) for ends in times[0]}

    # Time in two ways, and keep the faster. A single call is seldom interrupted by another process.
    # With 16 calls in a row, it matters less that the ranks leave the barrier at different times.
    ways = [_Sampling(12, 1)] if setting.oversubscribed else [_Sampling(24, 1), _Sampling(4, 16)]
    small = best("latency", _SMALL, False, *ways)
    burst = best("message cost", 2 * BURST * _SMALL, True, *ways)
    bulk = best("bandwidth", size, False, _Sampling(2 if coordinator.fabric else 8, 1))

    def reading(ends: Link) -> Reading:
        delay, each = small[ends] / 2, (burst[ends] - small[ends]) / (BURST - 1)
        # A delay that is most of the long message's time is noise, which must not raise the rate.
        moving = max(bulk[ends] / 2 - delay, bulk[ends] / 4)
        return Reading(delay, min(max(each, 0.0), delay), size / moving)

    return {pair: reading(pair.ranks) for together in planned for pair in together}
