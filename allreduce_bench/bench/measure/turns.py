"""Sampling policies, which decide how many samples the measuring loop takes of each case."""

from collections.abc import Sequence
from typing import Protocol

from allreduce_bench.bench.measure.cases import Case
from allreduce_bench.bench.measure.coordinator import Coordinator, Timing
from allreduce_bench.bench.measure.sampling import BUDGET, Result
from allreduce_bench.bench.measure.series import PER_TURN, Series


class Running(Protocol):
    """The methods of the measuring loop that a sampling policy may call."""

    @property
    def alive(self) -> list[Series]: ...

    def ended(self) -> dict[int, Result]: ...

    def validate_again(self) -> None: ...


class SamplingPolicy:
    """This policy takes `--iters` samples, or else samples until the median is precise enough."""

    budget = BUDGET  # seconds that a case may take to become precise
    watches_pauses = False  # whether the workers report how long they were kept from running

    def __init__(self, coordinator: Coordinator) -> None:
        self.coordinator = coordinator

    def new_series(self, cases: Sequence[Case]) -> Sequence[Series]:
        """Return an empty series for each case."""
        return [Series(number, case) for number, case in enumerate(cases)]

    def begin(self) -> None:
        """Do any work that is due just before the loop starts to take samples."""

    def wanted(self, series: Series, fault_is_due: bool) -> int:
        """Return the most samples that the case's next turn may take, or 0 if it has enough."""
        if iters := self.coordinator.setting.iters:
            return series.fair_share(iters)
        return 0 if not fault_is_due and series.settled(self.budget) else PER_TURN

    def record_untimed(self, series: Series, timing: Timing) -> None:
        """Record the times of warm-up or validation calls, which are not reported as samples."""
        series.warm_us += (timing.slowest * 1e6).tolist()

    def after_round(self, loop: Running) -> None:
        """Do any work that is due after a round, in which each unfinished case had one turn."""

    def end(self) -> None:
        """Do any work that is due after the last sample."""

    def when_stopped(self, loop: Running, reason: str) -> dict[int, Result] | None:
        """Return the results to keep when the user stops the run, as with Ctrl-C.

        None means that the loop should mark its unfinished cases as failed.
        """
        return None


class Racing(SamplingPolicy):
    """The sampling policy of `arb tune`, which compares the library's own algorithms.

    It stops sampling an algorithm that is clearly slower than the library's default, `vendor`.
    """

    budget = 0.15  # seconds; `arb tune` gains its precision from more launches instead

    def new_series(self, cases: Sequence[Case]) -> Sequence[Series]:
        self._series = super().new_series(cases)
        self._dropped: set[Series] = set()
        return self._series

    def wanted(self, series: Series, fault_is_due: bool) -> int:
        return 0 if series in self._dropped else super().wanted(series, fault_is_due)

    def after_round(self, loop: Running) -> None:
        first, *others = self._series
        if not first.case.is_vendor:
            return
        for series in others:
            is_racing = series.case.forced and series.alive and self.wanted(series, False)
            if is_racing and series.trails(first):
                self._dropped.add(series)
                series.notes.append(
                    f"dropped early, because it was clearly slower than {first.case.row.algo}"
                )
