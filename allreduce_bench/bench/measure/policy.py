"""Fault policies, which decide what the loop does about faults. By default, they halt the run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from allreduce_bench.bench.cluster.control.workers import Trouble
from allreduce_bench.bench.faults.wrapper import Injection
from allreduce_bench.bench.measure.contention import Meter
from allreduce_bench.bench.measure.coordinator import Coordinator
from allreduce_bench.bench.measure.detector import Detector
from allreduce_bench.bench.measure.series import Series
from allreduce_bench.bench.results.row import Row
from allreduce_bench.errors import ArbError


class Halted(ArbError):
    """The run cannot go on."""


class Crashed(Halted):
    """The library crashed or hung in an algorithm that arb forced it to use.

    The ranks are lost, but newly started ranks could measure the other cases.
    """


class GaveUp(Exception):
    """The loop's current cases have ended early, and the run goes on with the next ones."""


class FaultPolicy:
    """The hooks through which the loop handles faults. This base class never recovers."""

    checks_every_call = False  # if true, calls run one at a time and each result is validated
    least_warmup = 0
    recoveries = 0

    def __init__(self, coordinator: Coordinator, detector: Detector) -> None:
        self.coordinator, self.detector = coordinator, detector

    def begin(self) -> None:
        """Prepare the policy. The loop calls this once, before it compiles any call."""

    def injection(self) -> Injection:
        """Return the faults that the nodes must apply to the calls that are prepared next."""
        return Injection()

    def strikes(self, call: int) -> bool:
        """Return whether a new fault strikes in timed call number `call`, which comes next."""
        return False

    def strikes_after(self, calls: int) -> bool:
        """Return whether a fault is still to come once `calls` timed calls have been made."""
        return False

    @contextmanager
    def calling(self, series: Series) -> Iterator[None]:
        """Return a context that the loop enters around each command that runs calls of `series`."""
        yield

    def survive(self, trouble: Trouble, affected: Sequence[Series]) -> None:
        """Handle a call that broke in the `affected` cases.

        A policy that can recover returns, and the loop then calls `regroup` and tries again. This
        base class marks the cases as failed and raises Halted.
        """
        series, *others = affected
        if series.case.forced and not others:  # no roll call: a launcher is about to end the job
            self.coordinator.broken = True
            series.end("failed", f"the library crashed or hung in this case: {trouble}")
            raise Crashed(f"{series.case.row.algo} failed at {series.case.size} bytes: {trouble}")
        self.give_up(trouble, affected)

    def regroup(self, affected: Sequence[Series]) -> None:
        """Form a new group of the nodes that are left."""
        raise NotImplementedError

    def give_up(self, trouble: Trouble, affected: Sequence[Series]) -> NoReturn:
        """Diagnose `trouble`, mark the `affected` cases as failed, and raise Halted."""
        cause = self._fail(trouble, affected)
        names = ", ".join(series.case.row.algo for series in affected)
        raise Halted(f"{names} failed at {affected[0].case.size} bytes: {cause}")

    def _fail(self, trouble: Trouble, affected: Sequence[Series]) -> str:
        """Diagnose `trouble`, mark the `affected` cases as failed, and return the cause."""
        self.coordinator.broken = True
        found, cause = self.detector.explain(trouble)
        for series in affected:
            series.found |= found
            series.end("failed", "" if found else cause)
        return cause

    def copy_stalled(self, series: Series) -> None:
        """React when one of a plan's redundant schedules has failed or is over one call behind."""

    def conclude(self, series: Series, busy: Meter | None) -> None:
        """Run final checks after the last call of a case that is correct so far.

        `busy` is given only if other programs took CPU time during the case.
        """

    def suspects_slowness(self, series: Series) -> bool:
        """Return whether to look for slow links and late ranks now, and not only at the end."""
        return False

    def replan(self, series: Series, call: Callable[[], float]) -> bool:
        """Give the case a faster plan if a slow link or late rank allows. Return whether it did.

        `call` runs the case once with whatever plan it then has, and returns the seconds that this
        took. That run is not reported as a sample.
        """
        return False

    def row(self, series: Series) -> Row:
        return series.row(self.coordinator.setting)
