"""The one planner: from a request to a plan that is proved as far as the request needs."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from allreduce_bench.elements import FLOATS, IDEMPOTENT, ITEMSIZE
from allreduce_bench.plan.registry import Registry
from allreduce_bench.results.row import Row
from allreduce_bench.runtime import shm
from allreduce_bench.runtime.backend import Backend
from allreduce_bench.schedule.checker import Demands, Race, ScheduleError, check
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.replay import TooLarge
from allreduce_bench.schedule.traffic import Traffic, traffic
from allreduce_bench.specs import Spec
from allreduce_bench.topology.graph import Costs, Topology
from allreduce_bench.vendors.library import Library


@dataclass(frozen=True)
class Target:
    """What will run a plan. With no backend, nothing will."""

    backend: type[Backend] | None = None
    transport: str = ""
    device: str = ""
    mode: str = ""
    one_host: bool = False
    oversubscribed: bool = False
    library: Library | None = None

    def costed(self, topology: Topology) -> Topology:
        """With the backend's own costs, where the user gave none."""
        if self.backend and self.transport == "p2p" and topology.costs == Costs():
            return topology.with_costs(self.backend.costs)
        return topology


@dataclass(frozen=True)
class Request:
    spec: Spec
    topology: Topology  # whose live ranks are the members
    count: int
    dtype: str
    op: str = "sum"
    target: Target = Target()
    audit: bool = False  # prove built-in algorithms too, and fit for any backend
    seed: int = 0

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    def demands(self, plan: Plan) -> Demands:
        rounds = self.dtype in FLOATS and self.op not in IDEMPOTENT
        tags = self.target.backend is None or self.target.backend.tags
        return Demands(
            once=self.op not in IDEMPOTENT,
            one_order=rounds and (self.audit or len(plan.schedules) == 1),  # copies differ anyway
            lanes_apart=tags,  # without tags, lanes advance together
            no_wait_cycle=self.audit or not tags,
            copies_apart=self.audit,
        )


class Part(NamedTuple):
    """A plan for `length` elements, run over `passes` successive spans of that length."""

    plan: Plan
    length: int
    passes: int = 1


class WrongPlan(ScheduleError):
    def __init__(self, reason: str, plan: Plan) -> None:
        super().__init__(reason)
        self.plan = plan


@dataclass(frozen=True, eq=False)
class Planned:
    request: Request
    parts: tuple[Part, ...]
    exact: bool = True  # no proof rests on fingerprints
    unproved: str = ""  # why a proof that was due could not be made

    @property
    def name(self) -> str:
        return " + ".join(dict.fromkeys(part.plan.name for part in self.parts))

    @property
    def plan(self) -> Plan:
        """The whole plan, or that of a full tile."""
        return self.parts[0].plan

    @property
    def copies(self) -> int:
        return len(self.plan.schedules)

    @cached_property
    def traffic(self) -> Traffic:
        """Raises Unsupported if a transfer has no live route."""
        topology, itemsize = self.request.topology, self.request.itemsize
        loads = [(traffic(part.plan, topology, itemsize), part.passes) for part in self.parts]
        return Traffic(
            sum(load.steps * passes for load, passes in loads),
            sum(load.transfers * passes for load, passes in loads),
            sum(load.sent_bytes * passes for load, passes in loads),
            np.sum([load.link_bytes * passes for load, passes in loads], axis=0),
            frozenset().union(*(load.nodes for load, _ in loads)),
        )

    @property
    def helpers(self) -> frozenset[int]:
        """Those that take part."""
        helpers = frozenset(self.request.topology.helpers)
        return helpers and helpers & self.traffic.nodes


def make_plan(registry: Registry, request: Request) -> Planned:
    """Raises Unsupported if no plan fits, and WrongPlan if the proof fails."""
    target, count, itemsize = request.target, request.count, request.itemsize
    topology = target.costed(request.topology)
    tiled = target.transport == "shm" and target.one_host and count > 0
    spans = shm.tiling(count, itemsize, target.oversubscribed) if tiled else [(count, 1)]
    like = Row(
        backend=target.backend.name if target.backend else "",
        transport=target.transport,
        device=target.device,
        mode=target.mode,
        bytes=count * itemsize,
    )
    parts = [Part(registry.plan(request.spec, topology, n, itemsize, like), n, k) for n, k in spans]
    planned = Planned(request, tuple(parts))
    if topology.damaged and not request.audit and (planned.plan.plugin or target.backend):
        planned.traffic  # noqa: B018  (a plan that needs what is dead does not fit)
    for plan, length, _ in parts:
        if plan.plugin or request.audit:
            planned = _proved(planned, plan, length, request.demands(plan))
    return planned


def _proved(planned: Planned, plan: Plan, length: int, demands: Demands) -> Planned:
    request = planned.request
    try:
        proof = check(plan, request.topology, length, request.seed, demands)
    except TooLarge as limit:
        return replace(planned, unproved=str(limit))
    except ScheduleError as flaw:
        if isinstance(flaw, Race) and request.target.backend:  # real calls may yet come out right
            doubted = replace(planned, unproved=str(flaw))
            return _proved(doubted, plan, length, replace(demands, lanes_apart=False))
        raise WrongPlan(str(flaw), plan) from None
    return replace(planned, exact=planned.exact and proof.exact)
