"""The work of `arb run`: plan the cases that the options name, measure them, and store the rows."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace

from allreduce_bench.bench.cluster import mpi
from allreduce_bench.bench.launch.allocation import Allocation
from allreduce_bench.bench.results.acceptance import Acceptance, acceptance
from allreduce_bench.bench.results.details import Interval
from allreduce_bench.bench.results.folder import unfinished_runs_inside
from allreduce_bench.bench.results.row import Row
from allreduce_bench.plan.registry import Registry
from allreduce_bench.studies.options import Options
from allreduce_bench.studies.progress import Progress, no_progress
from allreduce_bench.studies.run.launch_plan import LaunchPlan, plan_launches
from allreduce_bench.studies.run.measurer import Measurer, SoakBudget
from allreduce_bench.studies.run.record import Record, require_resumable
from allreduce_bench.studies.schedule_files import with_schedule_files
from allreduce_bench.studies.sweeps import require_something

_SHORTEST_SOAK = 0.5  # seconds for one case; a run that has less gets a warning


@dataclass(frozen=True)
class Observer:
    """The callbacks through which a run reports its progress."""

    progress: Progress = no_progress
    interval_ended: Callable[[Row, Interval], None] = lambda row, interval: None  # in a soak


class Run:
    """One `arb run`, ready to measure.

    The constructor plans every case and opens the run folder. It raises if the options cannot work.
    """

    def __init__(self, options: Options, allocation: Allocation, stack: ExitStack) -> None:
        options = with_schedule_files(options)
        self.options, self._allocation = options, allocation
        require_resumable(options, is_race=False)
        plans = plan_launches(options, Registry.load(options.plugin), allocation)
        self.notes = list(dict.fromkeys(note for plan in plans for note in plan.notes))
        self.record = Record(options, [plan.setting for plan in plans], stack)
        planned_rows = [case.row for plan in plans for case in plan.cases]
        self._changed_columns = self.record.differences(planned_rows)
        self._plans = [plan for plan in map(self._without_finished_cases, plans) if plan.by_size]
        self._measurer = Measurer(allocation, self.record, options.runs, stack)

    def _without_finished_cases(self, plan: LaunchPlan) -> LaunchPlan:
        """Return `plan` without the cases that a resumed run has already measured.

        The baseline stays at each size that still has cases, so that they can be compared with it.
        """
        lacks = self.record.lacks
        by_size = [
            [case for case in cases if lacks(case.row) or case.row.algo == plan.baseline]
            for cases in plan.by_size
            if any(lacks(case.row) for case in cases)
        ]
        return replace(plan, by_size=by_size)

    @property
    def warnings(self) -> Iterator[str]:
        """Yield what the user should know before the run starts."""
        options, launcher = self.options, self._allocation.launcher
        if launcher and options.recovers and not (launcher.outlives_ranks or mpi.tolerant()):
            name = launcher.name
            yield (
                f"{name} ends the job if a rank really dies; "
                "injected deaths are only imitated (wrapped)."
            )
        if options.duration and options.duration < _SHORTEST_SOAK * options.runs * self.cases:
            yield (
                f"{options.duration:g} s is very short for {self.cases} cases, "
                "so the run may take longer; name fewer sizes, or a longer --duration."
            )
        if options.resume:
            for folder in unfinished_runs_inside(options.resume):
                yield (
                    f"This resumes the first run in {options.resume}. A later run there is "
                    f"unfinished; to finish that one, resume {folder}"
                )
        if self._changed_columns:
            columns = ", ".join(self._changed_columns)
            yield (
                f"This launch differs from the folder's rows in {columns}; "
                "its rows go beside them and do not pool with them."
            )

    @property
    def cases(self) -> int:
        return sum(len(plan.cases) for plan in self._plans)

    @property
    def seconds(self) -> float:
        """Return an estimate of the run's seconds, or 0 without `--duration` or emulation."""
        emulated = (plan.seconds for plan in self._plans if plan.setting.rate_mbit)
        return self.options.duration or self.options.runs * sum(emulated)

    @property
    def acceptance(self) -> Acceptance | None:
        """Return whether and how the rows pass `--within`, or None if that flag was not given."""
        return acceptance(self.record.rows, self.options.within) if self.options.within else None

    @property
    def exit_code(self) -> int:
        if (accepted := self.acceptance) and not accepted.passed:
            return 1
        return int(any(row.status in ("wrong", "failed") for row in self.record.rows))

    def measure(self, observer: Observer) -> None:
        """Measure every case, and record each as it ends."""
        options = self.options
        if options.duration:
            budget = SoakBudget(
                options.duration, self._plans, options.runs, observer.interval_ended
            )
            self._measurer.sampling = budget.next_soak
        self._measurer.measure(self._plans, observer.progress)
        require_something(self.record.rows, options)
        self.record.finish(self.exit_code)


Watch = Callable[[Run], AbstractContextManager[Observer]]


def run(
    options: Options, allocation: Allocation, watch: Watch = lambda _: nullcontext(Observer())
) -> Run:
    """Measure the cases that `options` names, and write them to a run folder.

    `watch` returns a context manager, which is entered once the run is planned. It is left when the
    run ends, also after an error, so that the caller can show the rows that were measured until
    then.

    This forks and may enter namespaces, so the calling process must have no other threads.
    """
    with ExitStack() as stack:
        planned = Run(options, allocation, stack)
        with watch(planned) as observer:
            planned.measure(observer)
    return planned
