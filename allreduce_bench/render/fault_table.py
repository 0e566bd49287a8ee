"""This module builds the tables of what happened under faults.

A case gets one line: its outcome, or the statistics of its trials if it has several. Cases whose
faults differ in only one quantity, such as a delay, form a fault sweep. They share one table, which
is sorted by that quantity.
"""

import statistics
from collections.abc import Callable, Iterator, Sequence

from allreduce_bench.bench.results import survival
from allreduce_bench.bench.results.fault_sweeps import FaultSweep, fault_sweeps
from allreduce_bench.bench.results.row import Row, grouped
from allreduce_bench.render import cells
from allreduce_bench.render.footnotes import Footnotes, plans, refusals
from allreduce_bench.render.grouping import Grouping
from allreduce_bench.render.sheet import Cell, Sheet, sheet

_WORDS = ("fault", "algorithm", "result", "culprit")

# A function that returns the first cells of a row's line, by column name. They name the fault.
FaultCells = Callable[[Row], dict[str, str]]


def fault_sheets(rows: Sequence[Row], grouping: Grouping, said: Sequence[str]) -> Iterator[Sheet]:
    """Yield the tables for the rows of one setting that met a fault.

    The notes in `said` have been printed already, and are not repeated.
    """
    sweeps, others = fault_sweeps(rows) if rows[0].fault else ([], list(rows))
    for sweep in sweeps:
        if len(sweep.points) > 1:
            yield from _sweep(sweep, grouping, said)
        else:
            others += sweep.rows
    if others and others[0].fault and _has_trials(others, grouping):
        yield _trials(others, grouping, "", lambda row: {"fault": row.fault})
        return
    for same in grouped(others, lambda row: (row.fault, row.ranks)):
        fault = f"fault {same[0].fault}" if same[0].fault else "no fault was injected"
        yield _outcomes(same, grouping, said, fault, lambda row: {})


def sweeps_in(rows: Sequence[Row], grouping: Grouping) -> Iterator[FaultSweep]:
    """Yield the fault sweeps of each setting and size. Unsupported cases are left out."""
    ran = (row for row in rows if row.status != "unsupported")
    for same in grouped(ran, lambda row: (grouping.setting(row), grouping.shape(row), row.bytes)):
        yield from fault_sweeps(same)[0]


def _has_trials(rows: Sequence[Row], grouping: Grouping) -> bool:
    return len({(row.fault, row.ranks, row.bytes, grouping.name(row)) for row in rows}) < len(rows)


def _sweep(sweep: FaultSweep, grouping: Grouping, said: Sequence[str]) -> Iterator[Sheet]:
    """Yield a table of one fault sweep for each rank count and size."""
    amount, fault = sweep.varied.amount, f"fault {sweep.varied.faults}"
    values = {row.fault: value for value, rows in sweep.points.items() for row in rows}

    def first_cell(row: Row) -> dict[str, str]:
        return {amount.title: Cell(amount.spell(values[row.fault]), values[row.fault])}

    for same in grouped(sweep.rows, lambda row: (row.ranks, row.bytes)):
        title = f"{fault} · size {cells.size(same[0].bytes)}"
        if len({(values[row.fault], grouping.name(row)) for row in same}) < len(same):
            yield _trials(same, grouping, title, first_cell)
        else:
            yield _outcomes(same, grouping, said, title, first_cell)


def _outcomes(
    rows: Sequence[Row], grouping: Grouping, said: Sequence[str], fault: str, start: FaultCells
) -> Sheet:
    """Return a table with each row's result, and its times before and after the fault."""
    notes, size = Footnotes(rows, said), cells.sizes(rows)
    lines = [
        (start(row) or {"size": size(row.bytes)})
        | {
            "algorithm": grouping.name(row),
            "result": f"{row.status} {notes.mark(row)}".strip(),
            "before": cells.duration(row.healthy_us),
            "after": cells.duration(row.time_us),
            "×bound": cells.ratio(row.over_bound, ""),
            "detect": cells.duration(row.detect_ms and row.detect_ms * 1e3),
            "recover": cells.duration(row.recover_ms and row.recover_ms * 1e3),
            "culprit": row.culprit,
        }
        for row in rows
    ]
    parts = [
        fault,
        cells.listed(f"{row.injection} injection" for row in rows if row.injection),
        cells.ranks_left(rows) if rows[0].fault else "",
    ]
    title = [*grouping.heading(rows), " · ".join(filter(None, parts))]
    return sheet(title, lines, _WORDS, [*plans(rows, grouping.name), *notes.lines()])


def _trials(rows: Sequence[Row], grouping: Grouping, fault: str, start: FaultCells) -> Sheet:
    """Return a table with the share of each case's trials that survived, and their times."""
    scaling, sizes = cells.varies(rows, "ranks"), cells.varies(rows, "bytes")
    lines = []
    notes: list[str] = []
    for case in grouped(rows, lambda r: (*start(r).values(), r.ranks, r.bytes, grouping.name(r))):
        if not (trials := list(filter(survival.is_trial, case))):
            notes += refusals(case, grouping.name).values()
            continue
        point = survival.point(trials)
        recoveries = [row.recover_ms * 1e3 for row in trials if row.recover_ms]
        lines.append(
            start(trials[0])
            | {
                "ranks": str(point.ranks) if scaling else "",
                "size": cells.size(point.bytes) if sizes else "",
                "algorithm": grouping.name(trials[0]),
                "trials": str(point.trials),
                "survived": cells.share(point.survived, point.trials),
                "masked": cells.share(point.masked or 0, point.trials),
                "wrong": str(sum(row.status == "wrong" for row in trials) or ""),
                "time": cells.duration(point.median_time_us),
                "×bound": cells.ratio(point.median_over_bound, ""),
                "slowdown": cells.ratio(point.median_slowdown),
                "worst": cells.ratio(point.worst_slowdown),
                "recover": cells.duration(statistics.median(recoveries) if recoveries else None),
            }
        )
    title = [fault or ("" if sizes else f"size {cells.size(rows[0].bytes)}")]
    if len(counts := {line["trials"] for line in lines}) == 1:
        title.append(f"{counts.pop()} trials each")
        lines = [line | {"trials": ""} for line in lines]
    legend = (
        "masked: a redundant copy finished the call. time, ×bound and slowdown (time after over "
        "time before) are medians of the trials that survived; worst is the largest slowdown."
    )
    heading = [*grouping.heading(rows), " · ".join(filter(None, title))]
    return sheet([*filter(None, heading)], lines, _WORDS, [legend, *dict.fromkeys(notes)])
