"""Soaks (`--duration`): runs that sample until the time is up, in a fixed amount of memory."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.bench.measure.cases import Case
from allreduce_bench.bench.measure.coordinator import Coordinator, Timing
from allreduce_bench.bench.measure.sampling import Block, Result
from allreduce_bench.bench.measure.series import Series
from allreduce_bench.bench.measure.turns import Running, SamplingPolicy
from allreduce_bench.bench.results.details import Interval, SoakStall
from allreduce_bench.bench.results.row import Row
from allreduce_bench.bench.results.tally import Histogram

STALLS = 20  # how many stalls a case keeps
_STALLED = 3  # a sample is a stall if it takes this many times the median
_PAUSE = 0.1  # a process that is paused for more seconds than this has a stall
_MOST_PER_TURN = 500
_CHECKS = 1.0  # seconds between validations, unless they would take over a fifth of the time
_LINES = 400_000  # of samples.csv, for all cases together
_KEPT = 100, 4000  # samples of one case, at least and at most


@dataclass(frozen=True)
class Terms:
    """When a soak ends, and how it reports its progress."""

    until: float  # on the monotonic clock
    interval: float  # seconds
    cases: int  # in the whole run
    report: Callable[[dict[int, Result]], None]  # takes the results so far, after each interval

    @staticmethod
    def interval_of(duration: float) -> float:
        """Return the seconds between reports in a soak that lasts `duration` seconds."""
        return max(min(duration / 20, 60), duration / 2000, 1)


@dataclass(eq=False)
class SoakSeries(Series):
    """The measurements of one case in a soak, which has too many samples to store them all.

    A histogram counts every sample. A random subset is stored, in which every sample has the same
    chance to be. The worst stalls, which are samples far above the median, are stored as well.
    """

    room: int = _KEPT[0]
    chance: float = 1.0
    kept: int = 0  # since the last disturbance
    whole: Histogram = field(default_factory=Histogram)  # since the last disturbance
    lately: Histogram = field(default_factory=Histogram)
    usual_us: float = 0.0  # the median, as of the last thinning or interval
    intervals: list[Interval] = field(default_factory=list)
    stalls: list[tuple[SoakStall, Block | None]] = field(default_factory=list)  # the worst first
    random: np.random.Generator = field(default_factory=np.random.default_rng)

    def add(self, timing: Timing, ranks: list[int], spent: float, struck: bool) -> None:
        super().add(timing, ranks, spent, struck)
        block, times_us, began = self.blocks[-1], timing.slowest * 1e6, time.time() - spent
        self.lately.add(times_us)
        if struck:
            self.whole, self.chance, self.kept = Histogram(), 1.0, 0
            while sum(len(each.numbers) for each in self.blocks[:-1]) > self.room // 2:
                self.blocks[:-1] = filter(None, (self._some(b, 0.5) for b in self.blocks[:-1]))
            if self.status == "recovered":
                culprit = self.found.culprit(self.case.request.topology)
                self._stall(began, spent, "recovery", culprit)
            return
        self.whole.add(times_us)
        usual_us = self.usual_us or self.whole.quantile(0.5)
        for index in np.argsort(-times_us)[:STALLS]:
            seconds = timing.slowest[index] * self.calls
            if times_us[index] < _STALLED * usual_us:
                break
            if len(self.stalls) < STALLS or seconds * 1e6 > self.stalls[-1][0].time_us:
                start = began + timing.slowest[:index].sum() * self.calls
                late = _late(timing, index, self.calls, ranks, self.case.all_wait_for_all)
                self._stall(start, seconds, "call", late, _only(block, [index], "stall"))
        self.paused(timing, ranks, explained=timing.slowest.max() * self.calls)
        self.kept += len(block.numbers)
        self._thin(1, self.chance)
        if self.kept > self.room:
            self.chance, self.usual_us = self.chance / 2, self.whole.quantile(0.5)
            self._thin(len(self.turns), 0.5)

    def paused(self, timing: Timing, ranks: list[int], explained: float = 0.0) -> None:
        """Record a stall if some rank's process was kept from running for a noticeable time.

        `explained` is the seconds of the turn's slowest sample. A pause of up to twice that is
        ignored, because the slow sample already accounts for it.
        """
        frozen = np.array(timing.pauses)[:, 0]
        if frozen.max() > max(_PAUSE, 2 * explained):
            self._stall(time.time() - frozen.max(), frozen.max(), "pause", _outliers(frozen, ranks))

    def _stall(
        self, began: float, seconds: float, during: str, late: str, block: Block | None = None
    ) -> None:
        """Record a stall, and keep only the `STALLS` longest."""
        stall = SoakStall(
            clock=_clock(began), time_us=float(seconds) * 1e6, during=during, late=late
        )
        self.stalls = sorted([*self.stalls, (stall, block)], key=lambda s: -s[0].time_us)[:STALLS]

    def _some(self, block: Block, chance: float) -> Block | None:
        """Return a random subset of the samples in `block`, or None if the subset is empty.

        Each sample is kept with probability `chance`.
        """
        chosen = np.flatnonzero(self.random.random(len(block.numbers)) < chance)
        return _only(block, chosen, block.phase) if len(chosen) else None

    def _thin(self, last: int, chance: float) -> None:
        """Keep each stored sample of the latest `last` turns only with probability `chance`."""
        blocks, turns = self.blocks[-last:], self.turns[-last:]
        del self.blocks[-last:], self.turns[-last:], self.times_us[:]
        for block, turn in zip(blocks, turns):
            self.kept -= len(block.numbers)
            if some := self._some(block, chance):
                self.blocks.append(some)
                self.turns.append(replace(turn, seconds=some.seconds))
                self.kept += len(some.numbers)

    def close_interval(self) -> None:
        """Record the statistics of the samples since the last interval, and start a new one."""
        if tally := self.lately:
            ended = Interval(
                clock=_clock(time.time()),
                samples=len(tally),
                p99_us=tally.tail(2),
                time_us=tally.quantile(0.5),
                max_us=float(tally.most),
            )
            self.intervals.append(ended)
            self.lately, self.usual_us = (
                Histogram(),
                self.whole.quantile(0.5) if self.whole else 0.0,
            )

    def result(self, row: Row, coordinator: Coordinator) -> Result:
        result = super().result(row, coordinator)
        if self.status == "unsupported":
            return result
        kept = {number for block in self.blocks for number in block.numbers.tolist()}
        stalled = [block for _, block in self.stalls if block and block.numbers[0] not in kept]
        return replace(
            result,
            row=result.row.noted(_drift(result.times_us)),
            blocks=sorted([*self.blocks, *stalled], key=lambda block: block.numbers[0]),
            details=[*result.details, *self.intervals, *(stall for stall, _ in self.stalls)],
            tally=Histogram([self.whole]) if self.whole and result.times_us else None,
        )


class Soak(SamplingPolicy):
    """This policy samples until a deadline, and validates and reports at intervals."""

    watches_pauses = True

    def __init__(self, coordinator: Coordinator, terms: Terms) -> None:
        super().__init__(coordinator)
        self._terms, self._next_check, self._next_report = terms, 0.0, 0.0
        self._rounds = 0

    def new_series(self, cases: Sequence[Case]) -> Sequence[Series]:
        room = int(np.clip(_LINES // (self._terms.cases * len(self.coordinator.ranks)), *_KEPT))
        self._series = [SoakSeries(number, case, room=room) for number, case in enumerate(cases)]
        return self._series

    def begin(self) -> None:
        now = time.monotonic()
        self._next_check, self._next_report = now + _CHECKS, now + self._terms.interval

    def wanted(self, series: Series, fault_is_due: bool) -> int:
        is_over = time.monotonic() > self._terms.until
        return 0 if is_over and series.turns and not fault_is_due else _MOST_PER_TURN

    def record_untimed(self, series: Series, timing: Timing) -> None:
        if series.taken:
            self._series[series.number].paused(timing, self.coordinator.ranks)
        else:
            super().record_untimed(series, timing)

    def after_round(self, loop: Running) -> None:
        """Validate the cases and report the results so far, whenever each of these is due."""
        self._rounds += 1
        if self._rounds == 1 and time.monotonic() > self._terms.until:
            for series in loop.alive:
                series.notes.append(
                    "the soak ended after this case's first turn; give a longer --duration"
                )
        if (began := time.monotonic()) > self._next_check:
            loop.validate_again()
            self._next_check = time.monotonic() + max(_CHECKS, 4 * (time.monotonic() - began))
        if time.monotonic() > self._next_report:
            self._close_intervals()
            self._terms.report(self._so_far(loop, "the soak had not ended"))
            self._next_report = max(self._next_report + self._terms.interval, time.monotonic())

    def end(self) -> None:
        self._close_intervals()

    def when_stopped(self, loop: Running, reason: str) -> dict[int, Result]:
        """Return the results so far. A soak that the user has stopped does not count as failed."""
        return self._so_far(loop, f"the soak was {reason}")

    def _close_intervals(self) -> None:
        for series in self._series:
            series.close_interval()

    def _so_far(self, loop: Running, note: str) -> dict[int, Result]:
        """Return the results so far, by case number. Unfinished cases get `note` in their row."""
        results = {}
        for series in loop.alive:
            if series.taken:
                row = series.row(self.coordinator.setting).noted(note)
                result = series.result(row, self.coordinator)
                results[series.number] = replace(result, cut_short=True)
        return results | loop.ended()


def _only(block: Block, indices: Sequence[int] | NDArray[np.int64], phase: str) -> Block:
    return Block(phase, block.ranks, block.seconds[indices], block.numbers[indices])


def _late(timing: Timing, index: int, calls: int, ranks: list[int], all_wait: bool) -> str:
    """Return a name such as 'rank 3' for the ranks that held up sample `index`, or ''.

    Ranks that were paused, or waited for a core, for over half of the sample are blamed first.
    Otherwise, if exactly one rank was quick and all others were slow, that rank is blamed: it came
    last, and the others waited for it. This second rule needs `all_wait`, which says that every
    rank waits for every other in the call. The root of a broadcast, for example, is quick even when
    it comes first.
    """
    seconds = timing.seconds[index] * calls
    for held_up in np.array(timing.pauses).T:
        if held_up.max() > seconds.max() / 2:
            return _outliers(held_up, ranks)
    waited = seconds > seconds.max() / 2
    return f"rank {ranks[waited.argmin()]}" if all_wait and waited.sum() == len(ranks) - 1 else ""


def _outliers(seconds: NDArray[np.float64], ranks: list[int]) -> str:
    """Return 'rank 1, rank 4' for the ranks whose `seconds` exceed half of the largest value.

    Return an empty string if there are several such ranks and they are the majority.
    """
    most = np.flatnonzero(seconds > seconds.max() / 2)
    if len(most) == 1 or 2 * len(most) <= len(ranks):
        return ", ".join(f"rank {ranks[index]}" for index in most)
    return ""


def _drift(times_us: Sequence[float]) -> str:
    """Return a note on how the median changed from the first quarter of samples to the last."""
    if (quarter := len(times_us) // 4) < 3:
        return ""
    change = np.median(times_us[-quarter:]) / np.median(times_us[:quarter]) - 1
    return f"drift {change:+.1%} from the first quarter to the last"


def _clock(moment: float) -> str:
    return datetime.fromtimestamp(moment).astimezone().isoformat(timespec="milliseconds")
