"""The table of `arb run`, `arb sim` and `arb report`: a line per size and algorithm."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from allreduce_bench.bench.results.row import Row, grouped
from allreduce_bench.bench.results.speedup import Speedup
from allreduce_bench.bench.results.statistics import median_of, ranked_time, standings
from allreduce_bench.elements import is_16_bits
from allreduce_bench.render import cells
from allreduce_bench.render.details import Details, detail_sheets
from allreduce_bench.render.fault_table import fault_sheets
from allreduce_bench.render.footnotes import Footnotes, plans, refusals
from allreduce_bench.render.grouping import TUNED, Grouping, tuning_names
from allreduce_bench.render.sheet import Sheet, print_sheets, sheet

_NEAR_BOUND = 10


def print_rows(
    rows: Sequence[Row], notes: Sequence[str] = (), details: Details = lambda row: ()
) -> None:
    """Print `notes`, then a table for each setting."""
    tunings = tuning_names(row.cells(TUNED) for row in rows)
    grouping = Grouping(tunings=tunings, mixed=cells.varies(rows, "collective"))
    print_sheets([*sheets(rows, grouping, notes), *detail_sheets(rows, details, grouping)], notes)


def sheets(rows: Sequence[Row], grouping: Grouping, said: Sequence[str] = ()) -> Iterator[Sheet]:
    """Yield the tables of results, one or more for each setting.

    `said` holds notes that have been printed already, which the tables do not repeat.
    """
    for same in grouped(rows, lambda row: (grouping.setting(row), row.struck, row.fault != "")):
        shapes = grouped(same, grouping.shape)
        scaling = len(shapes) == len({row.ranks for row in same})  # one topology per rank count
        for part in [same] if scaling else shapes:
            if part[0].struck:
                yield from fault_sheets(part, grouping, said)
            else:
                yield _times(part, grouping, said)


def _times(rows: Sequence[Row], grouping: Grouping, said: Sequence[str]) -> Sheet:
    """Return the table of times for the rows of one setting that had no fault."""
    heading, refused = grouping.heading(rows), refusals(rows, grouping.name)
    rows = [row for row in rows if grouping.name(row) not in refused]
    order = {name: i for i, name in enumerate(dict.fromkeys(map(grouping.name, rows)))}
    scaling = "ranks" not in grouping.free and cells.varies(rows, "ranks")
    rows = sorted(
        rows,
        key=lambda r: ((r.ranks or 0) if scaling else 0, r.bytes or 0, order[grouping.name(r)]),
    )
    contests = grouped(rows, lambda row: (grouping.shape(row), row.bytes))
    slow = max((row.busbw_gbs or 0 for row in rows), default=0) < 1
    contested = any(row.algo != row.baseline for row in rows)
    shows_errors = _is_about_accuracy(rows)
    notes = Footnotes(rows, said)
    lines, leaders, size = [], [], cells.sizes(rows)
    for contest in contests:
        names = _names(contest, grouping)
        verdicts, bounded = verdicts_in(contest), _is_bounded(contest)
        leaders.append(
            (contest[0], [grouping.name(row) for row, verdict in zip(contest, verdicts) if verdict])
        )
        for row, name, verdict in zip(contest, names, verdicts):
            time, first = ranked_time(row), row is contest[0]
            bandwidth = row.busbw_gbs if time else None
            result = verdict if row.status == "ok" else row.status
            lines.append(
                {
                    "ranks": cells.once(str(row.ranks), first) if scaling else "",
                    "size": cells.once(size(row.bytes), first),
                    "algorithm": name,
                    "time": cells.duration(row.time_us),
                    "95%": cells.margin(row),
                    f"busbw {'MB' if slow else 'GB'}/s": cells.number(
                        bandwidth and bandwidth * (1e3 if slow else 1)
                    ),
                    "speedup": cells.ratio(row.speedup) if time and contested else "",
                    "range": _speedup_range(row, contest, grouping) if grouping.detail else "",
                    "×bound": cells.ratio(row.over_bound, "") if bounded else "",
                    "max error": cells.error(row.max_error) if shows_errors else "",
                    "result": f"{result} {notes.mark(row)}".strip(),
                }
            )
    footer = [
        *(_crossovers(leaders, scaling) if grouping.detail else ()),
        *_baselines(rows),
        *_below_the_bound(rows),
        *plans(rows, grouping.name),
        *refused.values(),
        *notes.lines(),
    ]
    return sheet(heading, lines, ("algorithm", "result"), footer)


def _names(contest: Sequence[Row], grouping: Grouping) -> list[str]:
    """Return a label for each of the rows that are compared at one size.

    If one algorithm has several rows, their labels also give the plan, the variant or the run,
    whichever is the first to differ.
    """
    namesakes = {grouping.name(same[0]): same for same in grouped(contest, grouping.name)}

    def name(row: Row) -> str:
        for column in ("plan", "variant", "run"):
            if getattr(row, column) and cells.varies(namesakes[grouping.name(row)], column):
                return f"{grouping.name(row)} ({getattr(row, column)})"
        return grouping.name(row)

    return list(map(name, contest))


def _is_about_accuracy(rows: Sequence[Row]) -> bool:
    """Return whether the table should have a column for rounding errors.

    It should if some row has an error, and some row uses a 16-bit type or the algorithm `stable`.
    """
    matters = any(is_16_bits(row.dtype) or row.algo.partition(":")[0] == "stable" for row in rows)
    return matters and any(row.max_error for row in rows)


def _is_bounded(contest: Sequence[Row]) -> bool:
    """Return whether some row of this size comes within `_NEAR_BOUND` times its lower bound.

    If no row does, latency dominates. The bound counts only bandwidth, so it is not worth showing.
    """
    return any(0 < (ranked_time(row) or 0) <= _NEAR_BOUND * (row.bound_us or 0) for row in contest)


def verdicts_in(contest: Sequence[Row]) -> list[str]:
    """Return "best", "tie" or the empty string for each of the rows that compete at one size."""
    times = np.array([median_of(row) for row in contest])
    return standings(np.zeros(len(contest), int), *times.T).tolist()


def speedup_span(
    row: Row, contest: Sequence[Row], grouping: Grouping
) -> tuple[float, float] | None:
    """Return the lowest and highest speedup of `row` over its baseline that noise allows.

    The range comes from the confidence intervals of both rows. `contest` holds the rows of the same
    size, among which the baseline is looked up. Return None if the range is unknown.
    """
    if not row.speedup or row.algo == row.baseline:
        return None
    name = grouping.name(replace(row, algo=row.baseline))
    bases = [other for other in contest if grouping.name(other) == name and ranked_time(other)]
    if len(bases) != 1:
        return None
    (base,) = bases
    if not (base.ci_low_us and base.ci_high_us and row.ci_low_us and row.ci_high_us):
        return None
    speedup = Speedup.of_intervals(median_of(row), median_of(base))
    return float(speedup.low), float(speedup.high)


def _speedup_range(row: Row, contest: Sequence[Row], grouping: Grouping) -> str:
    return "–".join(cells.ratio(end, "") for end in speedup_span(row, contest, grouping) or ())


def _baselines(rows: Sequence[Row]) -> Iterator[str]:
    if baselines := {row.baseline for row in rows if row.speedup} - {"", "vendor"}:
        yield f"Speedup is against {cells.listed(sorted(baselines))}."


def _below_the_bound(rows: Sequence[Row]) -> Iterator[str]:
    if any((row.over_bound or 1) < cells.BEATS_BOUND for row in rows):
        yield (
            "×bound is below 1: the data took faster paths than the topology has, or the library "
            "reduced it in switches that the topology says only forward."
        )


def _crossovers(leaders: Sequence[tuple[Row, list[str]]], scaling: bool) -> Iterator[str]:
    """Yield a note for each pair of sizes between which the fastest algorithm changes.

    Sizes at which several algorithms tie are skipped.
    """
    clear = [(row, names[0]) for row, names in leaders if len(names) == 1]
    for (before, loser), (after, winner) in itertools.pairwise(clear):
        if loser != winner and (before.ranks == after.ranks or not scaling):
            where = f"{cells.size(before.bytes)} and {cells.size(after.bytes)}"
            ranks = f" on {after.ranks} ranks" if scaling else ""
            yield f"Crossover: {winner} overtakes {loser} between {where}{ranks}."
