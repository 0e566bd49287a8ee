"""The policy of `--recover` and `--fault`: inject, diagnose what breaks, regroup and go on.

Diagnosis and recovery use only symptoms, and never the spec of an injected fault. A new plan for a
slow link or a late rank is likewise made from the measured rates and lateness.
"""

import contextlib
import os
import signal
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NoReturn

import numpy as np

from allreduce_bench.bench.cluster.control.workers import Trouble
from allreduce_bench.bench.faults.culprits import Diagnosis
from allreduce_bench.bench.faults.fault import Fault, Means
from allreduce_bench.bench.faults.injector import Injector
from allreduce_bench.bench.faults.losses import find_lossy_links
from allreduce_bench.bench.faults.wrapper import Injection
from allreduce_bench.bench.measure.contention import Meter
from allreduce_bench.bench.measure.coordinator import Coordinator
from allreduce_bench.bench.measure.detector import Detector
from allreduce_bench.bench.measure.policy import FaultPolicy, GaveUp
from allreduce_bench.bench.measure.series import Series
from allreduce_bench.bench.measure.slowness import LinkBaseline, Slowdown
from allreduce_bench.bench.results.row import Row
from allreduce_bench.schedule.traffic import uses
from allreduce_bench.topology.graph import Link
from allreduce_bench.units import format_time

_BLIND_RETRIES = 2  # how often a broken call is repeated if no new culprit is found
_TRIAL_CALLS = 3  # how many calls are timed to see whether a new plan really is faster
_STRAY = 200  # bytes that may cross a link even if no data does


class Recovery(FaultPolicy):
    """The policy that injects faults and recovers from them.

    It handles one case at a time, since each case must meet its faults from a healthy start.
    """

    checks_every_call = True
    least_warmup = 3

    def __init__(
        self, coordinator: Coordinator, detector: Detector, faults: Sequence[Fault]
    ) -> None:
        super().__init__(coordinator, detector)
        means = Means(coordinator.pids, coordinator.fabric, coordinator.setting.seed)
        self._injector = Injector(faults, means, coordinator.setting.seed)
        coordinator.workers.on_strike = self._injector.strike
        self._began, self._noticed, self._blind = time.monotonic(), 0.0, 0
        self._detect_ms = self._recover_ms = 0.0
        self._slowdown = Slowdown()
        self._planned_for = Diagnosis()  # the slow links and late ranks that `replan` has seen

    def begin(self) -> None:
        self._baseline = LinkBaseline(self.coordinator)

    def injection(self) -> Injection:
        coordinator = self.coordinator
        return self._injector.for_nodes(coordinator.ranks, coordinator.topology.dead_nodes)

    def strikes(self, call: int) -> bool:
        return self._injector.schedule(call, self._baseline.seconds_per_byte)

    def strikes_after(self, calls: int) -> bool:
        return any(fault.at >= calls for fault in self._injector.faults)

    @contextlib.contextmanager
    def calling(self, series: Series) -> Iterator[None]:
        self._began = time.monotonic()
        self._injector.begin()
        yield
        self._injector.end(series.case.size)
        if self._noticed:
            series.status, series.disturbed = "recovered", True
            self._recover_ms += _ms_since(self._noticed)
            self._noticed = 0.0
            self._blind = 0
            self.recoveries += 1

    def survive(self, trouble: Trouble, affected: Sequence[Series]) -> None:
        """Diagnose a broken call and remove the culprits. Raise GaveUp if the case cannot go on."""
        (series,), coordinator = affected, self.coordinator
        coordinator.broken = True
        found = self.detector.diagnose()
        if not self._noticed:
            self._detect_ms = _ms_since(max(self._began, self._injector.struck_at or 0))
            self._noticed = time.monotonic()
        if found & series.found == found:
            series.notes.append(f"a call broke with no new culprit to be found: {trouble}")
            self._blind += 1
        series.found |= found
        if self._blind > _BLIND_RETRIES:
            _end(series, "failed", "repeating it did not help")
        # A rank that was only made to play dead must be there for the next case. If a rank is
        # really lost during such an imitation, the next launch's roll call finds that out.
        coordinator.lose(found, lasting=not self._injector.is_imitating)
        if found.divided:
            _end(series, "failed", "")
        for node in {*found.nodes} & {*coordinator.pids} & {*coordinator.workers.connected}:
            with contextlib.suppress(ProcessLookupError):  # a frozen rank must not wake up later
                os.kill(coordinator.pids[node], signal.SIGKILL)
            coordinator.workers.drop(node)
        if len(parts := coordinator.topology.parts()) != 1:
            listed = " | ".join(",".join(map(str, part)) for part in parts)
            _end(
                series,
                "failed",
                f"the ranks are partitioned: {listed}" if parts else "no rank is left",
            )

    def regroup(self, affected: Sequence[Series]) -> None:
        """Abort the broken group, plan the case again for the survivors, and connect them."""
        (series,), coordinator = affected, self.coordinator
        coordinator.abort()
        if coordinator.fabric:  # before the new group connects over these routes
            coordinator.fabric.reroute(coordinator.topology)
        case = series.case.on(coordinator.topology)
        if case.row.status:
            _end(series, "wrong" if case.row.status == "wrong" else "failed", case.row.note)
        series.case, series.wall = case, 0.0
        coordinator.connect()

    def give_up(self, trouble: Trouble, affected: Sequence[Series]) -> NoReturn:
        self._fail(trouble, affected)
        raise GaveUp

    def copy_stalled(self, series: Series) -> None:
        """Look for a dead link that explains why a redundant copy has stalled.

        No rank is blamed here. The call has ended on all ranks, so one that answers too late is
        more likely waiting for a core. A rank that is really gone breaks the next call.
        """
        self._blame_links(series, Diagnosis(links=self.detector.confirmed().links))
        if series.status == "ok":
            series.notes.append("a copy fell behind, and ran in only some of the calls")

    def conclude(self, series: Series, busy: Meter | None) -> None:
        if (found := self.detector.confirmed()).gone:  # a probe would only wait for them
            raise Trouble("a rank did not answer after the last call")
        self._blame_links(series, found)
        series.found |= find_lossy_links(self.coordinator)
        slow = self._baseline.find_slow_links(self.injection(), series.found.links.keys(), busy)
        series.found = slow | series.found
        series.notes += [
            f"link {a}-{b} seems slow, but the machine was too busy to be sure"
            for a, b in self._baseline.doubtful
        ]

    def suspects_slowness(self, series: Series) -> bool:
        usual = statistics.median(series.warm_us[1:] or series.warm_us) / 1e6
        return self._slowdown.has_lasted(series.call, usual)

    def replan(self, series: Series, call: Callable[[], float]) -> bool:
        """Plan the case for the measured rates and lateness. Return whether its plan has changed.

        The cost model proposes a plan, which is kept if three trial calls show that it is faster.
        `call` makes one call of the case and returns its seconds.
        """
        measured = Diagnosis(slow=series.found.slow, late=series.found.late)
        if measured == self._planned_for:
            return False
        self._planned_for, noticed = measured, time.monotonic()
        coordinator, old = self.coordinator, series.case
        unmeasured = coordinator.topology
        topology = measured.slowing(unmeasured)
        new = old.on(topology)
        if new.wrong:
            series.case = new
            _end(series, "wrong", new.row.note)
        if new.row.status or (new.planned and not new.planned.helpers <= {*coordinator.nodes}):
            return False
        coordinator.topology, series.case = topology, new
        if not any(case.planned and case.planned.replanned for case in (old, new)):
            return False  # the plan is the same, and only the row's bound has changed

        before, recoveries = float(np.median(series.recent.max(axis=1))), self.recoveries
        after = statistics.median(call() for _ in range(_TRIAL_CALLS) if series.alive)
        if not series.alive:
            return False
        if after >= before and self.recoveries == recoveries:
            coordinator.topology, series.case = unmeasured, old
            series.notes.append(f"a new plan took {format_time(after)}, so the old plan was kept")
            return False
        series.notes.append(f"planned again, as the old plan took {format_time(before)}")
        if (struck_at := self._injector.struck_at) and not self._detect_ms:
            self._detect_ms = (noticed - struck_at) * 1e3
        self._noticed = noticed  # so the next call completes the recovery
        self._slowdown = Slowdown(after)
        return True

    def _blame_links(self, series: Series, found: Diagnosis) -> None:
        """Record `found`, and mark the case as `masked` if a redundant copy hid a dead link.

        A dead link counts as hidden if the plan has copies and uses the link, yet no call broke.
        """
        series.found |= found
        masked = series.copies > 1 and any(self._uses(series, link) for link in found.links)
        if masked and series.status == "ok":
            series.status = "masked"
            self._detect_ms = _ms_since(self._injector.struck_at or time.monotonic())

    def row(self, series: Series) -> Row:
        """Return the case's row, with the columns and notes about faults filled in."""
        injector, case = self._injector, series.case
        notes = [case.row.note, *injector.excuses()]
        if missed := ", ".join(map(str, injector.missed)):
            empty = not case.size and any(fault.on_data for fault in injector.missed)
            hint = "; a size of 0 has no data" if empty else "; check at= and --iters"
            if series.alive:
                notes.append(f"never applied: {missed}{hint}")
                series.status = "failed"
            else:
                notes.append(f"never applied: {missed}")
        if series.status == "ok":
            idle = (f for f in injector.faults if f.link and not self._uses(series, f.link))
            notes += [f"{case.row.algo} does not use {fault.culprit}" for fault in idle]
            struck = (f for f in injector.faults if f.on_data and injector.has_struck(f))
            notes += [f"no result depends on the data that {fault} changed" for fault in struck]
        eventful = injector.faults or series.found or series.disturbed
        return replace(
            super().row(series),
            note="; ".join(filter(None, notes)),
            injection=injector.injection,
            healthy_us=series.healthy_us if eventful else None,
            survivors=case.on(self.coordinator.topology).request.survivors,
            detect_ms=self._detect_ms or None,
            recover_ms=self._recover_ms or None,
        )

    def _uses(self, series: Series, link: Link) -> bool:
        """Return whether the case sends data over `link`. If that is unknown, return True."""
        topology = self.coordinator.topology
        if planned := series.case.planned:
            return any(uses(part.plan, topology, link) for part in planned.parts)
        if series.link_bytes is None or topology.crossbar:
            return True
        counted = series.link_bytes.reshape(-1, 2)[topology.link_index(*link)]
        return bool(counted.max() > min(series.case.size, _STRAY))


def _end(series: Series, status: str, note: str) -> NoReturn:
    series.end(status, note)
    raise GaveUp


def _ms_since(moment: float) -> float:
    return (time.monotonic() - moment) * 1e3
