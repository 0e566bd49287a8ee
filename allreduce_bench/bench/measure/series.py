"""The samples and findings of one case so far, and the row that is made from them."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.bench.cluster.fabric.relay import Lag
from allreduce_bench.bench.faults.culprits import Diagnosis
from allreduce_bench.bench.measure.cases import Case
from allreduce_bench.bench.measure.commands import Call, Vendor, Work
from allreduce_bench.bench.measure.coordinator import Coordinator, Timing
from allreduce_bench.bench.measure.inputs import OVERFLOW, patterns, tries_overflow
from allreduce_bench.bench.measure.sampling import Block, Result, enough
from allreduce_bench.bench.measure.setting import Setting
from allreduce_bench.bench.measure.validation import Verdict
from allreduce_bench.bench.results.details import Detail
from allreduce_bench.bench.results.row import Row
from allreduce_bench.plan.program import Choice
from allreduce_bench.results_format import CORRECT
from allreduce_bench.schedule.steps import Ints

_FEWEST_TURNS = 4
# A machine's speed changes within milliseconds. Short turns expose all cases to the same changes.
PER_TURN = 10  # samples
_MOST_TURNS = 40  # --iters is split into about this many turns at most, if the calls are quick
_CLEARLY = 1.25  # a case is clearly slower if it takes this many times as long
OTHER_OVERFLOW = (
    "where an 8-bit sum overflows, the library's result differs from that of arb's schedules, "
    "which wrap around"
)


@dataclass(eq=False)
class Series:
    """Everything that the loop has measured and found for one case."""

    number: int
    case: Case
    status: str = "ok"
    notes: list[str] = field(default_factory=list)
    found: Diagnosis = field(default_factory=Diagnosis)
    max_error: float | None = None
    cut_short: bool = False
    contended: bool = False
    wall: float = 0.0  # seconds of one sample, with its barrier; 0 until one has been timed
    call: float = 0.0  # median seconds of one call in the last turn
    calls: int = 1  # in a sample
    link_bytes: Ints | None = None  # of one call, as the fabric counted them
    lag: Lag = field(default_factory=Lag)  # of the fabric's relay, during the samples
    warm_us: list[float] = field(default_factory=list)  # the untimed calls
    blocks: list[Block] = field(default_factory=list)
    taken: int = 0  # samples
    least: int = 0  # samples to take even beyond --iters, so that a new plan gets its own
    disturbed: bool = False  # whether a fault has struck, or a recovery has taken place
    # Since the last disturbance: the samples that the row reports, and what they took.
    times_us: list[float] = field(default_factory=list)
    turns: list[Timing] = field(default_factory=list)
    spent: float = 0.0

    @property
    def alive(self) -> bool:
        """Return whether the case is correct so far, and so may go on running."""
        return self.status in CORRECT

    def to_call(self, slot: int) -> Call:
        """Return the description from which the workers build the call in `slot`."""
        case, _ = self.case.calls[slot]
        return Choice.of(case.planned) if case.planned else Vendor(case.forced)

    def work(self, slot: int) -> Work:
        request = self.case.calls[slot][0].request
        groups = request.groups
        ranks, members = (groups.size, groups.members) if groups else (request.topology.ranks, ())
        return Work(
            count=request.count,
            dtype=request.dtype,
            op=request.op,
            ranks=ranks,
            seed=request.seed,
            collective=request.collective,
            in_place=request.in_place,
            groups=members,
            size_classes=request.size_classes,
        )

    @property
    def same_bits(self) -> bool:
        """Return whether validation must find bit-identical results on all ranks."""
        return self.copies == 1 and all(planned.same_bits for planned, _ in self.case.plans)

    @property
    def copies(self) -> int:
        return max((planned.copies for planned, _ in self.case.plans), default=1)

    def patterns(self, slot: int = 0) -> tuple[str, ...]:
        return patterns(self.case.calls[slot][0].request.dtype)

    @property
    def recent(self) -> NDArray[np.float64]:
        """Return the samples that the row's time comes from, as seconds[sample, rank]."""
        return np.concatenate([each.seconds for each in self.turns] or [self.blocks[-1].seconds])

    def settled(self, budget: float) -> bool:
        """Return whether the case has had enough turns and enough samples."""
        return len(self.turns) >= _FEWEST_TURNS and enough(self.times_us, self.spent, budget)

    def trails(self, other: "Series") -> bool:
        """Return whether even this case's best sample is clearly slower than `other`'s median."""
        if min(len(self.times_us), len(other.times_us)) < 2:
            return False
        return min(self.times_us) > _CLEARLY * float(np.median(other.times_us))

    def fair_share(self, iters: int) -> int:
        """Return how many samples the next turn may take, if the case needs `iters` in all.

        The samples are spread over several turns. The result is 0 once the case has them all.
        """
        share = min(max(iters // _MOST_TURNS, PER_TURN), -(-iters // _FEWEST_TURNS))
        return max(0, min(share, max(iters, self.least) - self.taken))

    def end(self, status: str, note: str) -> None:
        self.status = status
        self.notes.append(note)

    def tries_overflow(self, slot: int) -> bool:
        request = self.case.calls[slot][0].request
        return request.collective.reduces and tries_overflow(request.dtype, request.op)

    def judged(self, verdict: Verdict, pattern: str = "") -> None:
        """Record the verdict of a validation, and end the case as `wrong` if there is a problem.

        There is one exception. No standard says that a library's 8-bit sums must wrap around on
        overflow, as arb's do. So on the overflow `pattern`, a library's different result only gets
        a note.
        """
        if pattern == OVERFLOW and self.case.is_vendor:
            if verdict.problem:
                self.notes.append(OTHER_OVERFLOW)
            return
        self.max_error = max(self.max_error or 0.0, verdict.max_error)
        if verdict.problem:
            self.found |= Diagnosis(dict.fromkeys(verdict.culprits, "holds a wrong result"))
            self.end("wrong", verdict.problem)

    def add(self, timing: Timing, ranks: list[int], spent: float, struck: bool) -> None:
        """Record the samples of one turn, which took `spent` seconds.

        If a fault `struck` during the turn, the row will report only the samples that come after
        it.
        """
        if struck:
            phase = "struck"
        elif self.disturbed:
            phase = "after"
        else:
            phase = "healthy"
        numbers = np.arange(len(timing.seconds)) + self.taken
        self.blocks.append(Block(phase, ranks, timing.seconds, numbers))
        self.taken += len(timing.seconds)
        if struck:
            self.disturbed = True
            self.times_us = []
            self.turns = []
            self.spent = 0.0
        else:
            self.times_us += (timing.slowest * 1e6).tolist()
            self.turns.append(timing)
            self.spent += spent

    @property
    def healthy_us(self) -> float | None:
        """Return the median time before any fault or recovery, in microseconds.

        If no sample was taken by then, the warm-up and validation calls are used, except the first.
        Return None if there are none of those either.
        """
        healthy = [block.seconds.max(axis=1) for block in self.blocks if block.phase == "healthy"]
        times = np.concatenate(healthy) * 1e6 if healthy else self.warm_us[1:]
        return float(np.median(times)) if len(times) else None

    def row(self, setting: Setting) -> Row:
        """Return the case's row, with its lower bound, steps and bytes sent filled in."""
        case, plans = self.case, self.case.plans
        graphed = setting.graphed(case.size) and not any(planned.helpers for planned, _ in plans)
        row = case.row
        if row.variant:
            variant = replace(
                case.variant,
                cuda_graph=graphed,
                recover=setting.recover and not row.fault,  # a fault implies recovery
                warmup=setting.warmup,
                mpi_threads=setting.threads and setting.backend.mpi_job and not setting.recover,
            )
            plan = f"{row.plan}, in a CUDA graph" if graphed else row.plan
            row = replace(row, plan=plan, variant=variant.cell)
        return replace(
            row,
            bound_us=case.bound_us if setting.rate_mbit or setting.topology.rated else None,
            steps=case.steps if plans else None,
            sent_bytes=sum(p.traffic.sent_bytes * times for p, times in plans) if plans else None,
        )

    def result(self, row: Row, coordinator: Coordinator) -> Result:
        """Return the case's `Result`: `row` with the status and notes added, and the samples.

        `row` is the case's row as the fault policy has filled it in.
        """
        if self.status == "unsupported":
            return Result(self.case.refused(self.notes[-1]))
        topology = coordinator.topology
        notes = [self.found.explain(topology, coordinator.setting.places), *self.notes, row.note]
        row = replace(
            row,
            status=self.status,
            note="; ".join(dict.fromkeys(filter(None, notes))),
            max_error=self.max_error,
            culprit=self.found.culprit(topology),
        )
        timed = self.blocks and (self.alive or self.cut_short)
        times_us = (self.recent.max(axis=1) * 1e6).tolist() if timed else []
        details: list[Detail] = []
        if timed and self.turns and self.case.order:
            seconds = np.median([turn.shares for turn in self.turns], axis=0).tolist()
            details += self.case.shares(seconds)
        if timed and (groups := self.case.request.groups):
            by_rank = dict(zip(self.blocks[-1].ranks, self.recent.T))
            row = row.noted(*groups.remarks(by_rank))
        return Result(row, self.blocks, times_us, self.cut_short, self.contended, details)
