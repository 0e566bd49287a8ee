"""One simulated case: its row when all is well, and its row after faults."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from allreduce_bench.commands.reliability import Trial
from allreduce_bench.elements import ITEMSIZE
from allreduce_bench.errors import Unsupported
from allreduce_bench.model.simulate import predict
from allreduce_bench.results.row import Row, bandwidths
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.traffic import traffic
from allreduce_bench.topology.graph import Topology


@dataclass(frozen=True)
class Forecast:
    """`blank` has the case's own columns. `planner` plans it on a topology, or refuses."""

    blank: Row
    topology: Topology
    planner: Callable[[Topology], Plan]

    @cached_property
    def healthy(self) -> Row:
        try:
            return self._timed(replace(self.blank, status="ok"), self._plan, self.topology)
        except Unsupported as refusal:
            return replace(self.blank, status="unsupported", note=str(refusal))

    def after(self, trial: Trial, left: Topology) -> Row:
        """The row once `trial` has struck and left `left` of the topology."""
        if self.healthy.status == "unsupported":
            return replace(self.healthy, fault=trial.fault)
        row = replace(self.blank, fault=trial.fault)
        if any(fault.kind == "corrupt" for fault in trial.faults):
            note = "a simulation carries no data to corrupt; use `arb run`"
            return replace(row, status="unsupported", note=note)
        row = replace(
            row,
            healthy_us=self.healthy.time_us,
            survivors=len(left.live_ranks),
            culprit=trial.culprit,
        )
        late = {f.rank: f.time for f in trial.faults if f.kind == "delay" and f.rank is not None}
        spared = (one for one, used in self._alternatives if self._spared(one, used, left))
        intact = tuple(one.schedules[0] for one in spared)
        if len(intact) == len(self._plan.schedules):
            missed = [f.culprit for f in trial.faults if f.link and self._unused(f.link)]
            note = f"the schedule does not use {', '.join(missed)}" if missed else ""
            return self._timed(replace(row, status="ok", note=note), self._plan, left, late)
        if intact:
            plan = replace(self._plan, schedules=intact)
            return self._timed(replace(row, status="masked"), plan, left, late)
        try:
            return self._timed(replace(row, status="recovered"), self.planner(left), left, late)
        except Unsupported as refusal:
            return replace(row, status="failed", note=str(refusal))

    @cached_property
    def _plan(self) -> Plan:
        return self.planner(self.topology)

    @cached_property
    def _alternatives(self) -> list[tuple[Plan, np.ndarray]]:
        """Each alternative as a plan of its own, and which links it uses."""
        plans = [replace(self._plan, schedules=(start,)) for start in self._plan.schedules]
        loads = (traffic(plan, self.topology, 1).link_bytes for plan in plans)
        return [(plan, load[::2] + load[1::2] > 0) for plan, load in zip(plans, loads)]

    def _spared(self, plan: Plan, used: np.ndarray, left: Topology) -> bool:
        """Whether `plan`, which uses the links `used`, can run as it did."""
        if left.dead_nodes or not left.live_links[used].all():
            return False
        if left.kind == "full" and left.damaged:  # a cut there parts a pair and kills no link
            try:
                traffic(plan, left, 1)
            except Unsupported:
                return False
        return True

    def _unused(self, link: tuple[int, int]) -> bool:
        left = self.topology.without(links=[link])
        return all(self._spared(plan, used, left) for plan, used in self._alternatives)

    def _timed(
        self, row: Row, plan: Plan, topology: Topology, late: Mapping[int, float] = {}
    ) -> Row:
        size = row.bytes or 0
        prediction = predict(plan, topology, ITEMSIZE[row.dtype], late)
        time_us = prediction.seconds * 1e6
        algbw, busbw = bandwidths(size, time_us, len(topology.live_ranks))
        return replace(
            row,
            plan=plan.name,
            time_us=time_us,
            algbw_gbs=algbw,
            busbw_gbs=busbw,
            bound_us=topology.bound(size) * 1e6,
            steps=prediction.steps,
            sent_bytes=prediction.sent_bytes,
        )
