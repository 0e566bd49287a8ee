"""`arb run`: from options to measured rows."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Protocol

from allreduce_bench.commands.options import Options
from allreduce_bench.commands.run.agenda import Agenda, plan_agendas
from allreduce_bench.commands.run.record import Record
from allreduce_bench.commands.sweeps import require_something
from allreduce_bench.errors import ArbError
from allreduce_bench.launch.allocation import Allocation
from allreduce_bench.measure.contention import Meter
from allreduce_bench.measure.coordinator import Coordinator
from allreduce_bench.measure.detector import Detector
from allreduce_bench.measure.loop import Loop
from allreduce_bench.measure.policy import Policy
from allreduce_bench.measure.recovery import Recovery
from allreduce_bench.measure.sampling import Result
from allreduce_bench.plan.cases import Case
from allreduce_bench.plan.registry import Registry
from allreduce_bench.results.row import Row
from allreduce_bench.system import mpi
from allreduce_bench.units import format_size


class Progress(Protocol):
    def __call__(self, text: str | None = None, finished: int = 0) -> None:
        """Show what is running, and count cases that have finished."""


class Run:
    """Refuses whatever is wrong with the options when it is made."""

    def __init__(self, options: Options, allocation: Allocation, stack: ExitStack) -> None:
        self._options, self._allocation = options, allocation
        agendas = plan_agendas(options, Registry.load(options.plugin), allocation)
        self.notes = list(dict.fromkeys(note for agenda in agendas for note in agenda.notes))
        self.record = Record(options, [agenda.setting for agenda in agendas], stack)
        self._unlike = self.record.differences([c.row for a in agendas for c in a.cases])
        self._agendas = [agenda for agenda in map(self._lacking, agendas) if agenda.by_size]
        self._launches: dict[Case, list[Result]] = defaultdict(list)  # until a case has them all
        self._stack = stack.enter_context(ExitStack())  # holds the present launch
        self._coordinator: Coordinator | None = None
        self._library = ""
        self._baseline: Row | None = None

    def _lacking(self, agenda: Agenda) -> Agenda:
        """The cases that the folder lacks, each size with `vendor` for a baseline."""
        kept = ([c for c in cases if self.record.lacks(c.row)] for cases in agenda.by_size)
        vendors = (cases[0] for cases in agenda.by_size)
        by_size = [list(dict.fromkeys([v, *cases])) for v, cases in zip(vendors, kept) if cases]
        return replace(agenda, by_size=by_size)

    @property
    def warnings(self) -> Iterator[str]:
        """What the user should know before the start."""
        launcher = self._allocation.launcher
        if launcher and self._options.recovers and not (launcher.outlives_ranks or mpi.tolerant()):
            name = launcher.name
            yield f"{name} ends the job if a rank really dies; injected deaths are wrapped."
        if self._unlike:
            yield (
                f"This launch differs from the folder's rows in {', '.join(self._unlike)}; "
                "its rows go beside them and do not pool with them."
            )

    @property
    def cases(self) -> int:
        return sum(len(agenda.cases) for agenda in self._agendas)

    @property
    def emulated_seconds(self) -> float:
        return self._options.runs * sum(a.seconds for a in self._agendas if a.setting.rate_mbit)

    def measure(self, progress: Progress) -> int:
        """Run every case, recording each as it ends. Returns the exit code."""
        for _, group in itertools.groupby(self._agendas, lambda agenda: agenda.setting.launch):
            agendas = list(group)
            try:
                for _, agenda in itertools.product(range(self._options.runs), agendas):
                    for cases in agenda.by_size:
                        progress(f"{format_size(cases[0].size)} {agenda.setting.dtype}")
                        self._measure(agenda, cases, progress)
                    if agenda is agendas[-1]:
                        self._end_launch()
            except ArbError as error:
                self._keep_unfinished(agendas, str(error))
                raise
        require_something(self.record.rows, self._options)
        code = int(any(row.status in ("wrong", "failed") for row in self.record.rows))
        self.record.finish(code)
        return code

    def _measure(self, agenda: Agenda, cases: list[Case], progress: Progress) -> None:
        """Under recovery each case runs by itself; otherwise all of one size take turns."""
        for together in [[case] for case in cases] if agenda.setting.recover else [cases]:
            coordinator = self._launch(agenda)
            absent, survivors = coordinator.absent, len(coordinator.ranks)
            for case, result in self._results(coordinator, agenda, together, progress):
                if absent:
                    row = replace(result.row, survivors=result.row.survivors or survivors)
                    result = replace(result, row=row.noted(f"lost earlier: {absent}"))
                self._launches[case].append(result)
            for case in together:
                if len(self._launches[case]) == self._options.runs:
                    self._record(agenda, case)
            progress(finished=len(together))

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
        loop, asked = (
            Loop(coordinator, self._meter, policy, [*runnable.values()], tick),
            [*runnable],
        )
        try:
            loop.run()
        except ArbError as error:
            yield from ((asked[n], result) for n, result in loop.results(str(error)).items())
            raise
        yield from ((asked[n], result) for n, result in loop.results().items())
        if agenda.faults or not coordinator.intact:
            self._end_launch()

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
        baseline = None if case.is_vendor else self._baseline
        row = self.record.add(self._launches.pop(case), baseline, self._library, agenda.caveat)
        self._baseline = row if case.is_vendor else self._baseline

    def _keep_unfinished(self, agendas: Sequence[Agenda], reason: str) -> None:
        """Record the cases that had begun, so that none of their samples is lost."""
        runs = self._options.runs
        for agenda in agendas:
            for case in agenda.cases:
                self._baseline = None
                if not (launches := self._launches.get(case)):
                    continue
                if len(launches) < runs and not launches[-1].cut_short:
                    note = f"cut short after {len(launches)} of {runs} launches: {reason}"
                    row = launches[-1].row.noted(note)
                    launches[-1] = replace(launches[-1], row=row, cut_short=True)
                self._record(agenda, case)
