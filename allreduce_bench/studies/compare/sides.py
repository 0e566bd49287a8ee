"""This module reads one side of a comparison, that is, the old results or the new results.

For each case it gives the time, the ratio to the baseline's time, and the noise in both.
"""

import math
import operator
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from allreduce_bench.bench.backends.registry import tuning_variables
from allreduce_bench.bench.results import select
from allreduce_bench.bench.results.cases import what_ran
from allreduce_bench.bench.results.frame import load, to_rows
from allreduce_bench.bench.results.importers.log import Hints
from allreduce_bench.bench.results.pooling import worst_pool
from allreduce_bench.bench.results.row import CASE, CONTEST, SETTING, Row, grouped
from allreduce_bench.bench.results.samples import Key, case_samples, launch_medians
from allreduce_bench.bench.results.significance import Side, side
from allreduce_bench.bench.results.sources import find_sources
from allreduce_bench.bench.results.statistics import ranked_time
from allreduce_bench.bench.results.wording import listed
from allreduce_bench.errors import InputError
from allreduce_bench.results_format import CORRECT
from allreduce_bench.tables import Tell
from allreduce_bench.units import format_size

MAX_ROWS = 200_000
case_of = operator.attrgetter(*CASE)


@dataclass(frozen=True)
class Outcome:
    """This is the result of one case in either the old or the new results.

    If the case's launches ended differently, only those with the worst status count, and `row` is
    one of them. `time` is None if none of them has a correct, timed result. `ratio` is also None if
    the case has no baseline other than itself.
    """

    row: Row
    time: Side | None
    ratio: Side | None  # the case's time divided by the baseline's time

    def cost(self, metric: str) -> Side | None:
        return self.time if metric == "time" else self.ratio


def read_side(
    path: Path, where: Sequence[select.Condition], hints: Hints, tell: Tell
) -> dict[tuple, Outcome]:
    """Read the results under `path`, and return the outcome of each case that matches `where`.

    The keys are the cases' values in the `CASE` columns.
    """
    sources = find_sources([path])
    frame = load(sources, hints, tuning_variables, tell)
    if len(frame) > MAX_ROWS:
        raise InputError(f"{path}: {len(frame):,} rows are above the limit of {MAX_ROWS:,}")
    everything = to_rows(frame)
    # A row's baseline must come from the same run. Where the baseline has several trials, none can
    # be paired with the row, so the row's stored speedup is used.
    alone = {_place(same[0]): same[0] for same in grouped(everything, _place) if len(same) == 1}
    pooled = {(row.run, row.case) for row in everything if (row.launches or 1) > 1}
    medians = {key: launch_medians(samples) for key, samples in case_samples(sources, pooled)}

    ran = dict(zip(everything, what_ran(frame)))
    outcomes = {}
    for launches in grouped(to_rows(select.matching(frame, where)), case_of):
        _require_alike([row for row in launches if ranked_time(row)], ran, path)
        rows = [launches[index] for index in worst_pool(launches)]
        timed = [row for row in rows if ranked_time(row) and rows[0].status in CORRECT]
        times, ratios = [_launches(row, row.time_us or 0, None, medians) for row in timed], []
        for row in timed:
            base = alone.get(_place(replace(row, algo=baseline_of(row))))
            theirs = ranked_time(base)
            speedup = theirs / (row.time_us or 0) if theirs else row.speedup
            if speedup and row.algo != baseline_of(row):
                ratios.append(_launches(row, 1 / speedup, base if theirs else None, medians))
        exact = rows[0].source == "simulated"
        sides = (replace(_joined(each), exact=exact) if each else None for each in (times, ratios))
        outcomes[case_of(rows[0])] = Outcome(rows[0], *sides)
    return outcomes


def _place(row: Row) -> tuple[object, ...]:
    return row.run, row.tuning, row.lost, case_of(row)


def baseline_of(row: Row) -> str:
    return row.baseline or "vendor"


def _require_alike(rows: Sequence[Row], ran: Mapping[Row, int], path: Path) -> None:
    """Raise InputError if the launches of one case differ too much to be merged.

    They must agree in label, machine, library and tuning, and in exactly what ran. `ran` maps each
    row to its number from `what_ran`.
    """
    unrepaired = [row for row in rows if not (row.struck or row.lost)]  # repairs differ by trial
    ran_alike = len({ran[row] for row in unrepaired}) <= 1
    for column in SETTING:
        says_what_ran = column not in CONTEST
        if says_what_ran and ran_alike:
            continue
        own = unrepaired if says_what_ran else rows
        if len(values := list(dict.fromkeys(getattr(row, column) for row in own))) > 1:
            case = f"{rows[0].algo} at size {format_size(rows[0].bytes or 0)}"
            found = listed(map(repr, values))
            raise InputError(
                f"{path}: the launches of {case} differ in {column} ({found}) and cannot be"
                " pooled; name one run, or choose with --where"
            )


def _launches(
    row: Row, cost: float, base: Row | None, medians: dict[Key, dict[int, float]]
) -> Side:
    """Return the statistics of the launches that one row stands for.

    `cost` is the row's time, or its time divided by the time of `base` if `base` is given. The
    noise comes from the launches' own medians, if `medians` has them, or else from the row's
    confidence interval.
    """
    own = medians.get((row.run, row.case), {})
    if base:
        theirs = medians.get((base.run, base.case), {})
        own = {launch: time / theirs[launch] for launch, time in own.items() if theirs.get(launch)}
    levels = [math.log(value) for value in own.values() if 0 < value < math.inf]
    if 1 < len(levels) <= (row.launches or 1):  # any more are launches that the row omits
        # Two rows' medians may come from different launches, so ratios are taken launch by launch.
        return side(levels) if base else replace(side(levels), centre=math.log(cost))
    width = math.hypot(*(_width(one) for one in (row, base) if one))
    if (count := row.launches or 1) == 1:
        return Side(math.log(cost), 1, error=(width / 4) ** 2)
    # The interval is the launches' whole range when they are few, and narrows when they are many.
    deviation = width * max(1 / math.sqrt(count), math.sqrt(count) / 5)
    return Side(math.log(cost), count, (count - 1) * deviation**2)


def _width(row: Row) -> float:
    return abs(math.log(row.ci_high_us / row.ci_low_us)) if row.ci_low_us and row.ci_high_us else 0


def _joined(parts: Sequence[Side]) -> Side:
    """Combine the statistics of several rows of one case, as if all were launches of one run."""
    if len(parts) == 1:
        return parts[0]
    centres, weights = [part.centre for part in parts], [part.launches for part in parts]
    if max(weights) == 1:
        return side(centres)
    mean = statistics.fmean(centres, weights)
    squares = sum(part.squares + part.launches * (part.centre - mean) ** 2 for part in parts)
    return Side(statistics.median(centres), sum(weights), squares)
