"""`arb run`: from options to measured rows."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Protocol

from allreduce_bench.backends import mpi
from allreduce_bench.commands.options import Options
from allreduce_bench.commands.run.record import Record
from allreduce_bench.commands.run.sweeps import Scene, plan_scenes, require_something
from allreduce_bench.launch.allocation import Allocation
from allreduce_bench.measure.cases import Case, plan_case
from allreduce_bench.measure.contest import Contest, Halted
from allreduce_bench.measure.coordinator import Coordinator
from allreduce_bench.measure.detector import Detector
from allreduce_bench.measure.guarded import Guarded
from allreduce_bench.measure.sampling import Result
from allreduce_bench.plan.registry import Registry
from allreduce_bench.results.row import Row
from allreduce_bench.units import format_size


class Progress(Protocol):
    def __call__(self, text: str | None = None, finished: int = 0) -> None:
        """Show what is running, and count cases that have finished."""


class Run:
    """Refuses whatever is wrong with the options when it is made."""

    def __init__(self, options: Options, allocation: Allocation, stack: ExitStack) -> None:
        self._options, self._allocation = options, allocation
        self._registry = Registry.load(options.plugin)
        scenes = plan_scenes(options, self._registry, allocation)
        self.notes = list(dict.fromkeys(note for scene in scenes for note in scene.notes))
        self.record = Record(options, scenes, stack)
        self._scenes = [scene for scene in map(self._lacking, scenes) if scene.contests]
        self._launches: dict[Case, list[Result]] = {}

    def _lacking(self, scene: Scene) -> Scene:
        """The cases that the folder lacks, each size with `vendor` for a baseline."""
        kept = [[c for c in cases if self.record.lacks(c.row)] for cases in scene.contests]
        vendors = (cases[0] for cases in scene.contests)
        contests = [list(dict.fromkeys([v, *cases])) for v, cases in zip(vendors, kept) if cases]
        return replace(scene, contests=contests)

    @property
    def warning(self) -> str:
        """What the launcher will not survive, which the user should know before the start."""
        launcher = self._allocation.launcher
        if not launcher or launcher.name == "srun" or mpi.tolerant():
            return ""
        recovers = any(scene.setting.recover for scene in self._scenes)
        text = f"{launcher.name} ends the job if a rank really dies; injected deaths are wrapped."
        return text if recovers else ""

    @property
    def cases(self) -> int:
        return sum(len(contest) for scene in self._scenes for contest in scene.contests)

    @property
    def emulated_seconds(self) -> float:
        return self._options.runs * sum(s.seconds for s in self._scenes if s.setting.rate_mbit)

    def measure(self, progress: Progress) -> int:
        """Run every case, recording each as it ends. Returns the exit code."""
        for _, group in itertools.groupby(self._scenes, lambda scene: scene.setting.launch):
            scenes = list(group)
            for _ in range(self._options.runs):
                self._launch(scenes, progress)
        require_something(self.record.rows, self._options)
        return int(any(row.status in ("wrong", "failed") for row in self.record.rows))

    def _launch(self, scenes: Sequence[Scene], progress: Progress) -> None:
        with ExitStack() as stack:
            sessions = _Sessions(self._allocation, stack)
            for scene in scenes:
                for cases in scene.contests:
                    progress(f"{format_size(cases[0].size)} {scene.setting.dtype}")
                    baseline = None
                    try:
                        for case, result in self._results(scene, cases, sessions, progress):
                            row = self._pool(scene, case, result, baseline, sessions)
                            baseline = row if case.is_vendor else baseline
                            progress(finished=1)
                    except Halted as halted:
                        if halted.row:
                            self.record.add(
                                [Result(halted.row)], None, sessions.library, scene.caveat
                            )
                        raise

    def _pool(
        self, scene: Scene, case: Case, result: Result, baseline: Row | None, sessions: "_Sessions"
    ) -> Row | None:
        self._launches.setdefault(case, []).append(result)
        if len(self._launches[case]) < self._options.runs:
            return None
        return self.record.add(self._launches.pop(case), baseline, sessions.library, scene.caveat)

    def _results(
        self, scene: Scene, cases: list[Case], sessions: "_Sessions", tick: Callable[[], None]
    ) -> Iterator[tuple[Case, Result]]:
        coordinator = sessions.current(scene)
        if not scene.setting.recover:
            runnable = [case for case in cases if not case.row.status]
            results = dict(
                zip(runnable, Contest(coordinator, sessions.detector, tick).run(runnable))
            )
            yield from ((case, results.get(case) or Result(case.row)) for case in cases)
            return
        for case in cases:
            if case.row.status:
                yield case, Result(case.row)
                continue
            coordinator = sessions.current(scene)
            replan = partial(plan_case, self._registry, case.spec, scene.setting, blank=case.row)
            yield case, Guarded(coordinator, replan, case, scene.faults, tick).run()
            if scene.faults or coordinator.broken or coordinator.topology.damaged:
                sessions.end()


class _Sessions:
    """The present launch, started when it is first needed and again after each `end`."""

    detector: Detector

    def __init__(self, allocation: Allocation, stack: ExitStack) -> None:
        self._allocation, self._stack = allocation, stack
        self._coordinator: Coordinator | None = None
        self.library = ""

    def current(self, scene: Scene) -> Coordinator:
        if self._coordinator is None:
            self._coordinator = self._stack.enter_context(
                self._allocation.coordinator(scene.setting)
            )
            self.library, self.detector = self._coordinator.library, Detector(self._coordinator)
        self._coordinator.setting = scene.setting
        return self._coordinator

    def end(self) -> None:
        self._stack.close()
        self._coordinator = None
