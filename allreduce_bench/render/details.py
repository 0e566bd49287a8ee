"""This module builds the extra tables for runs with `--duration` and with `--replay`.

A `--duration` run (a soak) gets a table of its worst stalls. A replay gets a table of the calls
that take most of its time.
"""

from collections.abc import Callable, Iterator, Sequence
from statistics import median

from allreduce_bench.bench.results.details import Detail, Interval, Share, SoakStall, moment
from allreduce_bench.bench.results.row import Row, grouped
from allreduce_bench.bench.results.statistics import ranked_time
from allreduce_bench.render import cells
from allreduce_bench.render.grouping import Grouping
from allreduce_bench.render.sheet import Sheet, sheet
from allreduce_bench.units import format_count

MOST_STALLS, MOST_SHARES = 10, 15
Details = Callable[[Row], Sequence[Detail]]


def detail_sheets(rows: Sequence[Row], details: Details, grouping: Grouping) -> Iterator[Sheet]:
    for same in grouped(rows, lambda row: (grouping.setting(row), grouping.shape(row))):
        every = [(row, detail) for row in same for detail in details(row)]
        if any(isinstance(detail, Interval) for _, detail in every):
            yield _stalls(same, [(r, d) for r, d in every if isinstance(d, SoakStall)], grouping)
        if shares := [(r, d) for r, d in every if isinstance(d, Share) and ranked_time(r)]:
            yield _shares(shares, grouping)


def interval_line(row: Row, interval: Interval) -> str:
    """Return the progress line that a `--duration` run prints at the end of each interval."""
    figures = {"median": interval.time_us, "p99": interval.p99_us, "worst": interval.max_us}
    listed = ", ".join(f"{name} {cells.duration(us)}" for name, us in figures.items() if us)
    case = f"{row.algo} at {cells.size(row.bytes)}"
    counted = format_count(interval.samples, "sample")
    return f"{moment(interval.clock):%H:%M:%S} {case}: {counted}, {listed}; {row.status}"


def _stalls(rows: Sequence[Row], stalls: list[tuple[Row, SoakStall]], grouping: Grouping) -> Sheet:
    """Return a table of the worst stalls, ranked by how far each exceeds its case's median time."""
    stalls.sort(key=lambda each: (each[0].time_us or 0) - each[1].time_us)
    lines = [
        {
            "clock": stall.clock.replace("T", " ")[:23],
            "size": cells.size(row.bytes),
            "algorithm": grouping.name(row),
            "took": cells.duration(stall.time_us),
            "during": stall.during,
            "late": stall.late or "unknown",
        }
        for row, stall in stalls[:MOST_STALLS]
    ]
    notes = [] if lines else ["No call took three times its median, and no rank stood still."]
    title = f"Worst stalls · {grouping.heading(rows)[0]}"
    return sheet([title], lines, ("clock", "algorithm", "during", "late"), notes)


def _shares(shares: list[tuple[Row, Share]], grouping: Grouping) -> Sheet:
    """Return a table of the time that a replay spent on each kind and size of call.

    The calls on which the baseline algorithm spent most time come first.
    """
    rows = [same[0][0] for same in grouped(shares, lambda each: grouping.name(each[0]))]
    base = next((row for row in rows if row.algo == rows[-1].baseline), rows[0])

    def call(each: tuple[Row, Share]) -> tuple[object, ...]:
        share = each[1]
        what = share.collective, share.parameters, share.dtype, share.op
        return *what, share.bytes, share.ranks, share.groups

    table = []
    for same in grouped(shares, call):
        by_name = grouped(same, lambda each: grouping.name(each[0]))
        times = {grouping.name(own[0][0]): median(s.time_us for _, s in own) for own in by_name}
        table.append((times.get(grouping.name(base), 0.0), same[0][1], times))
    total = sum(time for time, _, _ in table)
    table.sort(key=lambda line: -line[0])
    operators = {share.op for _, share in shares if share.op}
    lines = [
        {
            "collective": f"{share.collective} {share.parameters}".strip(),
            "type": share.dtype,
            "op": share.op if len(operators) > 1 else "",
            "size": cells.size(share.bytes),
            "groups": share.groups and f"{share.groups} of {share.ranks}",
            "calls": f"{share.calls:,}",
            "share": f"{time / total:.0%}" if total else "",
        }
        | {f"{name} ": cells.duration(times.get(name)) for name in map(grouping.name, rows)}
        for time, share, times in table[:MOST_SHARES]
    ]
    notes = [f"share: of {grouping.name(base)}'s time. Times are of all the calls on a line."]
    if rest := table[MOST_SHARES:]:
        part = sum(time for time, _, _ in rest) / total if total else 0
        notes.append(f"{len(rest)} more sizes take {part:.0%}; {Share.file} has them.")
    notes += [_saving(row, base, grouping) for row in rows if row is not base]
    title = f"Where the time goes · {grouping.heading(rows)[0]}"
    return sheet([title], lines, ("collective", "type", "op", "groups"), notes)


def _saving(row: Row, base: Row, grouping: Grouping) -> str:
    """Say how much time `row` saves or adds, compared with the baseline `base`."""
    theirs = base.time_us or 0
    saved = theirs - (row.time_us or 0)
    verb, towards = ("saves", "of") if saved >= 0 else ("adds", "to")
    amounts = f"{cells.duration(abs(saved))} {towards} {cells.duration(theirs)}"
    return (
        f"{grouping.name(row)} {verb} {abs(saved) / theirs:.0%} {towards} the communication time "
        f"of {grouping.name(base)}: {amounts}."
    )
