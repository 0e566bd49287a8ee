"""Run one case call by call: validate each, diagnose what goes wrong, recover and go on.

Only the injector knows the faults. What is done about them follows from symptoms alone.
"""

import contextlib
import itertools
import os
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from allreduce_bench.control.workers import Trouble
from allreduce_bench.faults.diagnosis import Diagnosis, late_rank
from allreduce_bench.faults.injector import Injector
from allreduce_bench.faults.spec import Fault
from allreduce_bench.faults.wrapper import Orders
from allreduce_bench.measure.cases import Case
from allreduce_bench.measure.contest import checked_patterns
from allreduce_bench.measure.coordinator import Coordinator, Timing
from allreduce_bench.measure.detector import Detector
from allreduce_bench.measure.sampling import Block, Result, enough, slowest_us
from allreduce_bench.measure.slowness import Yardstick
from allreduce_bench.results.statistics import MIN_FOR_INTERVAL
from allreduce_bench.schedule.traffic import batches
from allreduce_bench.topology.graph import Link, Topology

_WARMUP = 3
_BLIND_RETRIES = 2  # of a call that breaks with no new culprit to be found
_RECONNECT = 10.0


class _Over(Exception):
    """The case ends here, with this status and note."""


class Guarded:
    def __init__(
        self,
        coordinator: Coordinator,
        replan: Callable[[Topology], Case],
        case: Case,
        faults: Sequence[Fault],
        tick: Callable[[], None],
    ) -> None:
        self._coordinator, self._replan, self._tick = coordinator, replan, tick
        self._setting, self._detector, self._faults = (
            coordinator.setting,
            Detector(coordinator),
            faults,
        )
        self._case = replan(coordinator.topology) if coordinator.topology.damaged else case
        self._injector = Injector(
            faults, coordinator.pids, coordinator.fabric, case.size, self._setting.seed
        )
        coordinator.workers.on_strike = self._injector.strike
        self._found = Diagnosis()
        self._status, self._max_error = "ok", 0.0
        self._blocks: list[Block] = []
        self._warm: list[Timing] = []
        self._since = 0  # the first block after the last strike or recovery
        self._wall = 0.0
        self._detect_ms = self._recover_ms = 0.0
        self._link_bytes = self._case.link_bytes

    def run(self) -> Result:
        note = ""
        try:
            if self._case.row.status:
                raise _Over("unsupported", self._case.row.note)
            yardstick = Yardstick(self._coordinator, lambda: self._orders(probing=True))
            self._start()
            self._iterate(yardstick.seconds_per_byte)
            self._look_for_dead_links()
            self._look_for_slowness(yardstick)
        except _Over as over:
            self._status, note = over.args
        except Trouble as trouble:  # outside the calls, where there is nothing to repeat
            self._coordinator.broken = True
            self._found |= self._detector.diagnose()
            self._status, note = "failed", "" if self._found else str(trouble)
        return self._result(note)

    # The calls

    def _start(self) -> None:
        self._load()
        fabric, warmup = self._coordinator.fabric, self._setting.warmup
        before = fabric.counters() if fabric else None
        for pattern in checked_patterns(self._setting, self._case):
            self._coordinator.fill(pattern)
            self._warm.append(self._call())
        if fabric and before is not None and self._link_bytes is None:
            self._link_bytes = _payload(fabric.counters() - before, self._case.size)
        self._warm += [self._call() for _ in range(_WARMUP if warmup is None else warmup)]

    def _load(self) -> None:
        coordinator = self._coordinator
        coordinator.allocate(self._case.size)
        if refusals := coordinator.prepare([self._case], self._orders()):
            raise _Over("unsupported", refusals[0])
        coordinator.fill(checked_patterns(self._setting, self._case)[-1])

    def _orders(self, probing: bool = False) -> dict[int, Orders]:
        return self._injector.orders(self._coordinator.nodes, self._coordinator.topology, probing)

    def _iterate(self, seconds_per_byte: float) -> None:
        last = max((fault.at for fault in self._faults), default=-1)
        iters, began = self._setting.iters, time.monotonic()
        for iteration in range(iters) if iters else itertools.count():
            recent = slowest_us(self._blocks[self._since :])
            if not iters and iteration > last and enough(recent, time.monotonic() - began):
                break
            if strikes := self._injector.schedule(iteration, seconds_per_byte):
                self._load()
                self._injector.begin()
            disturbed = self._recover_ms
            timing = self._call()
            struck = strikes or disturbed != self._recover_ms
            phase = "struck" if struck else "after" if self._since else "healthy"
            self._blocks.append(Block(phase, self._coordinator.ranks, timing.seconds))
            if struck:
                self._since, began = len(self._blocks), time.monotonic()
            if timing.stalled and self._status == "ok":
                self._look_for_dead_links()

    def _call(self) -> Timing:
        """One validated call, repeated from intact inputs until it finishes."""
        coordinator, began, noticed, blind = self._coordinator, time.monotonic(), None, 0
        while True:
            try:
                if noticed:
                    self._regroup()
                timing = coordinator.time(0, self._case, self._wall or coordinator.first_call())
                if noticed:
                    self._status = "recovered"
                    self._recover_ms += self._ms_since(noticed)
                verdict = coordinator.verify(self._case)
                break
            except Trouble as trouble:
                coordinator.broken = True
                found, known = self._detector.diagnose(), self._found
                if not noticed:
                    self._detect_ms = self._ms_since(max(began, self._injector.struck_at or 0))
                    noticed = time.monotonic()
                blind += (
                    found.nodes.keys() <= known.nodes.keys()
                    and found.links.keys() <= known.links.keys()
                )
                if blind > _BLIND_RETRIES:
                    raise _Over("failed", f"{trouble}, and no further culprit shows") from None
                self._exclude(found)
        self._wall = timing.wall
        self._max_error = max(self._max_error, verdict.max_error)
        self._tick()
        if verdict.problem:
            self._found |= Diagnosis(dict.fromkeys(verdict.culprits, "holds a wrong result"))
            raise _Over("wrong", verdict.problem)
        return timing

    # Recovery

    def _exclude(self, found: Diagnosis) -> None:
        coordinator = self._coordinator
        self._found |= found
        # A pair that is stuck on a message need not be neighbours; a new group may cure it.
        links = [link for link in found.links if coordinator.topology.has_link(*link)]
        coordinator.topology = coordinator.topology.without(found.nodes, links)
        for node in (
            found.nodes.keys() & coordinator.pids.keys() & set(coordinator.workers.connected)
        ):
            with contextlib.suppress(ProcessLookupError):  # lest it thaw among the survivors
                os.kill(coordinator.pids[node], signal.SIGKILL)
            coordinator.workers.drop(node)
        parts = coordinator.topology.parts()
        if len(parts) != 1:
            listed = " | ".join(",".join(map(str, part)) for part in parts)
            raise _Over(
                "failed", f"the ranks are partitioned: {listed}" if parts else "no rank is left"
            )

    def _regroup(self) -> None:
        coordinator = self._coordinator
        coordinator.workers.send("abort", {node: {} for node in coordinator.workers.connected})
        if coordinator.fabric:  # before the new group connects over these routes
            coordinator.fabric.reroute(coordinator.topology)
        case = self._replan(coordinator.topology)
        if case.row.status:
            raise _Over("failed", case.row.note)
        self._case, self._wall = case, 0.0
        coordinator.connect(_RECONNECT)
        self._load()

    # Faults that break no call

    def _look_for_dead_links(self) -> None:
        """A dead link that the plan uses, and that broke no call, has been masked by a copy."""
        found = self._detector.diagnose()
        self._found |= found
        if self._status == "ok" and self._case.copies > 1 and any(map(self._uses, found.links)):
            self._status, self._coordinator.broken = "masked", True  # that copy is stuck for good
            self._detect_ms = self._ms_since(self._injector.struck_at or time.monotonic())

    def _look_for_slowness(self, yardstick: Yardstick) -> None:
        recent = [block.seconds for block in self._blocks[self._since :][-2 * MIN_FOR_INTERVAL :]]
        if recent and (self._found or self._status != "ok"):  # the first calls are no measure now
            self._found |= late_rank(np.concatenate(recent), self._coordinator.ranks)
        elif recent:
            first = [timing.seconds for timing in self._warm[1:] or self._warm]
            self._found |= yardstick.explain(np.concatenate(first), np.concatenate(recent))

    # The row

    def _result(self, note: str) -> Result:
        coordinator, injector, status = self._coordinator, self._injector, self._status
        notes = [self._found.explain(coordinator.topology, coordinator.places), note]
        if status == "unsupported":
            return Result(self._case.refused(note).row)
        missed = [str(fault) for fault in self._faults if fault not in injector.applied]
        if missed and status not in ("failed", "wrong"):
            status = "failed"
            notes.append(f"never applied: {', '.join(missed)}; check at= and --iters")
        if status == "ok":
            idle = [f.culprit for f in self._faults if f.link and not self._uses(f.link)]
            notes += [f"{self._case.spec} does not use {link}" for link in idle]
        healthy = slowest_us([block for block in self._blocks if block.phase == "healthy"])
        healthy = healthy or [float(t.slowest[0] * 1e6) for t in self._warm[1:]]
        eventful = bool(self._faults or self._found or self._since)
        row = replace(
            self._case.row,
            status=status,
            note="; ".join(filter(None, notes)),
            max_error=self._max_error,
            injection=injector.injection if self._faults else "",
            healthy_us=float(np.median(healthy)) if healthy and eventful else None,
            survivors=len(coordinator.ranks),
            culprit=self._found.culprit(coordinator.topology),
            detect_ms=self._detect_ms or None,
            recover_ms=self._recover_ms or None,
        )
        timed = self._blocks[self._since :] or self._blocks[-1:]
        return Result(row, self._blocks, [] if status in ("failed", "wrong") else slowest_us(timed))

    def _uses(self, link: Link) -> bool:
        topology = self._coordinator.topology
        if topology.kind == "full":  # where a link is the path between two ranks
            schedules = (start() for part in self._case.parts for start in part.plan.schedules)
            sent = (batch for schedule in schedules for batch in batches(schedule))
            return any((np.isin(b.src, link) & np.isin(b.dst, link)).any() for b in sent)
        index = int(topology.link_index(*link))
        return self._link_bytes is None or bool(self._link_bytes[2 * index : 2 * index + 2].any())

    @staticmethod
    def _ms_since(moment: float) -> float:
        return (time.monotonic() - moment) * 1e3


def _payload(counted: np.ndarray, size: int) -> np.ndarray:
    """Counted bytes, less the links that carried nothing but a stray packet."""
    return counted * (counted > min(size, 200))
