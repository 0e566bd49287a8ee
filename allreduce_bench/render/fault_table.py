"""Tables of what happened under faults.

A case gets one line: its outcome, or its survival rate if it has many trials.
"""

import statistics
from collections.abc import Sequence

from allreduce_bench.bench.results import survival
from allreduce_bench.bench.results.row import Row, grouped
from allreduce_bench.render import cells
from allreduce_bench.render.footnotes import Footnotes, plans, refusals
from allreduce_bench.render.grouping import Grouping
from allreduce_bench.render.sheet import Sheet, sheet

_WORDS = ("fault", "algorithm", "result", "culprit")


def fault_sheets(rows: Sequence[Row], grouping: Grouping, said: Sequence[str]) -> list[Sheet]:
    """Return the tables for the rows of one setting that met a fault.

    The notes in `said` have been printed already, and are not repeated.
    """
    cases = grouped(rows, lambda row: (row.fault, row.ranks, row.bytes, grouping.name(row)))
    if rows[0].fault and len(cases) < len(rows):
        return [_survival(rows, cases, grouping)]
    return [_outcomes(same, grouping, said) for same in grouped(rows, lambda r: (r.fault, r.ranks))]


def _outcomes(rows: Sequence[Row], grouping: Grouping, said: Sequence[str]) -> Sheet:
    """Return a table with each row's result, and its times before and after the fault."""
    notes, size = Footnotes(rows, said), cells.sizes(rows)
    lines = [
        {
            "size": size(row.bytes),
            "algorithm": grouping.name(row),
            "result": f"{row.status} {notes.mark(row)}".strip(),
            "before": cells.duration(row.healthy_us),
            "after": cells.duration(row.time_us),
            "detect": cells.duration(row.detect_ms and row.detect_ms * 1e3),
            "recover": cells.duration(row.recover_ms and row.recover_ms * 1e3),
            "culprit": row.culprit,
        }
        for row in rows
    ]
    fault = [
        f"fault {rows[0].fault}" if rows[0].fault else "no fault was injected",
        cells.listed(f"{row.injection} injection" for row in rows if row.injection),
        cells.ranks_left(rows) if rows[0].fault else "",
    ]
    title = [*grouping.heading(rows), " · ".join(filter(None, fault))]
    return sheet(title, lines, _WORDS, [*plans(rows, grouping.name), *notes.lines()])


def _survival(rows: Sequence[Row], cases: list[list[Row]], grouping: Grouping) -> Sheet:
    """Return a table with the share of each case's trials that survived."""
    scaling, sizes = cells.varies(rows, "ranks"), cells.varies(rows, "bytes")
    lines = []
    notes: list[str] = []
    for case in cases:
        if not (trials := list(filter(survival.is_trial, case))):
            notes += refusals(case, grouping.name).values()
            continue
        point = survival.point(trials)
        recoveries = [row.recover_ms * 1e3 for row in trials if row.recover_ms]
        lines.append(
            {
                "fault": point.fault,
                "ranks": str(point.ranks) if scaling else "",
                "size": cells.size(point.bytes) if sizes else "",
                "algorithm": grouping.name(trials[0]),
                "trials": str(point.trials),
                "survived": f"{100 * point.survival:.4g}%",
                "wrong": str(sum(row.status == "wrong" for row in trials) or ""),
                "slowdown": cells.ratio(point.median_slowdown),
                "worst": cells.ratio(point.worst_slowdown),
                "recover": cells.duration(statistics.median(recoveries) if recoveries else None),
            }
        )
    at = "" if sizes else f" at size {cells.size(rows[0].bytes)}"
    legend = f"Slowdown{at}: the survivors' median of time after over time before."
    return sheet(grouping.heading(rows), lines, _WORDS, [legend, *dict.fromkeys(notes)])
