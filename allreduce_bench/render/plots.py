"""The kinds of plot. Each function turns rows into panels of curves, for `figure.py`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial

import numpy as np
import pandas as pd

from allreduce_bench.bench.results import survival
from allreduce_bench.bench.results.details import Interval, moment
from allreduce_bench.bench.results.folder import stored_details
from allreduce_bench.bench.results.row import Row, grouped
from allreduce_bench.bench.results.samples import case_samples
from allreduce_bench.bench.results.sources import Source
from allreduce_bench.bench.results.statistics import median_trial, ranked_time
from allreduce_bench.collectives import BARRIER
from allreduce_bench.render import cells
from allreduce_bench.render.fault_table import sweeps_in
from allreduce_bench.render.figure import BOUND, Axis, Curve, Panel, Point, time_tick, with_bars
from allreduce_bench.render.grouping import Grouping
from allreduce_bench.render.table import speedup_span

_SIZE = Axis("bytes per rank", "doubling", lambda value: cells.size(int(value)))
_RANKS = Axis("ranks", "doubling", _SIZE.tick)


def fitting_kind(rows: Sequence[Row], grouping: Grouping) -> str:
    """Return the kind of plot that suits these rows, for a user who named none."""
    sizes = len({row.bytes for row in rows if row.collective != BARRIER.name}) or 1
    for sweep in sweeps_in(rows, grouping):
        is_random = survival.faults(sweep.rows[-1].fault).random
        if len(sweep.points) >= (2 if is_random else sizes):
            return "reliability"
    return "scaling" if len({r.ranks for r in rows}) > sizes else "time"


def time(rows: Sequence[Row], grouping: Grouping) -> Iterator[Panel]:
    """Plot each algorithm's time against the size, with the lower bound.

    A barrier has no size, so its time is plotted against the rank count.
    """
    for same in _by_setting(rows, grouping):
        curves = _curves(same, grouping, "bytes") + _bound(same, "bytes")
        yield _panel(same, grouping, _SIZE, _time_axis(curves), curves)
    yield from scaling([row for row in rows if row.collective == BARRIER.name], grouping)


def busbw(rows: Sequence[Row], grouping: Grouping) -> Iterator[Panel]:
    """Plot each algorithm's bus bandwidth against the size."""
    for same in _by_setting([row for row in rows if row.busbw_gbs], grouping):
        curves = _curves(
            same, grouping, "bytes", lambda row: (row.busbw_gbs or 0) * (row.time_us or 0)
        )
        yield _panel(same, grouping, _SIZE, Axis(with_bars("busbw, GB/s", curves)), curves)


def speedup(rows: Sequence[Row], grouping: Grouping) -> Iterator[Panel]:
    """Plot each algorithm's speedup over the baseline against the size."""
    for same in _by_setting(rows, grouping):
        points: dict[str, list[Point]] = {}
        for contest in grouped(same, lambda row: row.bytes):
            for own in grouped(contest, grouping.name):
                if (row := median_trial(own)).speedup and row.algo != row.baseline:
                    low, high = speedup_span(row, contest, grouping) or (None, None)
                    points.setdefault(grouping.name(row), []).append(
                        (row.bytes or 0, row.speedup, low, high)
                    )
        if curves := [Curve(*each) for each in points.items()]:
            label = with_bars(f"speedup over {cells.listed(row.baseline for row in same)}", curves)
            yield _panel(same, grouping, _SIZE, Axis(label, "ratio", "{:g}×".format, 1), curves)


def over_bound(rows: Sequence[Row], grouping: Grouping) -> Iterator[Panel]:
    """Plot each algorithm's time, divided by the lower bound, against the size."""

    def divided(row: Row) -> Row:
        times = {name: getattr(row, name) for name in ("time_us", "ci_low_us", "ci_high_us")}
        return replace(row, **{name: time and time / row.bound_us for name, time in times.items()})

    for same in _by_setting([row for row in rows if row.bound_us], grouping):
        curves = _curves(list(map(divided, same)), grouping, "bytes")
        y = Axis(with_bars("time / lower bound", curves), "ratio", "{:g}×".format, 1)
        yield _panel(same, grouping, _SIZE, y, curves)


def scaling(rows: Sequence[Row], grouping: Grouping) -> Iterator[Panel]:
    """Plot each algorithm's time against the rank count, with a panel for each size."""
    timed = (row for row in rows if ranked_time(row) and row.ranks)
    for same in grouped(timed, lambda row: (grouping.setting(row), row.bytes, row.fault)):
        curves = _curves(same, grouping, "ranks") + _bound(same, "ranks")
        yield _panel(same, grouping, _RANKS, _time_axis(curves), curves, sized=True)


def spread(rows: Sequence[Row], grouping: Grouping, sources: Sequence[Source]) -> Iterator[Panel]:
    """Plot the median and the spread of each rank's times, at each setting's largest size.

    `rows` must be the rows as they were stored, and not merged, so that their samples can be found.
    """
    largest = [
        [row for row in same if row.bytes == top]
        for same in _by_setting(rows, grouping)
        for top in [max(row.bytes or 0 for row in same)]
    ]
    found = dict(case_samples(sources, {(row.run, row.case) for same in largest for row in same}))
    for same in largest:
        curves = []
        rivals = grouped((row for row in same if (row.run, row.case) in found), grouping.name)
        for index, own in enumerate(rivals):
            times = pd.concat([found[row.run, row.case] for row in own]).groupby("rank")["time_us"]
            shift = 0.3 * ((index + 0.5) / len(rivals) - 0.5)  # so that the bars do not overlap
            points = [(rank + shift, *np.percentile(t, (50, 10, 90))) for rank, t in times]
            if points:
                curves.append(Curve(grouping.name(own[0]), points))
        if curves:
            y = Axis("a rank's own time: median, 10th to 90th percentile", tick=time_tick)
            yield _panel(same, grouping, Axis("rank", "whole"), y, curves, sized=True)


def soak(rows: Sequence[Row], grouping: Grouping, sources: Sequence[Source]) -> Iterator[Panel]:
    """Plot a `--duration` run: each interval's median time against the time of day.

    A bar reaches from each median up to the slowest sample of that interval.
    """
    details = stored_details(source.path for source in sources)
    found = [(row, each) for row in rows for each in details(row) if isinstance(each, Interval)]
    for same in grouped(found, lambda each: (grouping.setting(each[0]), grouping.shape(each[0]))):
        own_rows, clocks = [row for row, _ in same], [moment(each.clock) for _, each in same]
        first, sized = min(clocks).replace(microsecond=0), cells.varies(own_rows, "bytes")
        points = zip(own_rows, clocks, (each for _, each in same))
        curves = [
            Curve(
                grouping.name(own[0][0]) + (f" at {cells.size(own[0][0].bytes)}" if sized else ""),
                [
                    ((at - first).total_seconds(), i.time_us, i.time_us, i.max_us)
                    for _, at, i in own
                ],
            )
            for own in grouped(points, lambda each: (grouping.name(each[0]), each[0].bytes))
        ]
        form = "%H:%M:%S" if max(clocks) - first < timedelta(days=1) else "%d %H:%M"
        x = Axis(f"clock, from {first:%Y-%m-%d %z}", "clock", partial(_clock_tick, first, form))
        y = Axis("time: each interval's median, up to its worst", "log", time_tick)
        yield _panel(own_rows, grouping, x, y, curves, sized=not sized)


def _clock_tick(first: datetime, form: str, seconds: float) -> str:
    return format(first + timedelta(seconds=seconds), form)


def _by_setting(rows: Sequence[Row], grouping: Grouping) -> list[list[Row]]:
    """Group the correct rows so that only size and algorithm vary within a group.

    Size 0 is left out, since a logarithmic axis cannot show it.
    """
    timed = (row for row in rows if ranked_time(row) and row.bytes)
    return grouped(timed, lambda row: (grouping.setting(row), grouping.shape(row), row.fault))


def _panel(
    rows: Sequence[Row],
    grouping: Grouping,
    x: Axis,
    y: Axis,
    curves: list[Curve],
    sized: bool = False,
) -> Panel:
    size = f"size {cells.size(rows[0].bytes)}" if sized else ""
    fault = f"after {rows[0].fault}" if rows[0].fault else ""
    title = [*grouping.heading(rows), " · ".join(filter(None, [size, fault]))]
    return Panel(title, x, y, curves, cells.listed(row.source for row in rows))


def _curves(
    rows: Sequence[Row], grouping: Grouping, x: str, amount: Callable[[Row], float] | None = None
) -> list[Curve]:
    """Return a curve of time against column `x` for each algorithm.

    With `amount`, the curves show a rate instead: `amount(row)` divided by the time.
    """

    def point(same: list[Row]) -> Point:
        row = median_trial(same)
        middle, low, high = row.time_us or 0, row.ci_low_us, row.ci_high_us
        if not amount:
            return getattr(row, x), middle, low, high
        total = amount(row)
        return getattr(row, x), total / middle, high and total / high, low and total / low

    return [
        Curve(
            grouping.name(own[0]), [point(same) for same in grouped(own, lambda r: getattr(r, x))]
        )
        for own in grouped(rows, grouping.name)
    ]


def _bound(rows: Sequence[Row], x: str) -> list[Curve]:
    """Return the curve of the lower bound, unless the rows have none or disagree about it."""
    bounds = {(getattr(row, x), row.bound_us) for row in rows if row.bound_us}
    if not bounds or len(bounds) > len({at for at, _ in bounds}):
        return []
    return [Curve(BOUND, [(at, bound, None, None) for at, bound in bounds])]


def _time_axis(curves: Sequence[Curve]) -> Axis:
    return Axis(with_bars("time", curves), "log", time_tick)
