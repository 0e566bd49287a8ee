"""From a length, a type and an operator to a collective. Every rank plans; then they compare."""

import zlib
from dataclasses import dataclass

from allreduce_bench.algorithms.auto import in_setting
from allreduce_bench.api.placement import Placement
from allreduce_bench.errors import ArbError, InputError, Unsupported
from allreduce_bench.plan.registry import Registry
from allreduce_bench.results.row import Row
from allreduce_bench.runtime import shm
from allreduce_bench.runtime.backend import GLOO_COSTS, Backend, Collective, Reduction
from allreduce_bench.runtime.binder import Binder, Piece
from allreduce_bench.runtime.buffers import Buffer
from allreduce_bench.schedule.checker import check
from allreduce_bench.schedule.lowering import split
from allreduce_bench.specs import Spec
from allreduce_bench.topology.graph import Costs, Topology


def agree(backend: Backend, intention: str | ArbError) -> None:
    """Raise on every rank, unless all of them have the same `intention` and none an error."""
    failed = isinstance(intention, ArbError)
    everyone = backend.gather([failed, str(intention)])
    if isinstance(intention, ArbError):
        raise intention
    for rank, (failed, text) in enumerate(everyone):
        if failed:
            raise InputError(f"on rank {rank}: {text}")
    for rank, (_, text) in enumerate(everyone):
        if text != everyone[0][1]:
            raise InputError(
                f"rank 0 asked for {everyone[0][1]}, but rank {rank} for {text}; "
                "every rank must make the same calls in the same order"
            )


@dataclass(frozen=True)
class Draft:
    """One rank's part in a plan, and a digest of all ranks' parts."""

    name: str
    pieces: tuple[Piece, ...]
    digest: int


@dataclass(frozen=True)
class Planner:
    registry: Registry
    spec: Spec
    topology: Topology
    placement: Placement
    transport: str

    def draft(self, backend: Backend, count: int, reduction: Reduction, device: str) -> Draft:
        topology, itemsize = self.topology, reduction.itemsize
        library = "nccl" if device == "cuda" else "gloo" if "Gloo" in backend.library else "mpi"
        transport = self.transport if device == "cpu" else "p2p"
        if (library, transport, topology.costs) == ("gloo", "p2p", Costs()):
            topology = topology.with_costs(GLOO_COSTS)
        case = Row(backend=library, transport=transport, device=device, bytes=count * itemsize)
        tiled = transport == "shm" and len(self.placement.hosts) == 1 and count > 0
        spans = (
            shm.tiling(count, itemsize, self.placement.oversubscribed) if tiled else [(count, 1)]
        )
        names, pieces, digest = [], [], 0
        for length, passes in spans:
            plan = self.registry.plan(in_setting(self.spec, case), topology, length, itemsize)
            if len(plan.schedules) > 1:
                raise Unsupported(f"{plan.name} runs copies side by side; leave out copies=")
            tables = split(plan.schedules[0](), topology.nodes)
            if any(map(len, tables[topology.ranks :])):
                raise Unsupported(
                    f"{plan.name} needs a switch or host node beside the ranks; "
                    "choose an algorithm that needs none, such as ring"
                )
            if "(plugin " in plan.name:  # nothing else would notice a wrong gradient
                check(plan, topology, length)
            for table in tables:
                digest = zlib.crc32(table.tobytes(), digest)
            names.append(plan.name)
            pieces.append(Piece(tables[backend.members.node], length, passes))
        return Draft(" + ".join(dict.fromkeys(names)), tuple(pieces), digest)

    def bind(
        self, backend: Backend, draft: Draft, count: int, reduction: Reduction, device: str
    ) -> Collective:
        """Its buffer serves data that cannot be reduced where it lies. Unused, it takes no RAM."""
        shared: tuple[int, ...] | None = None
        if device == "cpu" and self.placement.native:
            # With no shared peer the C core still runs the tape, and so runs it on any memory.
            shared = self.placement.local if self.transport == "shm" else ()
        binder = Binder(backend, reduction, shared)
        layout = binder.lay_out(draft.pieces)
        buffer = Buffer.allocate(count * reduction.itemsize, device)
        return binder.bind(layout, buffer, binder.scratch([layout], device))
