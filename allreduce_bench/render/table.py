"""The table of `arb run`, `arb sim` and `arb report`: a line per size and algorithm."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from allreduce_bench.render import cells
from allreduce_bench.render.fault_table import fault_sheets
from allreduce_bench.render.footnotes import Footnotes, plans
from allreduce_bench.render.sheet import Sheet, print_sheets, sheet
from allreduce_bench.results.csv_file import cell
from allreduce_bench.results.row import CASE, SETTING, Row
from allreduce_bench.results.statistics import ranked_time, standings

# Rows share a table when these agree, and their topologies differ at most in size.
SHARED = tuple(
    column
    for column in SETTING + CASE
    if column not in ("plan", "algo", "bytes", "ranks", "hosts", "topo", "fault")
)


@dataclass(frozen=True)
class Grouping:
    versus: tuple[str, ...] = ()  # columns that name the rivals, beside `algo`
    free: tuple[str, ...] = ()  # columns in which rivals may differ
    detail: bool = False  # add the speedup's interval and the crossovers

    def name(self, row: Row) -> str:
        values = (getattr(row, column) for column in self.versus)
        extra = ", ".join(filter(None, (v if isinstance(v, str) else cell(v) for v in values)))
        return f"{row.algo} ({extra})" if extra else row.algo

    def setting(self, row: Row) -> tuple[object, ...]:
        """What the rows of one table share."""
        topo = "" if "topo" in self.free else cells.family(row.topo)
        return (topo, *(getattr(row, column) for column in SHARED if column not in self.free))

    def contest(self, row: Row) -> tuple[object, ...]:
        """What the rows of one table share when they are ranked against each other."""
        columns = ("ranks", "hosts", "topo", "bytes")
        return tuple(getattr(row, column) for column in columns if column not in self.free)


def print_rows(rows: Sequence[Row], notes: Sequence[str] = ()) -> None:
    """Print `notes`, then a table for each setting."""
    print_sheets(sheets(rows, Grouping(), notes), notes)


def sheets(rows: Sequence[Row], grouping: Grouping, said: Sequence[str] = ()) -> Iterator[Sheet]:
    """A table for each setting. Notes that were `said` already are not repeated."""
    settings = defaultdict(list)
    for row in rows:
        settings[grouping.setting(row), bool(row.fault or row.status == "recovered")].append(row)
    for (_, struck), same in settings.items():
        if struck:
            yield from fault_sheets(same, grouping.name, said)
            continue
        shapes = defaultdict(list)
        for row in same:
            shapes[grouping.contest(row)[:-1]].append(row)
        scaling = len(shapes) == len({row.ranks for row in same})  # one shape a rank count
        for part in [same] if scaling else shapes.values():
            yield _times(part, grouping, said)


def _times(rows: Sequence[Row], grouping: Grouping, said: Sequence[str]) -> Sheet:
    heading = cells.heading(rows)
    rows, refusals = _without_refused(rows, grouping.name)
    order = {name: i for i, name in enumerate(dict.fromkeys(map(grouping.name, rows)))}
    scaling = "ranks" not in grouping.free and len({row.ranks for row in rows}) > 1
    rows = sorted(
        rows, key=lambda r: (scaling * (r.ranks or 0), r.bytes or 0, order[grouping.name(r)])
    )
    contests = [list(group) for _, group in itertools.groupby(rows, grouping.contest)]
    slow = max((row.busbw_gbs or 0 for row in rows), default=0) < 1
    contested = any(row.algo != row.baseline for row in rows)
    notes = Footnotes(rows, said)
    lines, leaders = [], []
    for contest in contests:
        names = _names(contest, grouping)
        verdicts = _verdicts(contest)
        leaders.append(
            (contest[0], [grouping.name(row) for row, verdict in zip(contest, verdicts) if verdict])
        )
        for row, name, verdict in zip(contest, names, verdicts):
            time, first = ranked_time(row), row is contest[0]
            busbw = row.busbw_gbs if time else None
            result = verdict if row.status == "ok" else row.status
            lines.append(
                {
                    "ranks": str(row.ranks) if scaling and first else "",
                    "size": cells.size(row.bytes) if first else "",
                    "algorithm": name,
                    "time": cells.duration(row.time_us),
                    "95%": cells.margin(row),
                    f"busbw {'MB' if slow else 'GB'}/s": cells.number(
                        busbw and busbw * (1e3 if slow else 1)
                    ),
                    "speedup": cells.ratio(row.speedup) if time and contested else "",
                    "range": _speedup_range(row, contest, grouping) if grouping.detail else "",
                    "×bound": cells.ratio(time / row.bound_us, "") if time and row.bound_us else "",
                    "result": f"{result} {notes.mark(row)}".strip(),
                }
            )
    footer = [
        *(_crossovers(leaders, scaling) if grouping.detail else ()),
        *_baselines(rows),
        *plans(rows, grouping.name),
        *refusals,
        *notes.lines(),
    ]
    return sheet(heading, lines, ("algorithm", "result"), footer)


def _without_refused(
    rows: Sequence[Row], name: Callable[[Row], str]
) -> tuple[list[Row], list[str]]:
    """An algorithm that is unsupported throughout gets one footnote instead of a line a size."""
    ran = {name(row) for row in rows if row.status != "unsupported"}
    reasons = {name(row): row.note for row in reversed(rows) if name(row) not in ran}
    refusals = [f"{algo} is unsupported: {why}".rstrip(": ") for algo, why in reasons.items()]
    return [row for row in rows if name(row) in ran], refusals[::-1]


def _names(contest: Sequence[Row], grouping: Grouping) -> list[str]:
    """Rows of one algorithm that were not pooled are told apart by plan, or else by run."""
    namesakes = defaultdict(list)
    for row in contest:
        namesakes[grouping.name(row)].append(row)

    def name(row: Row) -> str:
        for column in ("plan", "run"):
            values = {getattr(other, column) for other in namesakes[grouping.name(row)]}
            if len(values) > 1 and getattr(row, column):
                return f"{grouping.name(row)} ({getattr(row, column)})"
        return grouping.name(row)

    return list(map(name, contest))


def _verdicts(contest: Sequence[Row]) -> list[str]:
    times = np.array([(ranked_time(r), r.ci_low_us, r.ci_high_us) for r in contest], dtype=float)
    return standings(np.zeros(len(contest), int), *times.T).tolist()


def _speedup_range(row: Row, contest: Sequence[Row], grouping: Grouping) -> str:
    """The speedups that the intervals of the row and of its baseline allow."""
    if not row.speedup or row.algo == row.baseline:
        return ""
    name = grouping.name(replace(row, algo=row.baseline))
    bases = [other for other in contest if grouping.name(other) == name and ranked_time(other)]
    if len(bases) != 1:
        return ""
    (base,) = bases
    if not (base.ci_low_us and base.ci_high_us and row.ci_low_us and row.ci_high_us):
        return ""
    low, high = base.ci_low_us / row.ci_high_us, base.ci_high_us / row.ci_low_us
    return f"{cells.ratio(low, '')}–{cells.ratio(high, '')}"


def _baselines(rows: Sequence[Row]) -> Iterator[str]:
    if baselines := {row.baseline for row in rows if row.speedup} - {"", "vendor"}:
        yield f"Speedup is against {cells.listed(sorted(baselines))}."


def _crossovers(leaders: Sequence[tuple[Row, list[str]]], scaling: bool) -> Iterator[str]:
    """Where the clear winner changes. Sizes with a tie belong to neither side."""
    clear = [(row, names[0]) for row, names in leaders if len(names) == 1]
    for (before, loser), (after, winner) in itertools.pairwise(clear):
        if loser != winner and (before.ranks == after.ranks or not scaling):
            where = f"{cells.size(before.bytes)} and {cells.size(after.bytes)}"
            ranks = f" on {after.ranks} ranks" if scaling else ""
            yield f"Crossover: {winner} overtakes {loser} between {where}{ranks}."
