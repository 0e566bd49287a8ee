"""Validate and time the cases of one size, interleaved so that drift hits all alike."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from allreduce_bench.control.workers import Trouble
from allreduce_bench.errors import ArbError
from allreduce_bench.faults.diagnosis import late_rank
from allreduce_bench.measure.cases import Case, link_seconds
from allreduce_bench.measure.coordinator import Coordinator, Timing
from allreduce_bench.measure.detector import Detector
from allreduce_bench.measure.inputs import patterns
from allreduce_bench.measure.sampling import Block, Result, enough, slowest_us
from allreduce_bench.measure.setting import Setting
from allreduce_bench.model.simulate import simulate
from allreduce_bench.results.row import Row
from allreduce_bench.topology.graph import Costs

_TURN = 0.01  # seconds that a case keeps the ranks before the next has its turn
_MOST_PER_TURN = 25
_FEWEST_TURNS = 4
_BATCH = 0.002  # seconds of calls in one `stream` sample
_WARMUP = 5
CPU_BOUND = (
    "the CPU, not the links, limits this case: it took over twice the links' time; "
    "use larger sizes or a lower --emulate rate"
)


class Halted(ArbError):
    """The run cannot go on. `row` is the case that was running, if one was."""

    def __init__(self, message: str, row: Row | None = None) -> None:
        super().__init__(message)
        self.row = row


def halt(
    coordinator: Coordinator, detector: Detector, trouble: Trouble, case: Case | None
) -> Halted:
    """Turn a first symptom into an error that names the cause."""
    coordinator.broken = True
    found = detector.diagnose()
    cause = found.explain(coordinator.topology, coordinator.places)
    cause = cause or f"{trouble}, though every rank answers and hears every other"
    if case is None:
        return Halted(cause)
    row = replace(
        case.row, status="failed", note=cause, culprit=found.culprit(coordinator.topology)
    )
    return Halted(f"{case.spec} failed at {case.size} bytes: {cause}", row)


def checked_patterns(setting: Setting, case: Case) -> tuple[str, ...]:
    """NCCL's own average scales each input first, so whole numbers do not stay whole."""
    scales_first = case.is_vendor and (setting.backend, setting.op) == ("nccl", "avg")
    return patterns(setting.dtype)[-1:] if scales_first else patterns(setting.dtype)


@dataclass
class _Entry:
    index: int
    case: Case
    row: Row
    wall: float  # of one sample, with its barrier
    call: float = 0.0
    calls: int = 1
    link_seconds: float = 0.0
    turns: list[Timing] = field(default_factory=list)


class Contest:
    def __init__(
        self, coordinator: Coordinator, detector: Detector, tick: Callable[[], None]
    ) -> None:
        self._coordinator, self._detector, self._tick = coordinator, detector, tick
        self._setting = coordinator.setting
        self._current: Case | None = None

    def run(self, cases: Sequence[Case]) -> list[Result]:
        """All `cases` must be runnable and of one size."""
        try:
            self._coordinator.allocate(cases[0].size)
            refusals = self._coordinator.prepare(cases)
            guess = self._coordinator.first_call()
            entries = [_Entry(n, c, c.row, guess) for n, c in enumerate(cases) if n not in refusals]
            self._validate(entries)
            if self._setting.mode == "stream":
                self._coordinator.fill(None)
            for entry in entries:
                self._warm_up(entry)
            self._interleave(entries, random.Random(f"{self._setting.seed} {cases[0].size}"))
        except Trouble as trouble:
            raise halt(self._coordinator, self._detector, trouble, self._current) from None
        results = {n: Result(cases[n].refused(why).row) for n, why in refusals.items()}
        results |= {entry.index: self._result(entry) for entry in entries}
        return [results[n] for n in range(len(cases))]

    def _time(self, entry: _Entry, samples: int) -> Timing:
        self._current = entry.case
        timing = self._coordinator.time(entry.index, entry.case, entry.wall, samples, entry.calls)
        entry.wall, entry.call = timing.wall / samples, float(np.median(timing.slowest))
        self._tick()
        return timing

    def _validate(self, entries: list[_Entry]) -> None:
        coordinator, fabric = self._coordinator, self._coordinator.fabric
        for pattern in patterns(self._setting.dtype):
            for place, entry in enumerate(entries):
                if place == 0 or self._setting.mode == "stream":  # which keeps no input
                    coordinator.fill(pattern)
                if pattern not in checked_patterns(self._setting, entry.case):
                    continue
                before = fabric.counters() if fabric else None
                self._time(entry, 1)
                if fabric and before is not None:
                    entry.link_seconds = link_seconds(
                        fabric.counters() - before, coordinator.topology
                    )
                verdict = coordinator.verify(entry.case)
                error = max(verdict.max_error, entry.row.max_error or 0.0)
                entry.row = replace(entry.row, max_error=error)
                if verdict.problem and not entry.row.status:
                    culprit = ", ".join(f"rank {rank}" for rank in verdict.culprits)
                    entry.row = replace(
                        entry.row, status="wrong", note=verdict.problem, culprit=culprit
                    )

    def _warm_up(self, entry: _Entry) -> None:
        asked = self._setting.warmup
        left = min(_WARMUP, int(5 * _TURN / entry.wall)) if asked is None else asked
        while left:
            self._time(entry, samples := min(left, max(1, int(0.2 / entry.wall))))
            left -= samples
        if self._setting.mode == "stream":
            for _ in range(2):  # calls in a batch are quicker than the one that sized it
                calls = int(np.clip(_BATCH / max(entry.call, 1e-8), 2, 100_000))
                entry.wall, entry.calls = entry.wall * calls / entry.calls, calls
                if entry.call < _BATCH:
                    self._time(entry, 1)

    def _interleave(self, entries: list[_Entry], generator: random.Random) -> None:
        while entries := [entry for entry in entries if self._wanted(entry)]:
            for entry in generator.sample(entries, len(entries)):
                # The ranks slept between turns. Where a sample is short, the first only wakes them.
                wake = int(entry.wall < _TURN / 2)
                timing = self._time(entry, self._wanted(entry) + wake)
                entry.turns.append(replace(timing, seconds=timing.seconds[wake:]))

    def _wanted(self, entry: _Entry) -> int:
        """How many samples the case's next turn should take."""
        times = [time for turn in entry.turns for time in turn.slowest.tolist()]
        fit, iters = max(1, int(_TURN / entry.wall)), self._setting.iters
        if iters:
            return min(fit, -(-iters // _FEWEST_TURNS), iters - len(times))
        spent = sum(turn.wall for turn in entry.turns)
        done = len(entry.turns) >= _FEWEST_TURNS and enough(times, spent)
        return 0 if done else min(fit, _MOST_PER_TURN)

    def _result(self, entry: _Entry) -> Result:
        coordinator, row = self._coordinator, replace(entry.row, status=entry.row.status or "ok")
        block = Block(
            "healthy", coordinator.ranks, np.concatenate([t.seconds for t in entry.turns])
        )
        notes = [row.note]
        # Where ranks take turns on the cores, the last to get one always looks late.
        timely = self._setting.oversubscribed or self._setting.mode == "stream"
        if not timely and (late := late_rank(block.seconds, block.ranks)):
            notes.append(late.explain(coordinator.topology, coordinator.places))
            row = replace(row, culprit=row.culprit or late.culprit(coordinator.topology))
        if coordinator.fabric and self._cpu_bound(
            entry, float(np.median(block.seconds.max(axis=1)))
        ):
            notes.append(CPU_BOUND)
        return Result(
            replace(row, note="; ".join(filter(None, notes))), [block], slowest_us([block])
        )

    def _cpu_bound(self, entry: _Entry, seconds: float) -> bool:
        """Whether the links explain under half of the time, the schedule's own stalls included."""
        if seconds <= 2 * entry.link_seconds or not entry.case.size:
            return False
        free = self._coordinator.topology.with_costs(Costs(0.0, 0.0))
        parts, itemsize = entry.case.parts, self._setting.itemsize
        return seconds > 2 * sum(simulate(part.plan, free, itemsize) for part in parts)
