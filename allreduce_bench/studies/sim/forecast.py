"""Predict the result rows of one case (an algorithm at a size), with and without faults."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from allreduce_bench.bench.faults.culprits import names_of_ends
from allreduce_bench.bench.measure.cases import Case
from allreduce_bench.bench.results.details import Share
from allreduce_bench.bench.results.row import Row
from allreduce_bench.bench.trace.simulated import trace
from allreduce_bench.errors import Unsupported
from allreduce_bench.model.simulate import predict
from allreduce_bench.plan.replanning import WORTHWHILE, seconds_after_arrival
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.traffic import traffic
from allreduce_bench.studies.reliability import Trial
from allreduce_bench.studies.tracing import Tracer
from allreduce_bench.topology.graph import Link, Topology


@dataclass(frozen=True)
class Forecast:
    """A forecast predicts one case's row without faults, and after each draw of faults."""

    case: Case
    tracer: Tracer

    @cached_property
    def healthy(self) -> Row:
        """Return the case's row when there is no fault."""
        if self.case.order and not self.case.row.status:
            return self._replayed
        if not (planned := self.case.planned):
            return self.case.row
        try:
            return self._timed(
                replace(self.case.row, status="ok"), planned.plan, planned.request.topology
            )
        except Unsupported as refusal:
            return self.case.refused(str(refusal))

    @cached_property
    def _calls(self) -> list[tuple[Row, int]]:
        return [(Forecast(call, self.tracer).healthy, times) for call, times in self.case.calls]

    @property
    def _replayed(self) -> Row:
        """Return the row for a replay of an application's calls: the sum of their predictions."""
        if refused := next((row for row, _ in self._calls if row.status != "ok"), None):
            return self.case.refused(refused.note)
        totals: dict[str, Any] = {
            column: sum(getattr(row, column) * times for row, times in self._calls)
            for column in ("time_us", "bound_us", "steps", "sent_bytes")
        }
        return replace(self.case.row, status="ok", **totals).at(totals["time_us"])

    @property
    def shares(self) -> list[Share]:
        if not self.case.order or self.healthy.status != "ok":
            return []
        return self.case.shares([(row.time_us or 0) * times / 1e6 for row, times in self._calls])

    def after(self, trial: Trial, left: Topology) -> Row:
        """Return the row after the faults of `trial`. `left` is the topology that they leave."""
        if self.healthy.status != "ok":
            return replace(self.healthy, fault=trial.fault)
        if unseen := [fault.name for fault in trial.faults if fault.on_data]:
            note = f"a simulation carries no data to {unseen[0]}; use `arb run`"
            return replace(self.case.refused(note), fault=trial.fault)
        links = [fault.link for fault in trial.faults if fault.link]
        return replace(
            self._outcome(trial, left).noted(names_of_ends(links, self.case.request.topology)),
            fault=trial.fault,
            healthy_us=self.healthy.time_us,
            survivors=self.case.on(left).request.survivors,
            culprit=trial.culprit,
        )

    def _outcome(self, trial: Trial, left: Topology) -> Row:
        """Return the row for a call on `left`, the topology after the faults.

        The status is `ok` if the healthy plan still runs, and `masked` if only some of its
        redundant copies do. It is `recovered` if a new plan runs, because the old plan is broken or
        because the new plan is faster after a slow link or a late rank.
        """
        assert self.case.planned
        row, plan = replace(self.case.row, fault=trial.fault), self.case.planned.plan
        spared = (one for one, used in self._alternatives if self._spared(one, used, left))
        kept = replace(plan, schedules=tuple(one.schedules[0] for one in spared))
        case = self.case.on(left)
        if kept.schedules and not _gives_way(kept, case):
            row = row.noted(case.request.replanning_note)
            if len(kept.schedules) < len(plan.schedules):
                return self._timed(replace(row, status="masked"), kept, left)
            missed = [f.culprit for f in trial.faults if f.link and self._unused(f.link)]
            note = f"the schedule does not use {', '.join(missed)}" if missed else ""
            return self._timed(replace(row, status="ok").noted(note), plan, left)
        if not case.planned:
            return replace(case.row, status="wrong" if case.row.status == "wrong" else "failed")
        try:
            row = replace(case.row, status="recovered", fault=trial.fault)
            return self._timed(row, case.planned.plan, left)
        except Unsupported as refusal:
            return replace(case.refused(str(refusal)), status="failed")

    @cached_property
    def _alternatives(self) -> list[tuple[Plan, np.ndarray]]:
        """Return each copy of the plan as a plan of its own, with a mask of the links it uses."""
        assert self.case.planned
        whole, topology = self.case.planned.plan, self.case.request.topology
        plans = [replace(whole, schedules=(start,)) for start in whole.schedules]
        loads = (traffic(plan, topology, 1).link_bytes for plan in plans)
        return [(plan, load[::2] + load[1::2] > 0) for plan, load in zip(plans, loads)]

    def _spared(self, plan: Plan, used: np.ndarray, left: Topology) -> bool:
        """Return whether `plan`, which uses the links `used`, can still run unchanged on `left`."""
        if left.dead_nodes or not left.live_links[used].all():
            return False
        if left.crossbar and left.damaged:  # there a cut separates two ranks, but kills no link
            try:
                traffic(plan, left, 1)
            except Unsupported:
                return False
        return True

    def _unused(self, link: Link) -> bool:
        """Return whether the plan is known not to use `link`."""
        try:
            left = self.case.request.topology.without(links=[link])
        except Unsupported:  # too many nodes to route round a link, which a slow link does not need
            return False
        return all(self._spared(plan, used, left) for plan, used in self._alternatives)

    def _timed(self, row: Row, plan: Plan, topology: Topology) -> Row:
        """Return `row` with the plan's predicted time."""
        given, tracer = (plan, topology, self.case.request.itemsize), self.tracer
        if tracer.admits():
            prediction, timeline = trace(*given, max(1, tracer.room) if tracer.file else 0)
            tracer.add(row, timeline)
        else:
            prediction = predict(*given)
        case, groups = self.case.on(topology), self.case.request.groups
        if groups:
            ranks = topology.live_ranks
            row = row.noted(*groups.remarks(dict(zip(ranks.tolist(), prediction.finished[ranks]))))
        return replace(
            row.at(prediction.seconds * 1e6, case.request.survivors),
            bound_us=case.bound_us,
            steps=prediction.steps,
            sent_bytes=prediction.sent_bytes,
        )


def _gives_way(kept: Plan, case: Case) -> bool:
    """Return whether a slow link or a late rank makes `kept`, a plan that still runs, obsolete.

    `case` is planned on the topology after the faults. Its plan wins if it is faster. The result is
    also True if that plan fails its proof, so that the flaw is reported.
    """
    request = case.request
    if not request.tries_new_plans:
        return False
    if not (case.planned and case.planned.replanned):
        return bool(case.wrong)
    if not request.topology.damaged:  # then the planner has compared the same two plans
        return True
    before = seconds_after_arrival(kept, request.topology, request.itemsize)
    return case.planned.seconds_after_arrival < WORTHWHILE * before
