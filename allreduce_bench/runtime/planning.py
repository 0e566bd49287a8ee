"""Plan a call in a user's program, and check that all ranks have arrived at the same plan.

Planning happens when the call reaches the head of the queue, so all ranks plan in the same order.
"""

import warnings
from dataclasses import dataclass, replace
from typing import NamedTuple

from allreduce_bench.algorithms.msccl import file_of, files
from allreduce_bench.collectives import ALLREDUCE, COLLECTIVES, Kind
from allreduce_bench.collectives.kind import Rooted
from allreduce_bench.elements import ITEMSIZE, OPS
from allreduce_bench.errors import ArbError, InputError, Unsupported
from allreduce_bench.plan import size_classes
from allreduce_bench.plan.meeting import meeting
from allreduce_bench.plan.planner import (
    Part,
    Planned,
    Request,
    Target,
    make_plan,
    require_ranks_alone,
)
from allreduce_bench.plan.program import compile_for
from allreduce_bench.plan.registry import VENDOR, Registry
from allreduce_bench.runtime.binder import Binder
from allreduce_bench.runtime.buffers import Operands
from allreduce_bench.runtime.collective import Reduction
from allreduce_bench.runtime.communicator import BoundPlan, Communicator
from allreduce_bench.runtime.descriptions import Called
from allreduce_bench.runtime.joining import Joined, require_agreement
from allreduce_bench.runtime.native import binding
from allreduce_bench.runtime.native.binding import Call, PlanKind
from allreduce_bench.runtime.native.collective import Native
from allreduce_bench.runtime.queues import NativeQueue
from allreduce_bench.runtime.stats import MEETING
from allreduce_bench.runtime.transports.base import Transport
from allreduce_bench.schedule.lowering import Piece
from allreduce_bench.shipped import located
from allreduce_bench.specs import Spec, parse_spec
from allreduce_bench.topology.graph import Topology
from allreduce_bench.transport_names import shares_memory

STABLE = Spec("stable")
DIRECT = Spec("oneshot")  # sends each block of an uneven all-to-all straight to its receiver


def one_algorithm(text: str) -> Spec:
    spec = parse_spec(text)
    if spec.name in (VENDOR, "all"):
        raise InputError(f"'{spec.name}' is not a schedule; name one algorithm from `arb list`")
    if name := file_of(spec):  # read it now, so that later plans do not depend on the file
        files.load(file := files.read(located(name)))
        return replace(spec, attachment=file)
    return spec


class Agreed(NamedTuple):
    """This is a plan that all ranks have agreed on, with this rank's transfers in `pieces`."""

    name: str
    pieces: tuple[Piece, ...]
    reduction: Reduction


@dataclass(frozen=True)
class Planner:
    """A planner makes the plans of a user's group, and checks that the ranks agree on each.

    Every rank must call the same methods in the same order. Either all ranks get the same plan, or
    all raise an error.
    """

    joined: Joined
    registry: Registry
    topology: Topology

    def agree(
        self,
        call: Call,
        spec: Spec,
        count: int,
        reduction: Reduction,
        library: type[Transport],
        elastic: bool = False,
    ) -> Agreed:
        """Plan `call` with the algorithm `spec`, and check that all ranks get the same plan.

        The vector has `count` elements, and `library` is the transport class that carries it.
        If `elastic` is true, the plan must also be able to run shorter vectors.
        """
        try:
            planned = self._plan(spec, count, reduction, self.joined.target(library))
            if elastic:
                blocks = reduction.collective.blocks(reduction.ranks)
                for part in planned.parts:
                    size_classes.require_shortenable(part.plan, part.length // blocks)
        except ArbError as refusal:
            self._compare(call, refusal)
            raise
        return self._agree_on(call, planned.name, planned.parts, reduction)

    def agree_to_meet(self, call: Call) -> Agreed:
        """Plan a barrier for a call with no data, so that the ranks still match that call."""
        ranks = self.topology.ranks
        return self._agree_on(
            call, MEETING, (meeting(range(ranks)),), Reduction("int64", "sum", ranks)
        )

    def require_same_call(self, call: Call) -> None:
        """Raise InputError on every rank unless all ranks have made `call`. No plan is made."""
        self._compare(call, "")

    def binder(self, agreed: Agreed, transport: Transport) -> Binder:
        target = self.joined.target(type(transport))
        shared = self.joined.placement.local if shares_memory(target.transport) else None
        rank, on_sockets = transport.members.node, target.is_on_sockets(self.topology)
        binder = Binder.on(
            target.device, transport, agreed.reduction, shared, index=rank, on_sockets=on_sockets
        )
        has_receipts = needs_receipts(agreed.reduction.collective, transport)
        is_native = self.joined.communicator.is_native
        return replace(binder, is_native=is_native, has_receipts=has_receipts)

    def bind_on_host(self, agreed: Agreed, operands: Operands, elastic: bool = False) -> BoundPlan:
        communicator = self.joined.communicator
        binder = replace(self.binder(agreed, communicator.transport), elastic=elastic)
        tapes = binder.lay_out(agreed.pieces)
        collective = binder.bind(tapes, operands, binder.scratch([tapes], "cpu"))
        return communicator.register(agreed.name, collective)

    def bind_meeting(self, call: Call) -> BoundPlan:
        agreed = self.agree_to_meet(call)
        return self.bind_on_host(agreed, agreed.reduction.operands(1, 0))

    def _agree_on(
        self, call: Call, name: str, parts: tuple[Part, ...], reduction: Reduction
    ) -> Agreed:
        try:
            compiled = compile_for(self.joined.communicator.transport.members.node, parts)
        except ArbError as refusal:
            self._compare(call, refusal)
            raise
        self._compare(call, f"the plan {name} with digest {compiled.digest:08x}")
        return Agreed(name, compiled.copies[0], reduction)

    def _compare(self, call: Call, outcome: str | ArbError) -> None:
        """Raise on every rank, unless all have made the same call and found the same plan."""
        transport = self.joined.communicator.transport
        called = Called.of(transport.members.node, call.number, call.description)
        everyone = transport.gather((called, isinstance(outcome, ArbError), str(outcome)))
        for other, _, _ in everyone:
            if difference := everyone[0][0].difference_from(other):
                raise InputError(difference)
        require_agreement(outcome, [(has_failed, text) for _, has_failed, text in everyone])

    def _plan(self, spec: Spec, count: int, reduction: Reduction, target: Target) -> Planned:
        what = count, reduction.dtype, reduction.op
        request = Request(
            spec, self.topology, *what, target, collective=reduction.collective, same_bits=True
        )
        # A plugin named `stable` or `oneshot` must not replace the algorithms that arb itself
        # chooses.
        is_default = spec is STABLE or spec is DIRECT
        planned = make_plan(
            Registry(self.registry.built_in) if is_default else self.registry, request
        )
        require_ranks_alone(planned)
        if planned.unproved:  # nothing else would notice a wrong gradient
            raise Unsupported(f"{planned.name} is unproved: {planned.unproved}")
        return planned


def needs_receipts(kind: Kind, transport: Transport) -> bool:
    """Return whether, in an application's call of `kind`, receivers must answer their senders.

    The answer is an empty message, called a receipt; see tape/receipts.py. A broadcast and a reduce
    send receipts, unless the transport has no tags. Without tags, a receipt would not show which
    call it belongs to.
    """
    return isinstance(kind, Rooted) and transport.tags


def class_reduction(kind: Kind, dtype: str, op: str, ranks: int) -> Reduction:
    """Return the `Reduction` to plan with, for a plan that serves a whole range of sizes.

    An allreduce is planned in place. Any other collective is planned out of place, and that plan
    also runs calls that are in place.
    """
    dtype = size_classes.planned_dtype(kind, dtype)
    return Reduction(dtype, op, ranks, kind, in_place=kind == ALLREDUCE)


def plan_kind(reduction: Reduction) -> PlanKind:
    """Return the collective, dtype, operator and root as numbers: the key of the queue's plans."""
    kind = reduction.collective
    return PlanKind(
        collective=list(COLLECTIVES).index(kind.name),
        type=list(ITEMSIZE).index(reduction.dtype),
        op=OPS.index(reduction.op),
        root=kind.root if isinstance(kind, Rooted) else 0,
    )


def add_to_table(
    communicator: Communicator, kind: PlanKind, served: size_classes.SizeClass, plan: BoundPlan
) -> None:
    """Make the queue run `plan` for all later calls of this `kind` in the size range `served`."""
    native, queue = plan.collective, communicator.queue
    assert isinstance(native, Native) and isinstance(queue, NativeQueue)
    queue.add_plan(kind, served.least, served.most, native.job, plan.number)


class ClassKey(NamedTuple):
    """This key identifies the plan of one size class among a communicator's plans."""

    collective: str
    dtype: str
    op: str
    capacity: int
    root: int = 0
    is_uneven: bool = False


class SizeClassPlans:
    """This class fills the queue's table of plans. Each plan serves a size class: a range of sizes.

    A new length within a known class needs no planning and no extra communication. Memory does not
    grow with the number of lengths that a program uses.
    """

    def __init__(self, planner: Planner, spec: Spec) -> None:
        self._planner, self._spec = planner, spec
        self._communicator = planner.joined.communicator

    def plan_and_run(self, call: Call) -> None:
        """Plan a call that has no plan yet, add the plan to the queue's table, and run the call."""
        communicator = self._communicator
        if call.block:
            served, key, plan = self._bind(call)
        else:
            served, key, plan = size_classes.EMPTY, MEETING, self._planner.bind_meeting(call)
        communicator.plans[key] = plan
        add_to_table(communicator, call.kind, served, plan)
        communicator.execute(call, plan.collective)

    def _bind(self, call: Call) -> tuple[size_classes.SizeClass, object, BoundPlan]:
        kind = list(COLLECTIVES.values())[call.kind.collective]
        if isinstance(kind, Rooted):
            kind = replace(kind, root=call.kind.root)
        dtype, op = list(ITEMSIZE)[call.kind.type], OPS[call.kind.op]
        joined, members = self._planner.joined, self._communicator.transport.members
        is_tiled = shares_memory(joined.transport) and joined.placement.is_one_host
        served = size_classes.class_of(call.block, kind, members.ranks, is_tiled)
        count = served.elements(kind, members.ranks, ITEMSIZE[dtype])
        reduction = class_reduction(kind, dtype, op, members.ranks)
        agreed = self._agree(call, count, reduction)
        agreed = agreed._replace(pieces=served.to_run(agreed.pieces))
        unused = reduction.operands(count, members.node)  # untouched, so it takes no RAM
        plan = self._planner.bind_on_host(agreed, unused, elastic=True)
        if is_uneven := bool(call.kind.is_uneven):
            assert isinstance(plan.collective, Native)
            plan.collective.take_uneven_blocks()
        return (
            served,
            ClassKey(kind.name, dtype, op, served.capacity, call.kind.root, is_uneven),
            plan,
        )

    def _agree(self, call: Call, count: int, reduction: Reduction) -> Agreed:
        """Plan `call` with the chosen algorithm, or else warn and plan it with `stable`.

        The chosen algorithm may lack this collective, or may not support this group.
        """
        library = type(self._communicator.transport)
        spec = self._spec
        if call.kind.is_uneven:
            spec = DIRECT
        elif call.stage == binding.FIRST_STAGE:  # the user did not ask for this all-gather
            spec = STABLE
        try:
            return self._planner.agree(call, spec, count, reduction, library, elastic=True)
        except Unsupported as reason:
            what = f"{spec} in the {reduction.collective.title}"
            warnings.warn(f"arb: stable stands in for {what}: {reason}", stacklevel=1)
            return self._planner.agree(call, STABLE, count, reduction, library, elastic=True)
