"""The tables of `--pivot`, with a line for each size and a column for each algorithm."""

import statistics
from collections.abc import Iterator, Sequence

from allreduce_bench.bench.results.row import Row, grouped
from allreduce_bench.bench.results.statistics import median_trial, ranked_time
from allreduce_bench.render import cells
from allreduce_bench.render.footnotes import Footnotes, note_of, refusals
from allreduce_bench.render.grouping import Grouping
from allreduce_bench.render.sheet import Cell, Sheet
from allreduce_bench.render.table import verdicts_in

_UNITS = {"_us": "µs", "_ms": "ms", "_gbs": "GB/s"}
_NAMES = {"time": "Median time", "busbw": "Bus bandwidth", "algbw": "Algorithm bandwidth"}
_NAMES["over_bound"] = "Time over the lower bound"


def pivots(rows: Sequence[Row], grouping: Grouping, metric: str) -> Iterator[Sheet]:
    for same in grouped(rows, lambda row: (grouping.setting(row), row.fault)):
        shapes = grouped(same, grouping.shape)
        for part in [same] if len(shapes) == len({row.ranks for row in same}) else shapes:
            yield _pivot(part, grouping, metric)


def _pivot(rows: Sequence[Row], grouping: Grouping, metric: str) -> Sheet:
    refused, size = refusals(rows, grouping.name), cells.sizes(rows)
    names = [name for name in dict.fromkeys(map(grouping.name, rows)) if name not in refused]
    scaling = "ranks" not in grouping.free and cells.varies(rows, "ranks")
    what, unit, factor = _measure(
        metric, [v for r in rows if ranked_time(r) and (v := getattr(r, metric))]
    )
    lines, tied, footnotes = [], False, Footnotes([r for r in rows if grouping.name(r) in names])
    # A note that a whole column shares is marked once, in its heading.
    whole = {
        grouping.name(own[0]): footnotes.mark(own[0])
        for own in grouped(rows, grouping.name)
        if all(map(ranked_time, own)) and len(set(map(note_of, own))) == 1
    }
    partly = False
    ordered = sorted(rows, key=lambda row: ((row.ranks or 0) if scaling else 0, row.bytes or 0))
    for contest in grouped(ordered, lambda row: (grouping.shape(row), row.bytes)):
        trials = {grouping.name(own[0]): own for own in grouped(contest, grouping.name)}
        shown = {name: _typical(own) for name, own in trials.items()}
        verdicts = dict(zip(shown, verdicts_in([*shown.values()])))
        tied |= "tie" in verdicts.values()
        line = [str(contest[0].ranks)] if scaling else []
        line.append(size(contest[0].bytes))
        for name in names:
            if (
                (row := shown.get(name))
                and ranked_time(row)
                and (value := getattr(row, metric)) is not None
            ):
                mark = footnotes.mark(row)
                if name in whole:
                    mark = ""
                share = _share(trials[name])
                partly |= bool(share)
                written = cells.error if metric == "max_error" else cells.number
                text = " ".join(filter(None, [mark, share, written(value / factor)]))
                line.append(Cell(text, value, bool(verdicts[name])))
            elif row and row.status in ("wrong", "failed"):
                line.append(f"{row.status} {footnotes.mark(row)}".strip())
            else:
                line.append("–")
        lines.append(line)
    if metric == "speedup":
        what += f" over {cells.listed(row.baseline for row in rows)}"
    if unit:
        what += f" in {unit}"
    legend = f"{what}; the fastest is in bold"
    legend += ", as are times whose 95% interval overlaps the fastest's." if tied else "."
    if partly:
        legend += " (n/m): only n of m trials or launches gave a result."
    fault = [f"after {rows[0].fault}"] if rows[0].fault else []
    keys = ["ranks", "size"] if scaling else ["size"]
    columns = [
        *keys,
        *(" ".join(filter(None, [name, whole.get(name), unit and f"({unit})"])) for name in names),
    ]
    notes = [legend, *refused.values(), *footnotes.lines()]
    return Sheet(
        [*grouping.heading(rows), *fault], columns, [True] * len(columns), lines, notes, len(keys)
    )


def _typical(trials: Sequence[Row]) -> Row:
    """Return the one row to show for a case that has several trials.

    This is a trial with a wrong result if there is one, or else the trial with the median time. If
    no trial has a time, it is the trial with the worst status.
    """
    timed = list(filter(ranked_time, trials))
    worst = max(trials, key=lambda row: row.severity)
    return median_trial(timed) if timed and worst.status != "wrong" else worst


def _share(trials: Sequence[Row]) -> str:
    """Return "(n/m)" if only n of m trials gave a time and the others failed, or else ""."""
    timed = sum(row.launches or 1 for row in trials if ranked_time(row))
    failed = sum(row.launches or 1 for row in trials if row.status == "failed")
    return f"({timed}/{timed + failed})" if failed else ""


def _measure(metric: str, values: Sequence[float]) -> tuple[str, str, float]:
    """Return the metric's name for a legend, a unit that suits `values`, and a divisor.

    Dividing a value by the divisor converts it to that unit.
    """
    suffix = next((each for each in _UNITS if metric.endswith(each)), "")
    name, unit = metric.removesuffix(suffix), _UNITS.get(suffix, "")
    name = _NAMES.get(name, name.replace("_", " ").capitalize())
    if unit == "µs" and min(values, default=0) >= 100 and statistics.median(values) >= 1000:
        return name, "ms", 1e3
    if unit == "GB/s" and max(values, default=1) < 1:
        return name, "MB/s", 1e-3
    return name, unit, 1
