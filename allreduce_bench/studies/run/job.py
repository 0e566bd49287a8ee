"""`arb run`: from options to measured rows."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace

from allreduce_bench.bench.cluster import mpi
from allreduce_bench.bench.launch.allocation import Allocation
from allreduce_bench.bench.results.details import Interval
from allreduce_bench.bench.results.row import Row
from allreduce_bench.plan.registry import Registry
from allreduce_bench.studies.options import Options
from allreduce_bench.studies.run.launch_plan import Agenda, plan_agendas
from allreduce_bench.studies.run.measurer import Budget, Measurer, Progress
from allreduce_bench.studies.run.record import Record, require_resumable
from allreduce_bench.studies.sweeps import require_something

_BRIEF = 0.5  # seconds of a soak for one case


class Run:
    """Refuses whatever is wrong with the options when it is made."""

    def __init__(self, options: Options, allocation: Allocation, stack: ExitStack) -> None:
        self._options, self._allocation = options, allocation
        require_resumable(options, is_race=False)
        agendas = plan_agendas(options, Registry.load(options.plugin), allocation)
        self.notes = list(dict.fromkeys(note for agenda in agendas for note in agenda.notes))
        self.record = Record(options, [agenda.setting for agenda in agendas], stack)
        self._unlike = self.record.differences([c.row for a in agendas for c in a.cases])
        self._agendas = [agenda for agenda in map(self._lacking, agendas) if agenda.by_size]
        self._measurer = Measurer(allocation, self.record, options.runs, stack)

    def _lacking(self, agenda: Agenda) -> Agenda:
        """The cases that the folder lacks, each size with its baseline."""
        lacks = self.record.lacks
        by_size = [
            [case for case in cases if lacks(case.row) or case.row.algo == agenda.baseline]
            for cases in agenda.by_size
            if any(lacks(case.row) for case in cases)
        ]
        return replace(agenda, by_size=by_size)

    @property
    def warnings(self) -> Iterator[str]:
        """What the user should know before the start."""
        launcher = self._allocation.launcher
        if launcher and self._options.recovers and not (launcher.outlives_ranks or mpi.tolerant()):
            name = launcher.name
            yield f"{name} ends the job if a rank really dies; injected deaths are wrapped."
        if (
            seconds := self._options.duration
        ) and seconds < _BRIEF * self._options.runs * self.cases:
            yield (
                f"{seconds:g} s leave little to each of {self.cases} cases, and the run may "
                "overrun them; name fewer sizes, or a longer --duration."
            )
        if self._unlike:
            yield (
                f"This launch differs from the folder's rows in {', '.join(self._unlike)}; "
                "its rows go beside them and do not pool with them."
            )

    @property
    def cases(self) -> int:
        return sum(len(agenda.cases) for agenda in self._agendas)

    @property
    def seconds(self) -> float:
        """About how long it will take, where that can be told."""
        emulated = (agenda.seconds for agenda in self._agendas if agenda.setting.rate_mbit)
        return self._options.duration or self._options.runs * sum(emulated)

    def measure(
        self, progress: Progress, tell: Callable[[Row, Interval], None] = lambda *_: None
    ) -> int:
        """Run every case, recording each as it ends. Returns the exit code.

        A soak will `tell` of each interval.
        """
        if seconds := self._options.duration:
            self._measurer.budget = Budget(seconds, self._agendas, self._options.runs, tell)
        self._measurer.measure(self._agendas, progress)
        require_something(self.record.rows, self._options)
        code = int(any(row.status in ("wrong", "failed") for row in self.record.rows))
        self.record.finish(code)
        return code
