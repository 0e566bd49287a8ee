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
    """A forced algorithm of the library has broken the launch. A new launch could go on."""


class GaveUp(Exception):
    """The loop's current cases have ended early, and the run goes on with the next ones."""


class FaultPolicy:
    """The hooks through which the loop handles faults. This base class never recovers."""

    checks_every_call = False  # so calls go one at a time
    least_warmup = 0
    recoveries = 0

    def __init__(self, coordinator: Coordinator, detector: Detector) -> None:
        self.coordinator, self.detector = coordinator, detector

    def begin(self) -> None:
        """Do what must be done before any call is prepared."""

    def injection(self) -> Injection:
        """Return the faults that the nodes must apply to the calls that are prepared next."""
        return Injection()

    def strikes(self, call: int) -> bool:
        """Return whether `injection` changes for timed call `call`, which is about to start."""
        return False

    def strikes_after(self, calls: int) -> bool:
        """Return whether a fault is still to come once `calls` timed calls have been made."""
        return False

    @contextmanager
    def calling(self, series: Series) -> Iterator[None]:
        """Wrap each command that runs calls of `series`."""
        yield

    def survive(self, trouble: Trouble, affected: Sequence[Series]) -> None:
        """Handle a broken call. Return if `regroup` may repair the group, and otherwise raise."""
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
        """Mark the `affected` cases as failed, and raise."""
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
        """React to a redundant copy that has fallen more than one call behind."""

    def conclude(self, series: Series, busy: Meter | None) -> None:
        """Run final checks after the last call of a case that is correct so far.

        `busy` is given only if other programs took CPU time during the case.
        """

    def suspects_slowness(self, series: Series) -> bool:
        """Return whether to look for slow links and late ranks now, and not only at the end."""
        return False

    def replan(self, series: Series, call: Callable[[], float]) -> bool:
        """Return whether the case has got a faster plan for the slowness that was found.

        `call` makes one untimed call of the case as it is then, and returns the call's seconds.
        """
        return False

    def row(self, series: Series) -> Row:
        return series.row(self.coordinator.setting)
