"""How the ranks of a user's group come to a plan together."""

from dataclasses import dataclass
from typing import NamedTuple

from allreduce_bench.collectives import ALLREDUCE
from allreduce_bench.errors import ArbError, InputError, Unsupported
from allreduce_bench.plan.planner import Planned, Request, Target, make_plan
from allreduce_bench.plan.program import compile_for
from allreduce_bench.plan.registry import VENDOR, Registry
from allreduce_bench.runtime.api.group import Connection
from allreduce_bench.runtime.binder import Binder
from allreduce_bench.runtime.collective import Reduction
from allreduce_bench.schedule.lowering import Piece
from allreduce_bench.specs import Spec, parse_spec
from allreduce_bench.topology.graph import Topology


def one_algorithm(text: str) -> Spec:
    spec = parse_spec(text)
    if spec.name in (VENDOR, "all"):
        raise InputError(f"'{spec.name}' is not a schedule; name one algorithm from `arb list`")
    return spec


class Agreed(NamedTuple):
    name: str
    binder: Binder
    pieces: tuple[Piece, ...]
    device: str


@dataclass(frozen=True)
class Plans:
    connection: Connection
    registry: Registry
    topology: Topology
    transport: str

    def agree(self, spec: Spec, count: int, reduction: Reduction, device: str) -> Agreed:
        """Every rank gets the same plan, or an error."""
        connection, kind, op = self.connection, reduction.collective, reduction.op
        rank = connection.control.members.node
        # Starting NCCL involves all ranks, so they must first agree on the device.
        what = op if kind == ALLREDUCE else f"{op} {kind.title}" if kind.reduces else kind.title
        connection.agree(f"the {what} of {count} {reduction.dtype} on {device}")
        backend = connection.backend(device)
        target = connection.target(backend, self.transport)
        try:
            planned = self._plan(spec, count, reduction, target)
            compiled = compile_for(rank, planned.parts)
        except ArbError as refusal:
            connection.agree(refusal)
        connection.agree(f"the plan {planned.name} with digest {compiled.digest:08x}")
        shared = connection.local if target.transport == "shm" else None
        binder = Binder.on(target.device, backend, reduction, shared, index=rank)
        return Agreed(planned.name, binder, compiled.copies[0], target.device)

    def _plan(self, spec: Spec, count: int, reduction: Reduction, target: Target) -> Planned:
        what = count, reduction.dtype, reduction.op
        request = Request(
            spec, self.topology, *what, target, collective=reduction.collective, same_bits=True
        )
        planned = make_plan(self.registry, request)
        if planned.copies > 1:
            raise Unsupported(f"{planned.name} runs copies side by side; leave out copies=")
        if planned.helpers:
            raise Unsupported(
                f"{planned.name} needs a switch or host node beside the ranks; "
                "choose an algorithm that needs none, such as ring"
            )
        if planned.unproved:  # nothing else would notice a wrong gradient
            raise Unsupported(f"{planned.name} is unproved: {planned.unproved}")
        return planned
