"""`arb check`: plan every case, on what the faults leave, and prove it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from allreduce_bench import __version__
from allreduce_bench.commands.sim.study import Scene, Study
from allreduce_bench.elements import ITEMSIZE
from allreduce_bench.errors import Unsupported
from allreduce_bench.faults.spec import damaged
from allreduce_bench.model.simulate import simulate
from allreduce_bench.plan.registry import VENDOR, Registry
from allreduce_bench.results import survival
from allreduce_bench.results.csv_file import RowWriter, output
from allreduce_bench.results.row import Row
from allreduce_bench.schedule.checker import ScheduleError, check
from allreduce_bench.schedule.traffic import traffic
from allreduce_bench.specs import Spec
from allreduce_bench.topology.graph import Topology

DEFAULT_SIZE = 4 << 20
_MOST_RANKS_FOR_AWKWARD_COUNTS = 256


@dataclass(frozen=True)
class Checked:
    """One case. A proved one is `ok` or `recovered`, a broken one `wrong`, and one that the faults
    leave without a plan `failed`."""

    row: Row
    exact: bool = True
    transfers: int | None = None
    busiest_link_bytes: int | None = None  # in one direction, of the link that takes longest
    over_bound: float | None = None  # that link's time, over the bound
    also_proved: tuple[int, ...] = ()  # element counts


def cases(study: Study) -> int:
    return sum(len(s.algorithms) * len(_sizes(study, s)) * len(s.trials) for s in study.scenes)


def verdicts(study: Study) -> Iterator[Checked]:
    """Without --sizes, a case is one large size and, unless it is a trial, the awkward counts."""
    for scene in study.scenes:
        awkward = [] if study.options.sizes or study.is_curve else _awkward(scene.topology.ranks)
        planned = [
            _Case(study.registry, scene, spec, size, study.options.seed, study.is_curve)
            for spec in scene.algorithms
            for size in _sizes(study, scene)
        ]
        healthy = [
            case.on(scene.topology).row.time_us if study.is_curve else None for case in planned
        ]
        for trial in scene.trials:
            left = damaged(scene.topology, trial.faults)
            for case, before in zip(planned, healthy):
                verdict = case.with_counts(left, awkward)
                row = replace(
                    verdict.row, fault=trial.fault, culprit=trial.culprit, healthy_us=before
                )
                yield replace(verdict, row=row)


def exit_code(study: Study, found: list[Checked]) -> int:
    """1 for a broken schedule or, outside a curve, a failed repair. Raises if nothing fits."""
    rows = [verdict.row for verdict in found]
    if all(row.status == "unsupported" for row in rows):
        raise Unsupported(next((row for row in rows if row.algo != VENDOR), rows[0]).note)
    return int(study.failed(rows) or any(row.status == "wrong" for row in rows))


def curve(found: list[Checked]) -> list[survival.Survival]:
    return survival.survival(verdict.row for verdict in found)


def write_csv(study: Study, found: list[Checked], target: str) -> None:
    """The survival curve of a study that has one, else a row for each case."""
    if study.is_curve:
        survival.write_curve(curve(found), target)
        return
    with output(target) as stream:
        writer = RowWriter(stream)
        for case, verdict in enumerate(found):
            writer.add(replace(verdict.row, case=case))


def _sizes(study: Study, scene: Scene) -> list[int]:
    return scene.sizes if study.options.sizes else [DEFAULT_SIZE]


def _awkward(ranks: int) -> list[int]:
    few = ranks <= _MOST_RANKS_FOR_AWKWARD_COUNTS
    return sorted({0, 1, ranks - 1, ranks + 1, 127, 129, 1009} if few else {1})


@dataclass(frozen=True)
class _Case:
    registry: Registry
    scene: Scene
    spec: Spec
    size: int
    seed: int
    timed: bool

    def with_counts(self, left: Topology, counts: list[int]) -> Checked:
        """The verdict on this case, unless the algorithm is wrong on one of `counts` elements."""
        if not (verdict := self.on(left)).row.plan or verdict.row.status == "wrong":
            return verdict
        for count in counts:
            other = replace(self, size=count * ITEMSIZE[self.scene.point.dtype]).on(left)
            if other.row.status == "wrong":
                return other
            if other.row.plan:
                proved = (*verdict.also_proved, count)
                verdict = replace(verdict, exact=verdict.exact and other.exact, also_proved=proved)
        return verdict

    def on(self, left: Topology) -> Checked:
        point = self.scene.point
        row = Row(
            library=f"arb {__version__} checker",
            source="simulated",
            rate_mbit=point.emulate,
            topo=left.name,
            ranks=left.ranks,
            algo=str(self.spec),
            dtype=point.dtype,
            bytes=self.size,
            survivors=len(left.live_ranks) if point.fault else None,
        )
        itemsize = ITEMSIZE[point.dtype]
        count = self.size // itemsize
        try:
            plan = self.registry.plan(self.spec, left, count, itemsize)
        except Unsupported as refusal:
            status = "failed" if left.damaged and self._fits(left.healthy) else "unsupported"
            return Checked(replace(row, status=status, note=str(refusal)))
        try:
            proof = check(plan, left, count, self.seed)
            seconds = simulate(plan, left, itemsize) if self.timed else None
        except ScheduleError as flaw:
            return Checked(replace(row, plan=plan.name, status="wrong", note=str(flaw)))
        except Unsupported as limit:
            return Checked(replace(row, status="unsupported", note=str(limit)))

        load, bound = traffic(plan, left, itemsize), left.bound(self.size)
        row = replace(
            row,
            plan=plan.name,
            status="recovered" if left.damaged else "ok",
            time_us=seconds and seconds * 1e6,
            bound_us=bound * 1e6,
            steps=load.steps,
            sent_bytes=load.sent_bytes,
        )
        if not bound:
            return Checked(row, proof.exact, load.transfers)
        times = load.link_bytes / np.repeat(left.bandwidth, 2)
        busiest = int(load.link_bytes[times.argmax()])
        return Checked(row, proof.exact, load.transfers, busiest, times.max() / bound)

    def _fits(self, topology: Topology) -> bool:
        itemsize = ITEMSIZE[self.scene.point.dtype]
        try:
            self.registry.plan(self.spec, topology, self.size // itemsize, itemsize)
        except Unsupported:
            return False
        return True
