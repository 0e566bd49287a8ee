"""The measuring loop: prepare, validate, warm up, sample, validate again, explain slow results.

The cases of one size take turns of a few samples each, so that drift in the machine's speed affects
them all alike. Every kind of run uses this loop, with two policies. The sampling policy (turns.py)
decides how many samples to take, and the fault policy (policy.py) decides what to do about faults.
"""

import itertools
import random
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol, TypeVar

import numpy as np

from allreduce_bench.bench.cluster.control.workers import Trouble
from allreduce_bench.bench.cluster.fabric.relay import Lag
from allreduce_bench.bench.faults.diagnosis import may_be_late
from allreduce_bench.bench.measure import caveats
from allreduce_bench.bench.measure.barriers import check_barrier
from allreduce_bench.bench.measure.cases import Case
from allreduce_bench.bench.measure.contention import Meter
from allreduce_bench.bench.measure.coordinator import Coordinator, Timing
from allreduce_bench.bench.measure.inputs import OVERFLOW, PATTERNS
from allreduce_bench.bench.measure.policy import FaultPolicy, GaveUp
from allreduce_bench.bench.measure.sampling import Result
from allreduce_bench.bench.measure.series import Series
from allreduce_bench.bench.measure.slowness import find_late_ranks
from allreduce_bench.bench.measure.tracing import trace
from allreduce_bench.bench.measure.turns import SamplingPolicy
from allreduce_bench.bench.results.row import Row, grouped
from allreduce_bench.model.timeline import Timeline
from allreduce_bench.plan.planner import Planned
from allreduce_bench.plan.program import compile_for
from allreduce_bench.runtime.hosts import Host
from allreduce_bench.units import format_count

T = TypeVar("T")
TURN = 0.01  # seconds that one case runs before the next case has its turn
_BATCH = 0.002  # seconds of calls in one `stream` sample
# On the fabric a batch is this many times as long, so that a link's burst allowance matters little.
_ON_FABRIC = 15
_WARMUP = 5
_CONCLUSIONS = 3  # attempts at the final search for slow links and late ranks
# A validated batch has two calls, and more for as long as they stay within these limits.
_MOST_VALIDATED_CALLS, _MOST_VALIDATED_BYTES, _MOST_VALIDATED_SECONDS = 16, 8 << 20, 0.03


class Timelines(Protocol):
    """A collector of the timelines of traced calls."""

    room: int  # for spans

    def admits(self) -> bool: ...

    def add(self, row: Row, timeline: Timeline) -> None: ...


class Loop:
    """Measures the cases of one size, or of one replay, on one group of workers."""

    def __init__(
        self,
        coordinator: Coordinator,
        meter: Meter,
        sampling: SamplingPolicy,
        faults: FaultPolicy,
        cases: Sequence[Case],
        tick: Callable[[], None],
    ) -> None:
        """Set up the loop for `cases`, which must all be runnable and have one size or replay.

        `tick` is called after each turn, to show progress.
        """
        self._coordinator, self._meter, self._tick = coordinator, meter, tick
        self._sampling, self._faults = sampling, faults
        self._setting, self._size = coordinator.setting, cases[0].size
        self._series = sampling.new_series(cases)
        coordinator.watches_pauses = sampling.watches_pauses
        self._slots, self._order = range(len(cases[0].calls)), cases[0].order
        self._current: Series | None = None
        self._ready = False

    def run(self) -> None:
        """Measure all cases. Raise Halted if the run cannot go on."""
        try:
            self._surviving(self._faults.begin, prepared=False)
            self._surviving(lambda: None)
            self._validate_overflow()
            self._validate()
            self._validate_barriers()
            self._validate_batches()
            self._warm_up()
            self._sample()
            if not (self._faults.checks_every_call or self._order):
                self._validate(last=True)
            # After a recovery, check the barriers again. An earlier check would have counted
            # towards the time of the recovery.
            if self._faults.recoveries:
                self._validate_barriers()
            self._conclude()
        except GaveUp:
            pass

    def results(self, cut_short: str = "", stopped: bool = False) -> dict[int, Result]:
        """Return the results, by case number.

        `cut_short` is the reason why the run ended early, if it did. A case that was still running
        is then marked as failed if it has samples, and left out if it has none. `stopped` says that
        the user stopped the run.
        """
        self._sampling.end()
        if stopped and (so_far := self._sampling.when_stopped(self, cut_short)) is not None:
            return so_far
        if cut_short:
            for series in self.alive:
                if series.taken:
                    taken = format_count(series.taken, "sample")
                    series.end("failed", f"cut short after {taken}: {cut_short}")
            for series in self._series:
                series.cut_short = series.status == "failed"
        return self.ended() if cut_short else self._results(self._series)

    def ended(self) -> dict[int, Result]:
        """Return the results of the cases that have already ended, while the loop still runs."""
        return self._results(series for series in self._series if not series.alive)

    def trace(self, into: Timelines, numbers: Iterable[int]) -> None:
        """Run the cases with these `numbers` again, and add a timeline of each call to `into`.

        Call `results` first, so that a failure during tracing cannot change any row.
        """
        coordinator, self._ready = self._coordinator, False  # probes may have taken their place
        stalled = any(turn.stalled for series in self._series for turn in series.turns)
        for series, slot in itertools.product((self._series[n] for n in numbers), self._slots):
            if series.status == "unsupported" or not into.admits():
                continue
            timeline = Timeline(note="not traced, because the case failed or is wrong")
            if series.alive and (stalled or coordinator.broken):
                timeline = Timeline(note="not traced, because an earlier call has not ended")
            elif series.alive:
                try:
                    if not self._ready:
                        self._prepare()
                    if series.alive:
                        timeline = trace(coordinator, series, slot, into.room)
                except (Trouble, GaveUp) as trouble:
                    coordinator.broken = True
                    timeline = Timeline(note=f"the traced call broke: {trouble}")
            row = series.case.calls[slot][0].row
            into.add(replace(row, status=series.status, library=coordinator.library), timeline)
            self._tick()

    def _results(self, wanted: Iterable[Series]) -> dict[int, Result]:
        return {s.number: s.result(self._faults.row(s), self._coordinator) for s in wanted}

    @property
    def alive(self) -> list[Series]:
        """Return the cases that are correct so far."""
        return [series for series in self._series if series.alive]

    def _surviving(self, step: Callable[[], T], prepared: bool = True) -> T:
        """Return the result of `step`, and retry it after each failure that the policy survives.

        Before each try, a broken process group is formed again. If `prepared` is set, the calls are
        also compiled and bound on the workers, unless they are still ready.
        """
        while True:
            try:
                if self._coordinator.broken:
                    self._ready = False
                    self._faults.regroup(self.alive)
                if prepared and not self._ready:
                    self._prepare()
                return step()
            except Trouble as trouble:
                self._faults.survive(trouble, [self._current] if self._current else self.alive)

    def _prepare(self) -> None:
        """Compile and bind every case on the workers, and end the cases that a worker refuses."""
        self._meter.start()
        for slot in self._slots:
            planned = {s.number: p for s in self._series if (p := s.case.calls[slot][0].planned)}
            # What the ranks compile must be what was proved here.
            proved = {number: _digests(p) for number, p in planned.items() if p.plan.plugin}
            refusals = self._coordinator.prepare(
                [series.to_call(slot) for series in self._series],
                self._series[0].work(slot),
                self._faults.injection(),
                digests=proved,
                slot=slot if self._order else None,
            )
            for number, refusal in refusals.items():
                self._series[number].end(*refusal)
            self._force(slot)
        if self._order:
            self._coordinator.arrange(self._order)
        if not self.alive:
            raise GaveUp
        self._ready = True

    def _force(self, slot: int) -> None:
        """Bind the cases that force one of the library's own algorithms.

        They are bound one at a time, so that a crash can be blamed on the right case.
        """
        current = self._current
        for series in self.alive:
            self._current = series
            if not series.case.calls[slot][0].forced:
                continue
            if reason := self._coordinator.force(series.number, slot):
                series.end("unsupported", reason)
        self._current = current

    def _turn(
        self, series: Series, samples: int, pattern: str | None = None, slot: int = 0
    ) -> Timing:
        """Run `samples` samples of one case, and return their times.

        If `pattern` names a kind of test data, or the fault policy checks every call, a sample is a
        single call on test data, and its result is validated.
        """
        coordinator, self._current = self._coordinator, series
        pattern = pattern or (series.patterns()[-1] if self._faults.checks_every_call else None)
        fabric, calls = coordinator.fabric, 1 if pattern else series.calls
        alone = bool(pattern and self._order)  # a replay's single call says little about the rest
        which = None if self._order and not pattern else slot

        def step() -> Timing:
            if pattern:
                coordinator.fill(pattern, slot)
            counts = series.link_bytes is None and not alone
            before = fabric.counters() if fabric and counts else None
            slots = self._order if which is None else [slot]
            expected = series.wall or sum(coordinator.first_call(len(slots), n) for n in slots)
            if not series.wall and (delay := coordinator.delay):
                expected += delay * series.case.steps
            with self._faults.calling(series):
                timing = coordinator.time(series.number, expected, samples, calls, which)
            if fabric and before is not None:
                series.link_bytes = fabric.counters() - before
            if pattern:
                series.judged(coordinator.verify(series.same_bits, slot), pattern)
            return timing

        timing = self._surviving(step)
        if not alone:
            series.wall, series.call = timing.wall / samples, float(np.median(timing.slowest))
        self._current = None
        self._tick()
        return timing

    def _untimed(
        self, series: Series, samples: int, pattern: str | None = None, slot: int = 0
    ) -> None:
        """Run a case for warm-up or validation. Its times are not reported as samples."""
        self._sampling.record_untimed(series, self._turn(series, samples, pattern, slot))

    def _validate(self, last: bool = False) -> None:
        """Validate every case on each kind of test data, or with `last` on the last kind only."""
        for slot, pattern in itertools.product(self._slots, PATTERNS):
            for series in self.alive:
                wanted = series.patterns(slot)
                if last:
                    wanted = wanted[-1:]
                if pattern in wanted:
                    self._untimed(series, 1, pattern, slot)

    def _validate_barriers(self) -> None:
        """Check that each barrier under test makes all ranks wait for a rank that enters late."""
        for slot in self._slots:
            for series in self.alive:
                if not series.work(slot).collective.has_data:
                    self._current = series
                    self._surviving(partial(self._validate_barrier, series, slot))
                    self._current = None

    def _validate_barrier(self, series: Series, slot: int) -> None:
        coordinator = self._coordinator
        groups = series.work(slot).live(coordinator.ranks)
        series.judged(check_barrier(coordinator, series.number, slot, groups, series.call))

    def validate_again(self) -> None:
        """Validate the cases between two rounds of samples, unless every call is validated."""
        if self._faults.checks_every_call:
            return
        paces = [(series.wall, series.call) for series in self._series]
        self._validate(last=True)
        self._zero()
        for series, pace in zip(self._series, paces):
            series.wall, series.call = pace

    def _validate_overflow(self) -> None:
        for slot in self._slots:
            for series in self.alive:
                if series.tries_overflow(slot):
                    self._untimed(series, 1, OVERFLOW, slot)

    @property
    def _is_back_to_back(self) -> bool:
        """Return whether timed calls follow each other with no barrier and no fresh input."""
        return bool(self._order) or self._setting.mode == "stream"

    def _validate_batches(self) -> None:
        """Validate back-to-back calls on real data, since the timed ones will run on zeros.

        This does nothing unless the run is a replay or is in `stream` mode.
        """
        if not self._is_back_to_back or self._faults.checks_every_call:
            return
        for series in self.alive:
            self._current = series
            self._surviving(partial(self._validate_batch, series))
            self._current = None
            if series.alive and series.copies > 1:  # a timed call waits for the slower copies
                self._turn(series, 1, series.patterns()[0])

    def _validate_batch(self, series: Series) -> None:
        coordinator, slots = self._coordinator, self._batch_slots(series)
        expected = series.wall * len(slots) + sum(coordinator.first_call(slot=s) for s in slots)
        verdicts = coordinator.verify_batch(series.number, slots, expected, series.same_bits)
        for number, verdict in enumerate(verdicts, 1):
            if verdict.problem:
                where = f"in call {number} of {len(slots)} with no barrier between them"
                return series.judged(replace(verdict, problem=f"{where}: {verdict.problem}"))
            series.judged(verdict)

    def _batch_slots(self, series: Series) -> tuple[int, ...]:
        """Return the slots of the calls that are validated back to back, in their order.

        These are the first calls of a timed sample: at least two, and more while the limits on
        count, bytes and time allow.
        """
        slots: list[int] = []
        size = 0
        for slot in itertools.islice(itertools.cycle(self._order or [0]), _MOST_VALIDATED_CALLS):
            size += series.case.calls[slot][0].size
            seconds = series.call * (len(slots) + 1)
            if len(slots) >= 2 and (
                size > _MOST_VALIDATED_BYTES or seconds > _MOST_VALIDATED_SECONDS
            ):
                break
            slots.append(slot)
        return tuple(slots)

    def _zero(self) -> None:
        """Fill the inputs with zeros if calls run back to back, since repeated sums overflow."""
        if self._is_back_to_back:
            for slot in self._slots:
                self._surviving(partial(self._coordinator.fill, None, slot))

    def _warm_up(self) -> None:
        """Make the warm-up calls, and in `stream` mode choose how many calls a sample holds."""
        setting, singly = self._setting, self._faults.checks_every_call
        batch = _BATCH * (_ON_FABRIC if self._coordinator.fabric else 1)
        self._zero()
        if self._order:
            for series in self.alive:
                self._turn(series, 1)
        for series in self.alive:
            usual = max(self._faults.least_warmup, min(_WARMUP, int(5 * TURN / series.wall)))
            left = usual if setting.warmup is None else setting.warmup
            while left and series.alive:
                samples = 1 if singly else min(left, max(1, int(0.2 / series.wall)))
                self._untimed(series, samples)
                left -= samples
            # Calls in a batch are quicker than a single call, so the batch's length is set twice.
            for _ in range(2 if setting.mode == "stream" else 0):
                calls = int(np.clip(batch / max(series.call, 1e-8), 2, 100_000))
                series.wall, series.calls = series.wall * calls / series.calls, calls
                if series.call < batch:
                    self._turn(series, 1)

    def _sample(self) -> None:
        """Give the cases turns, in random order, until none needs more samples."""
        order = random.Random(f"{self._setting.seed} {self._size}")
        self._sampling.begin()
        while wanted := [(s, samples) for s in self.alive if (samples := self._wanted(s))]:
            for series, samples in order.sample(wanted, len(wanted)):
                self._take(series, samples, self._faults.strikes(series.taken))
            self._sampling.after_round(self)
            if any(map(self._faults.suspects_slowness, self.alive)):
                self._surviving(self._look_for_causes, prepared=False)
                self._replan()

    def _take(self, series: Series, samples: int, strikes: bool = False) -> None:
        """Time `samples` samples of one case, and add them to its series.

        `strikes` says that a fault is due during these samples.
        """
        began, faults, recoveries = time.monotonic(), self._faults, self._faults.recoveries
        if strikes:  # the calls must be prepared again, with the new fault in them
            self._ready = False
        # The ranks are idle between turns. If samples are short, an extra one first wakes them.
        wake = int(series.wall < TURN / 2 and not faults.checks_every_call)
        fabric = self._coordinator.fabric
        before = fabric.lag() if fabric else Lag()
        timing = self._turn(series, samples + wake)
        series.lag += fabric.lag() - before if fabric else Lag()
        timing = replace(timing, seconds=timing.seconds[wake:])
        struck = strikes or faults.recoveries > recoveries
        series.add(timing, self._coordinator.ranks, time.monotonic() - began, struck)
        if timing.stalled and series.status == "ok":
            faults.copy_stalled(series)

    def _wanted(self, series: Series) -> int:
        """Return how many samples the case's next turn should take, or 0 if it has enough."""
        fit = 1 if self._faults.checks_every_call else max(1, int(TURN / series.wall))
        return min(fit, self._sampling.wanted(series, self._faults.strikes_after(series.taken)))

    def _conclude(self) -> None:
        """Finish the measurement: look for the causes of slow results, and add warnings to rows.

        If a slow link or a late rank leads to a new plan, that plan is sampled too. If a failure
        breaks the search, the fault policy recovers as usual, and the cases are sampled again on
        the surviving ranks.
        """
        for tries_left in reversed(range(_CONCLUSIONS)):
            try:
                contended = self._look_for_causes()
                if self._replan():
                    self._sample()
                    contended = self._meter.contended()
                return self._add_caveats(contended)
            except Trouble as trouble:
                if tries_left:
                    self._faults.survive(trouble, self.alive)
                else:
                    self._faults.give_up(trouble, self.alive)
            for series in self.alive:
                self._take(series, 1)
            self._sample()

    def _look_for_causes(self) -> list[Host]:
        """Probe for late ranks and bad links. Return the hosts on which other programs ran."""
        if not (alive := self.alive):
            return []
        self._ready = False  # the probes take the place of the cases' calls
        coordinator, contended = self._coordinator, self._meter.contended()
        for series in alive:
            self._faults.conclude(series, self._meter if contended else None)
        if waiting := [series for series in alive if self._may_have_late_rank(series)]:
            expected = max(series.wall for series in waiting)
            late = find_late_ranks(coordinator, self._meter, self._faults.injection(), expected)
            for series in waiting:
                series.found = late | series.found
        return contended

    def _may_have_late_rank(self, series: Series) -> bool:
        """Return whether to probe for a rank that enters the calls of `series` late.

        A late rank shows in the measured times only if other ranks wait for it, and no rank waits
        for a leaf of a broadcast. So a run that looks for faults always probes after a collective
        in which some rank need not wait for all the others.
        """
        if self._faults.checks_every_call and not series.case.all_wait_for_all:
            return True
        return may_be_late(series.recent)

    def _replan(self) -> bool:
        """Let the fault policy adapt each case's plan to the slow links and late ranks found.

        Return whether any case got a new plan.
        """

        def call(series: Series) -> float:
            return float(self._turn(series, 1).slowest[0])

        replanned = [s for s in self.alive if self._faults.replan(s, partial(call, s))]
        self._ready &= bool(replanned)  # a plan that was tried and dropped may still be prepared
        for series in replanned:
            # The first call of the new plan counts as part of the recovery, and is not reported.
            series.least = series.taken + 1 + len(series.recent)
            self._take(series, 1, self._faults.strikes(series.taken))
        return bool(replanned)

    def _add_caveats(self, contended: list[Host]) -> None:
        for series in self.alive:
            series.contended = bool(contended)
            series.notes += caveats.of(series, self._coordinator, contended)


def _digests(planned: Planned) -> list[int]:
    """Return a hash of the planned schedule for each group of ranks."""
    return [compile_for(-1, own).digest for own in grouped(planned.parts, lambda part: part.group)]
