"""What happened under faults: one line a case, or a survival rate where a case has many trials."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence

from allreduce_bench.render import cells
from allreduce_bench.render.footnotes import Footnotes, plans
from allreduce_bench.render.sheet import Sheet, sheet
from allreduce_bench.results.row import CORRECT, Row
from allreduce_bench.results.statistics import ranked_time

_WORDS = ("fault", "algorithm", "result", "culprit")


def fault_sheets(
    rows: Sequence[Row], name: Callable[[Row], str], said: Sequence[str]
) -> list[Sheet]:
    """The tables for the rows of one setting that met a fault."""
    trials = defaultdict(list)
    for row in rows:
        trials[row.fault, row.ranks, row.bytes, name(row)].append(row)
    if len(trials) < len(rows):
        return [_survival(rows, list(trials.values()), name)]
    by_fault = defaultdict(list)
    for row in rows:
        by_fault[row.fault, row.ranks].append(row)
    return [_outcomes(same, name, said) for same in by_fault.values()]


def _outcomes(rows: Sequence[Row], name: Callable[[Row], str], said: Sequence[str]) -> Sheet:
    notes = Footnotes(rows, said)
    lines = [
        {
            "size": cells.size(row.bytes),
            "algorithm": name(row),
            "result": f"{row.status} {notes.mark(row)}".strip(),
            "before": cells.duration(row.healthy_us),
            "after": cells.duration(row.time_us),
            "detect": cells.duration(row.detect_ms and row.detect_ms * 1e3),
            "recover": cells.duration(row.recover_ms and row.recover_ms * 1e3),
            "culprit": row.culprit,
        }
        for row in rows
    ]
    survivors = {row.survivors for row in rows} - {None, rows[0].ranks}
    fault = [
        f"fault {rows[0].fault}" if rows[0].fault else "no fault was injected",
        cells.listed(f"{row.injection} injection" for row in rows if row.injection),
        f"{cells.listed(map(str, survivors))} ranks left" if survivors else "",
    ]
    title = [*cells.heading(rows), " · ".join(filter(None, fault))]
    return sheet(title, lines, _WORDS, [*plans(rows, name), *notes.lines()])


def _survival(rows: Sequence[Row], cases: list[list[Row]], name: Callable[[Row], str]) -> Sheet:
    scaling, sizes = (len({getattr(row, c) for row in rows}) > 1 for c in ("ranks", "bytes"))
    lines = []
    for trials in cases:
        first = trials[0]
        survived = sum(row.status in CORRECT for row in trials)
        slowdowns = [t / r.healthy_us for r in trials if (t := ranked_time(r)) and r.healthy_us]
        recoveries = [row.recover_ms * 1e3 for row in trials if row.recover_ms]
        wrong = sum(row.status == "wrong" for row in trials)
        lines.append(
            {
                "fault": first.fault,
                "ranks": str(first.ranks) if scaling else "",
                "size": cells.size(first.bytes) if sizes else "",
                "algorithm": name(first),
                "trials": str(len(trials)),
                "survived": f"{100 * survived / len(trials):.4g}%",
                "wrong": str(wrong or ""),
                "slowdown": cells.ratio(statistics.median(slowdowns) if slowdowns else None),
                "worst": cells.ratio(max(slowdowns, default=None)),
                "recover": cells.duration(statistics.median(recoveries) if recoveries else None),
            }
        )
    at = "" if sizes else f" at size {cells.size(rows[0].bytes)}"
    note = f"Slowdown{at}: the survivors' median of time after over time before."
    return sheet(cells.heading(rows), lines, _WORDS, [note])
