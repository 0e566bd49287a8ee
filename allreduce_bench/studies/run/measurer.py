"""From agendas to recorded rows: the launches that this takes, and the loop at each size."""

import itertools
import shlex
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Protocol

from allreduce_bench.bench.launch.allocation import Allocation
from allreduce_bench.bench.measure.cases import Case
from allreduce_bench.bench.measure.contention import Meter
from allreduce_bench.bench.measure.coordinator import Coordinator
from allreduce_bench.bench.measure.detector import Detector
from allreduce_bench.bench.measure.loop import Loop
from allreduce_bench.bench.measure.policy import Crashed, Policy
from allreduce_bench.bench.measure.recovery import Recovery
from allreduce_bench.bench.measure.sampling import Result
from allreduce_bench.bench.measure.soak import Soak, Terms
from allreduce_bench.bench.results.details import Interval
from allreduce_bench.bench.results.row import CONTEST, Row, grouped
from allreduce_bench.errors import ArbError, Interrupted
from allreduce_bench.studies.run.launch_plan import Agenda
from allreduce_bench.studies.run.record import Record
from allreduce_bench.units import format_size

Select = Callable[[list[Case]], list[Case]]  # of the cases of one size, those that are to run


class Progress(Protocol):
    def __call__(self, text: str | None = None, finished: int = 0) -> None:
        """Show what is running, and count cases that have finished."""


class Budget:
    """A soak's time, shared equally among the loops that are still to run."""

    def __init__(
        self,
        seconds: float,
        agendas: Sequence[Agenda],
        runs: int,
        tell: Callable[[Row, Interval], None],
    ) -> None:
        self._end, self.interval, self.tell = (
            time.monotonic() + seconds,
            Terms.interval_of(seconds),
            tell,
        )
        self.cases = runs * sum(len(agenda.cases) for agenda in agendas)
        self.loops = runs * sum(
            any(not agenda.refusal(case) for case in together)
            for agenda in agendas
            for cases in agenda.by_size
            for together in _taking_turns(agenda, cases)
        )

    def next_end(self) -> float:
        now, self.loops = time.monotonic(), self.loops - 1
        return now + (self._end - now) / max(1, self.loops + 1)


def _taking_turns(agenda: Agenda, cases: list[Case]) -> list[list[Case]]:
    """Under recovery each case runs by itself; otherwise all of one size take turns."""
    return [[case] for case in cases] if agenda.setting.recover else [cases]


class Measurer:
    def __init__(self, allocation: Allocation, record: Record, runs: int, stack: ExitStack) -> None:
        self._allocation, self.record, self._runs = allocation, record, runs
        self._launches: dict[Case, list[Result]] = defaultdict(list)  # until a case has them all
        self._stack = stack.enter_context(ExitStack())  # holds the present launch
        self._coordinator: Coordinator | None = None
        self._ended: tuple[Loop, list[int]] | None = None  # with its cases that have all launches
        self._library, self._warned = "", False
        self.budget: Budget | None = None
        self._baselines: dict[tuple[object, ...], Row] = {}

    def measure(self, agendas: Sequence[Agenda], progress: Progress, select: Select = list) -> None:
        """Run the cases, recording each as it ends."""
        self._warn_of_crashes(agendas)
        for together in grouped(agendas, lambda agenda: agenda.setting.launch):
            try:
                for _, agenda in itertools.product(range(self._runs), together):
                    for cases in filter(None, map(select, agenda.by_size)):
                        progress(f"{format_size(cases[0].size)} {agenda.setting.dtype}")
                        self._measure(agenda, cases, progress)
                    if agenda is together[-1]:
                        self._end_launch()
            except ArbError as error:
                self._keep_unfinished(together, str(error))
                raise

    def _warn_of_crashes(self, agendas: Sequence[Agenda]) -> None:
        """In advance, since a launcher may pass on no more output once a rank has died."""
        forces = any(case.forced for agenda in agendas for case in agenda.cases)
        if forces and (launcher := self._allocation.launcher) and not self._warned:
            self._warned, folder = True, shlex.quote(str(self.record.folder.path))
            print(
                f"If one of the library's algorithms crashes, {launcher.name} ends the job; "
                f"`--resume {folder}` then goes on without that case.",
                file=sys.stderr,
            )

    def _measure(self, agenda: Agenda, cases: list[Case], progress: Progress) -> None:
        for together in _taking_turns(agenda, cases):
            left = list(together)
            while left:
                self._attempt(agenda, left, progress)
            for case in together:
                if len(self._launches[case]) == self._runs:
                    self._record(agenda, case)
            self._wind_up(agenda)
            progress(finished=len(together))

    def _attempt(self, agenda: Agenda, left: list[Case], progress: Progress) -> None:
        """Take each case that ends out of `left`. After a crash the others start again."""
        coordinator = self._launch(agenda)
        absent, survivors = coordinator.absent, len(coordinator.ranks)
        try:
            for case, result in self._results(coordinator, agenda, [*left], progress):
                if absent:
                    row = replace(result.row, survivors=result.row.survivors or survivors)
                    result = replace(result, row=row.noted(f"lost earlier: {absent}"))
                self._launches[case].append(result)
                left.remove(case)
        except Crashed:
            if self._allocation.launcher:  # which is about to end this process too
                raise
            self._end_launch()

    def _results(
        self, coordinator: Coordinator, agenda: Agenda, cases: list[Case], tick: Progress
    ) -> Iterator[tuple[Case, Result]]:
        """If the run is stopped, it gives what there is before it raises."""
        runnable = {}
        for case in cases:
            present = case.on(coordinator.topology) if coordinator.topology.damaged else case
            if refusal := agenda.refusal(present):
                yield case, Result(refusal)
            else:
                runnable[case] = present
        if not runnable:
            return
        policy = Policy(coordinator, self._detector)
        if agenda.setting.recover:
            policy = Recovery(coordinator, self._detector, agenda.faults)
        given, asked = (coordinator, self._meter, policy, [*runnable.values()], tick), [*runnable]
        if budget := self.budget:
            report = partial(self._draft, agenda, asked, budget)
            loop: Loop = Soak(
                *given, Terms(budget.next_end(), budget.interval, budget.cases, report)
            )
        else:
            loop = Loop(*given)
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

    def _wind_up(self, agenda: Agenda) -> None:
        """After a loop's rows are on the disk, so that tracing cannot change them."""
        if not (self._ended and self._coordinator):
            return
        (loop, complete), self._ended = self._ended, None
        loop.trace(self.record.tracer, complete)
        if agenda.faults or not self._coordinator.intact:
            self._end_launch()

    def _draft(
        self, agenda: Agenda, cases: list[Case], budget: Budget, so_far: dict[int, Result]
    ) -> None:
        launches = [[*self._launches[cases[n]], so_far[n]] for n in sorted(so_far)]
        self.record.draft(launches, self._library, agenda.caveat)
        for *_, result in launches:
            intervals = [each for each in result.details if isinstance(each, Interval)]
            if intervals and result.cut_short:
                budget.tell(result.row, intervals[-1])

    def _launch(self, agenda: Agenda) -> Coordinator:
        """The present launch, started when it is first needed and again after it has ended."""
        if self._coordinator is None:
            self._coordinator = self._stack.enter_context(self._allocation.launch(agenda.setting))
            self._detector, self._meter = Detector(self._coordinator), Meter(self._coordinator)
            self._library = self._coordinator.library
        self._coordinator.setting = agenda.setting
        return self._coordinator

    def _end_launch(self) -> None:
        self._coordinator = None
        self._stack.close()

    def _record(self, agenda: Agenda, case: Case) -> None:
        key, is_baseline = (
            (agenda.baseline, *case.row.cells(CONTEST)),
            case.row.algo == agenda.baseline,
        )
        baseline = None if is_baseline else self._baselines.get(key)
        row = self.record.add(self._launches.pop(case), baseline, self._library, agenda.caveat)
        if is_baseline:
            self._baselines[key] = row

    def _keep_unfinished(self, agendas: Sequence[Agenda], reason: str) -> None:
        """Record the cases that had begun, so that none of their samples is lost."""
        runs = self._runs
        for agenda in agendas:
            for case in agenda.cases:
                self._baselines.clear()
                if not (launches := self._launches.get(case)):
                    continue
                if len(launches) < runs and not launches[-1].cut_short:
                    note = f"cut short after {len(launches)} of {runs} launches: {reason}"
                    row = launches[-1].row.noted(note)
                    launches[-1] = replace(launches[-1], row=row, cut_short=True)
                self._record(agenda, case)
