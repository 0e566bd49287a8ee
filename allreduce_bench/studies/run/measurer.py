"""Carries out launch plans: starts the launches, runs the loop at each size, records the rows."""

import itertools
import shlex
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from allreduce_bench.bench.launch.allocation import Allocation
from allreduce_bench.bench.measure.cases import Case
from allreduce_bench.bench.measure.contention import Meter
from allreduce_bench.bench.measure.coordinator import Coordinator
from allreduce_bench.bench.measure.detector import Detector
from allreduce_bench.bench.measure.loop import Loop
from allreduce_bench.bench.measure.policy import Crashed, FaultPolicy
from allreduce_bench.bench.measure.recovery import Recovery
from allreduce_bench.bench.measure.sampling import Result
from allreduce_bench.bench.measure.soak import Soak, Terms
from allreduce_bench.bench.measure.turns import SamplingPolicy
from allreduce_bench.bench.results.details import Interval
from allreduce_bench.bench.results.row import CONTEST, Row, grouped
from allreduce_bench.errors import ArbError, Interrupted
from allreduce_bench.studies.progress import Progress
from allreduce_bench.studies.run.launch_plan import LaunchPlan
from allreduce_bench.studies.run.record import Record
from allreduce_bench.units import format_size

Select = Callable[[list[Case]], list[Case]]  # picks the cases of one size that are to run
Draft = Callable[[dict[int, Result]], None]  # writes the results of running cases to the disk
NewSampling = Callable[[Coordinator, Draft], SamplingPolicy]  # makes the policy of one loop


def _until_precise(coordinator: Coordinator, _: Draft) -> SamplingPolicy:
    return SamplingPolicy(coordinator)


class SoakBudget:
    """Divides the time of `--duration` equally among the measuring loops that are still to run."""

    def __init__(
        self,
        seconds: float,
        plans: Sequence[LaunchPlan],
        runs: int,
        tell: Callable[[Row, Interval], None],
    ) -> None:
        self._end = time.monotonic() + seconds
        self._interval = Terms.interval_of(seconds)
        self._tell = tell
        self._cases = runs * sum(len(plan.cases) for plan in plans)
        self._loops = runs * sum(
            any(not plan.refusal(case) for case in together)
            for plan in plans
            for cases in plan.by_size
            for together in _taking_turns(plan, cases)
        )

    def next_soak(self, coordinator: Coordinator, draft: Draft) -> Soak:
        """Return the sampling policy for the next loop, with that loop's share of the time left."""

        def report(so_far: dict[int, Result]) -> None:
            draft(so_far)
            for _, result in sorted(so_far.items()):
                intervals = [each for each in result.details if isinstance(each, Interval)]
                if intervals and result.cut_short:
                    self._tell(result.row, intervals[-1])

        now = time.monotonic()
        until = now + (self._end - now) / max(1, self._loops)
        self._loops -= 1
        return Soak(coordinator, Terms(until, self._interval, self._cases, report))


def _taking_turns(plan: LaunchPlan, cases: list[Case]) -> list[list[Case]]:
    """Split the cases of one size into groups, each of which one measuring loop runs.

    All cases form one group, except with faults or `--recover`, where each case runs alone.
    """
    return [[case] for case in cases] if plan.setting.recover else [cases]


class Measurer:
    """Measures launch plans and records their rows, for both `arb run` and `arb tune`."""

    def __init__(self, allocation: Allocation, record: Record, runs: int, stack: ExitStack) -> None:
        self._allocation, self.record, self._runs = allocation, record, runs
        self._launches: dict[Case, list[Result]] = defaultdict(list)  # until a case has them all
        self._stack = stack.enter_context(ExitStack())  # holds the present launch
        self._coordinator: Coordinator | None = None
        # The loop that ended last, and the numbers of its cases that now have all their launches
        self._ended: tuple[Loop, list[int]] | None = None
        self._library, self._warned = "", False
        self.sampling: NewSampling = _until_precise
        self._baselines: dict[tuple[object, ...], Row] = {}

    def measure(
        self, plans: Sequence[LaunchPlan], progress: Progress, select: Select = list
    ) -> None:
        """Measure the cases that `select` picks at each size, and record each as it ends."""
        self._warn_of_crashes(plans)
        for together in grouped(plans, lambda plan: plan.setting.launch):
            try:
                for _, plan in itertools.product(range(self._runs), together):
                    for cases in filter(None, map(select, plan.by_size)):
                        progress(f"{format_size(cases[0].size)} {plan.setting.dtype}")
                        self._measure(plan, cases, progress)
                    if plan is together[-1]:
                        self._end_launch()
            except ArbError as error:
                self._keep_unfinished(together, str(error))
                raise

    def _warn_of_crashes(self, plans: Sequence[LaunchPlan]) -> None:
        """Under a launcher, print how to resume if one of the library's own algorithms crashes.

        This is printed before any case runs, since the launcher may drop all output after a crash.
        """
        forces = any(case.forced for plan in plans for case in plan.cases)
        if forces and (launcher := self._allocation.launcher) and not self._warned:
            self._warned, folder = True, shlex.quote(str(self.record.folder.path))
            print(
                f"If one of the library's algorithms crashes, {launcher.name} ends the job; "
                f"`--resume {folder}` then goes on without that case.",
                file=sys.stderr,
            )

    def _measure(self, plan: LaunchPlan, cases: list[Case], progress: Progress) -> None:
        for together in _taking_turns(plan, cases):
            left = list(together)
            while left:
                self._attempt(plan, left, progress)
            for case in together:
                if len(self._launches[case]) == self._runs:
                    self._record(plan, case)
            self._finish_loop(plan)
            progress(finished=len(together))

    def _attempt(self, plan: LaunchPlan, left: list[Case], progress: Progress) -> None:
        """Measure the cases in `left`, and remove each case from that list when it has a result.

        If the library crashes in one case, the unfinished cases stay in `left` for the next launch.
        """
        coordinator = self._launch(plan)
        absent, survivors = coordinator.absent, len(coordinator.ranks)
        try:
            for case, result in self._results(coordinator, plan, [*left], progress):
                if absent:
                    row = replace(result.row, survivors=result.row.survivors or survivors)
                    result = replace(result, row=row.noted(f"lost earlier: {absent}"))
                self._launches[case].append(result)
                left.remove(case)
        except Crashed:
            if self._allocation.launcher:  # the launcher is about to end this process too
                raise
            self._end_launch()

    def _results(
        self, coordinator: Coordinator, plan: LaunchPlan, cases: list[Case], tick: Progress
    ) -> Iterator[tuple[Case, Result]]:
        """Yield the result of each case. After an error, yield what was measured, then raise."""
        runnable = {}
        # What is dead stays dead, but each case measures slow links and late ranks for itself.
        coordinator.topology = coordinator.topology.nominal
        for case in cases:
            present = case.on(coordinator.topology) if coordinator.topology.damaged else case
            if refusal := plan.refusal(present):
                yield case, Result(refusal)
            else:
                runnable[case] = present
        if not runnable:
            return
        asked, faults = [*runnable], FaultPolicy(coordinator, self._detector)
        if plan.setting.recover:
            faults = Recovery(coordinator, self._detector, plan.faults)
        sampling = self.sampling(coordinator, partial(self._draft, plan, asked))
        loop = Loop(coordinator, self._meter, sampling, faults, [*runnable.values()], tick)
        try:
            loop.run()
        except ArbError as error:
            stopped = isinstance(error, Interrupted)
            ended = (
                loop.ended() if isinstance(error, Crashed) else loop.results(str(error), stopped)
            )
            yield from ((asked[n], result) for n, result in ended.items())
            raise
        yield from ((asked[n], result) for n, result in loop.results().items())
        self._ended = loop, [n for n, c in enumerate(asked) if len(self._launches[c]) == self._runs]

    def _finish_loop(self, plan: LaunchPlan) -> None:
        """Trace the cases just measured, and stop the ranks if faults may have damaged them.

        The rows are on the disk by now, so tracing cannot change them.
        """
        if not (self._ended and self._coordinator):
            return
        (loop, complete), self._ended = self._ended, None
        loop.trace(self.record.tracer, complete)
        if plan.faults or not self._coordinator.intact:
            self._end_launch()

    def _draft(self, plan: LaunchPlan, cases: list[Case], so_far: dict[int, Result]) -> None:
        """Write the results that running cases have so far to the disk."""
        launches = [[*self._launches[cases[n]], so_far[n]] for n in sorted(so_far)]
        self.record.draft(launches, self._library, plan.caveat)

    def _launch(self, plan: LaunchPlan) -> Coordinator:
        """Return the coordinator of the current launch. Start a launch if none is running."""
        if self._coordinator is None:
            self._coordinator = self._stack.enter_context(self._allocation.launch(plan.setting))
            self._detector, self._meter = Detector(self._coordinator), Meter(self._coordinator)
            self._library = self._coordinator.library
        self._coordinator.setting = plan.setting
        return self._coordinator

    def _end_launch(self) -> None:
        self._coordinator = None
        self._stack.close()

    def _record(self, plan: LaunchPlan, case: Case) -> None:
        """Merge the launches of `case` into one row, and write it.

        A baseline's row is also remembered, to compute the speedups of the cases that follow.
        """
        key = (plan.baseline, *case.row.cells(CONTEST))
        is_baseline = case.row.algo == plan.baseline
        baseline = None if is_baseline else self._baselines.get(key)
        row = self.record.add(self._launches.pop(case), baseline, self._library, plan.caveat)
        if is_baseline:
            self._baselines[key] = row

    def _keep_unfinished(self, plans: Sequence[LaunchPlan], reason: str) -> None:
        """After an error, write a row for each case that had begun, so that no sample is lost."""
        runs = self._runs
        for plan in plans:
            for case in plan.cases:
                self._baselines.clear()
                if not (launches := self._launches.get(case)):
                    continue
                if len(launches) < runs and not launches[-1].cut_short:
                    note = f"cut short after {len(launches)} of {runs} launches: {reason}"
                    row = launches[-1].row.noted(note)
                    launches[-1] = replace(launches[-1], row=row, cut_short=True)
                self._record(plan, case)
