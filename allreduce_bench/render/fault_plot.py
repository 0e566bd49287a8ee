"""This module builds the `reliability` plot, which shows how times grow as a fault gets worse."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from allreduce_bench.bench.results import survival
from allreduce_bench.bench.results.fault_sweeps import AMOUNTS, COUNT, FaultSweep
from allreduce_bench.bench.results.row import Row, grouped
from allreduce_bench.bench.results.statistics import ranked_time, summarize
from allreduce_bench.render import cells
from allreduce_bench.render.fault_table import sweeps_in
from allreduce_bench.render.figure import BOUND, Axis, Curve, Panel, Point, time_tick, with_bars
from allreduce_bench.render.grouping import Grouping

_TIMES = "{:g}×".format
_AXES = {
    "time_us": Axis("time", "log", time_tick),
    "over_bound": Axis("time / lower bound", "ratio", _TIMES, 1),
    "slowdown": Axis("time / own healthy time", "ratio", _TIMES, 1),
    "speedup": Axis("speedup", "ratio", _TIMES, 1),
    "busbw_gbs": Axis("busbw, GB/s"),
    "survived": Axis("trials survived", "percent", "{:g}%".format),
    "masked": Axis("trials masked", "percent", "{:g}%".format),
}
_WIDE_RANGE = 50  # amounts whose ends differ by more than this factor get a logarithmic axis


def reliability(
    rows: Sequence[Row], grouping: Grouping, metric: str | None = None, speedup: bool = False
) -> Iterator[Panel]:
    """Plot `metric` against the quantity that each fault sweep varies, such as the fault count.

    Without a metric, the plot shows the time, and below it the time divided by the lower bound.
    Further down come the speedup, if `speedup` is true, and the share of trials that survived, if
    some trial did not.
    """
    for sweep in sweeps_in(rows, grouping):
        metrics = [metric] if metric else ["time_us", "over_bound"]
        if speedup and not metric:
            metrics.append("speedup")
        if not metric and not all(map(ranked_time, sweep.rows)):
            metrics.append("survived")
        panels = [panel for name in metrics if (panel := _panel(sweep, grouping, name)).curves]
        if panels:
            yield replace(panels[0], below=panels[1:])


def _panel(sweep: FaultSweep, grouping: Grouping, metric: str) -> Panel:
    rows = sweep.rows
    points: dict[str, list[Point]] = {}
    for amount, same in sweep.points.items():
        for trials in grouped(same, grouping.name):
            if point := _point(amount, trials, metric):
                points.setdefault(grouping.name(trials[0]), []).append(point)
    curves = [Curve(*each) for each in points.items()]
    y = _AXES.get(metric, Axis(metric))
    if metric == "speedup":
        y = replace(y, label=f"speedup over {cells.listed(row.baseline for row in rows)}")
    y = replace(y, label=with_bars(y.label, curves))
    if metric == "time_us" and curves:
        bounds = (_point(amount, same, "bound_us") for amount, same in sweep.points.items())
        if bound := [(x, time, None, None) for x, time, _, _ in filter(None, bounds)]:
            curves.append(Curve(BOUND, bound))
    case = f"size {cells.size(rows[0].bytes)} · {sweep.varied.faults}"
    most = max(len(own) for same in sweep.points.values() for own in grouped(same, grouping.name))
    if most > 1:
        case += f" · {most} trials" if y.scale == "percent" else f" · medians of {most} trials"
    source = cells.listed(row.source for row in rows)
    return Panel([*grouping.heading(rows), case], _x_axis(sweep), y, curves, source)


def _x_axis(sweep: FaultSweep) -> Axis:
    amount, least, most = sweep.varied.amount, min(sweep.points), max(sweep.points)
    if amount is COUNT:
        return Axis("number of faults", "whole")
    label = f"{amount.title}, {amount.unit}" if amount.unit else amount.title
    is_logarithmic = least > 0 and (amount is AMOUNTS["factor"] or most > _WIDE_RANGE * least)
    return Axis(label, "doubling" if is_logarithmic else "linear")


def _point(amount: float, trials: Sequence[Row], metric: str) -> Point | None:
    """Return the point of a curve at x = `amount`, or None if no trial has a value.

    Its y is the median of `metric` over the trials that survived. For the metrics `survived` and
    `masked`, y is the percentage of the trials that ended that way.
    """
    if metric in survival.SHARES:
        count = sum(row.status in survival.SHARES[metric] for row in trials)
        if len(trials) == 1:
            return amount, 100 * count, None, None
        low, high = survival.wilson(count, len(trials))
        return amount, 100 * count / len(trials), 100 * low, 100 * high
    timed = [row for row in trials if ranked_time(row) and getattr(row, metric) is not None]
    if not timed:
        return None
    summary = summarize([getattr(row, metric) for row in timed])
    if len(timed) == 1 and metric in ("time_us", "over_bound"):
        scale = _scaling(summary.median, timed[0])
        return amount, summary.median, scale(timed[0].ci_low_us), scale(timed[0].ci_high_us)
    return amount, summary.median, summary.low, summary.high


def _scaling(value: float, row: Row) -> Callable[[float | None], float | None]:
    """Return a function that multiplies a time by `value / row.time_us`.

    It converts the ends of the row's confidence interval to the unit of `value`.
    """
    return lambda time_us: time_us and row.time_us and time_us * value / row.time_us
