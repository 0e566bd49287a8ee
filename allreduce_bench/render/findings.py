"""The top of the HTML page: what went wrong, and the fastest algorithm at each size."""

import itertools
from collections.abc import Iterator, Sequence

from allreduce_bench.bench.results.row import Row, grouped
from allreduce_bench.bench.results.statistics import ranked_time
from allreduce_bench.render import cells
from allreduce_bench.render.grouping import Grouping
from allreduce_bench.render.sheet import Sheet, sheet
from allreduce_bench.render.table import verdicts_in

MOST_SETTINGS, MOST_LINES = 12, 30
_PLACES = ("label", "library", "topo", "ranks", "collective", "dtype", "op")


def findings(rows: Sequence[Row], grouping: Grouping) -> Iterator[Sheet]:
    if troubled := [row for row in rows if row.status in ("wrong", "failed") or row.culprit]:
        yield _failures(troubled, grouping, [c for c in _PLACES if cells.varies(rows, c)])
    else:
        yield Sheet([], (), (), (), ["No case was wrong or failed, and nothing was blamed."])
    timed = (row for row in rows if ranked_time(row) and not row.struck)
    settings = grouped(timed, lambda row: (grouping.setting(row), grouping.shape(row)))
    yield from (_winners(same, grouping) for same in settings[:MOST_SETTINGS])
    if len(settings) > MOST_SETTINGS:
        more = f"{len(settings) - MOST_SETTINGS:,} more settings are only in the tables."
        yield Sheet([], (), (), (), [more])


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
    """Return a table with a line for each range of sizes that has the same winners."""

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
