"""This module builds the summary tables at the top of the HTML page.

They say how much faults slowed each algorithm, what went wrong, and which algorithm is fastest.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from allreduce_bench.bench.results import survival
from allreduce_bench.bench.results.fault_sweeps import FaultSweep
from allreduce_bench.bench.results.row import Row, grouped
from allreduce_bench.bench.results.statistics import ranked_time
from allreduce_bench.bench.results.survival import Survival
from allreduce_bench.render import cells
from allreduce_bench.render.fault_table import sweeps_in
from allreduce_bench.render.grouping import Grouping
from allreduce_bench.render.ordering import in_order
from allreduce_bench.render.sheet import Sheet, sheet
from allreduce_bench.render.table import verdicts_in

MOST_SETTINGS, MOST_LINES = 12, 30
_PLACES = ("label", "library", "topo", "ranks", "collective", "parameters", "dtype", "op")


def findings(rows: Sequence[Row], grouping: Grouping) -> Iterator[Sheet]:
    sweeps = [sweep for sweep in sweeps_in(rows, grouping) if len(sweep.rows) > 1]
    summaries = [_under_faults(sweep, grouping) for sweep in sweeps[:MOST_SETTINGS]]
    yield from in_order(summaries, lambda table: table.title)
    if len(sweeps) > MOST_SETTINGS:
        yield _sentence(f"{len(sweeps) - MOST_SETTINGS:,} more sweeps are only in the tables.")
    # A sweep's table already counts its failed rows. Wrong results are always listed as well.
    summed_up = {id(row) for sweep in sweeps for row in sweep.rows if row.fault}
    troubled = [
        row
        for row in rows
        if row.status == "wrong"
        or (id(row) not in summed_up and (row.status == "failed" or row.culprit))
    ]
    if troubled:
        yield _failures(troubled, grouping, [c for c in _PLACES if cells.varies(rows, c)])
    elif sweeps:
        yield _sentence("No result was wrong.")
    else:
        yield _sentence("No case was wrong or failed, and nothing was blamed.")
    timed = (row for row in rows if ranked_time(row) and not row.struck)
    settings = grouped(timed, lambda row: (grouping.setting(row), grouping.shape(row)))
    yield from (_winners(same, grouping) for same in settings[:MOST_SETTINGS])
    if len(settings) > MOST_SETTINGS:
        yield _sentence(f"{len(settings) - MOST_SETTINGS:,} more settings are only in the tables.")


def _sentence(text: str) -> Sheet:
    return Sheet([], (), (), (), [text])


def _under_faults(sweep: FaultSweep, grouping: Grouping) -> Sheet:
    """Return a table that sums up a fault sweep, with a line for each algorithm."""
    amount, rows = sweep.varied.amount, sweep.rows
    points: dict[str, dict[float, Survival]] = {}
    for value, same in sweep.points.items():
        for trials in grouped(same, grouping.name):
            points.setdefault(grouping.name(trials[0]), {})[value] = survival.point(trials)

    def is_fastest(value: float, time: float) -> bool:
        times = (own[value].median_time_us for own in points.values() if value in own)
        return time == min(filter(None, times))

    lines = []
    for name, own in points.items():
        timed = {value: time for value, point in own.items() if (time := point.median_time_us)}
        ratios = sorted(filter(None, (point.median_over_bound for point in own.values())))
        harmed = [point for value, point in own.items() if value != amount.harmless]
        total = sum(point.trials for point in harmed)
        wins = [value for value, time in timed.items() if is_fastest(value, time)]
        failing = [value for value, point in own.items() if point.survived < point.trials]
        lines.append(
            {
                "algorithm": name,
                "fastest at": cells.listed(map(amount.spell, wins), 6) if len(points) > 1 else "",
                "time": _span(map(cells.duration, sorted(timed.values()))),
                "×bound": _span(cells.ratio(ratio, "") for ratio in ratios),
                "survived": f"{sum(point.survived for point in harmed)} of {total}",
                "masked": f"{sum(point.masked or 0 for point in harmed)} of {total}",
                "first fails at": amount.spell(failing[0]) if failing else "",
            }
        )
    varied = f"{amount.title}: {_span(map(amount.spell, sweep.points))}"
    title = f"{sweep.varied.faults} · {varied} · size {cells.size(rows[0].bytes)}"
    note = (
        "time and ×bound span the medians over the sweep. survived and masked count the trials "
        "that had a fault."
    )
    return sheet([title, *grouping.heading(rows)], lines, ("algorithm", "fastest at"), [note])


def _span(texts: Iterable[str]) -> str:
    listed = list(texts)
    return cells.span(listed) if listed else ""


def _failures(rows: Sequence[Row], grouping: Grouping, places: Sequence[str]) -> Sheet:
    """Return a table of the rows that were wrong, failed or named a culprit.

    `places` are the columns that tell the page's settings apart.
    """
    key = ("source", "fault", "status", "culprit", *places)
    alike = grouped(rows, lambda row: (grouping.name(row), row.cells(key)))
    alike.sort(key=lambda same: -same[0].severity)
    lines = [
        {
            "result": same[0].status,
            "algorithm": grouping.name(same[0]),
            "sizes": _sizes(same),
            "source": same[0].source,
            **{column: str(getattr(same[0], column) or "") for column in places},
            "fault": same[0].fault,
            "culprit": same[0].culprit,
            "note": same[0].note,
        }
        for same in alike[:MOST_LINES]
    ]
    more = []
    if len(alike) > MOST_LINES:
        more.append(f"{len(alike) - MOST_LINES:,} more are in the tables.")
    return sheet(["Failures and culprits"], lines, lines[0], more)


def _winners(rows: Sequence[Row], grouping: Grouping) -> Sheet:
    """Return a table of the fastest algorithms, with a line for each range of sizes.

    A new line begins wherever the fastest algorithm, or the set of tied algorithms, changes.
    """

    def leaders(contest: list[Row]) -> list[Row]:
        return [row for row, verdict in zip(contest, verdicts_in(contest)) if verdict] or contest

    def names(leading: list[Row]) -> str:
        listed = cells.listed(sorted(map(grouping.name, leading)))
        return f"{listed} (tie)" if len(leading) > 1 else listed

    contests = grouped(sorted(rows, key=lambda row: row.bytes or 0), lambda row: row.bytes)
    lines = []
    for name, run in itertools.groupby(map(leaders, contests), names):
        best = [min(leading, key=lambda row: row.time_us or 0) for leading in run]
        gains = sorted(row.speedup for row in best if row.speedup and row.algo != row.baseline)
        over = f"speedup over {cells.listed(row.baseline for row in rows)}"
        lines.append(
            {
                "sizes": _sizes(best),
                "fastest" if len(rows) > len(contests) else "only algorithm": name,
                "time": cells.span([cells.duration(row.time_us) for row in best]),
                over: cells.span([*map(cells.ratio, gains)]) if gains else "",
            }
        )
    return sheet(grouping.heading(rows), lines, ("fastest", "only algorithm"))


def _sizes(rows: Sequence[Row]) -> str:
    return cells.span(
        [cells.size(row.bytes) for row in sorted(rows, key=lambda row: row.bytes or 0)]
    )
