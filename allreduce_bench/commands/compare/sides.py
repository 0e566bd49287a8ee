"""One side of a comparison: its cases, each with the levels of its launches."""

import math
import operator
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from allreduce_bench.errors import InputError
from allreduce_bench.render import cells, select
from allreduce_bench.render.frame import load, to_rows
from allreduce_bench.render.samples import Key, case_samples, launch_medians
from allreduce_bench.results.importers.log import Hints
from allreduce_bench.results.row import CASE, CORRECT, SETTING, Row
from allreduce_bench.results.significance import Side, side
from allreduce_bench.results.sources import Tell, find_sources
from allreduce_bench.results.statistics import ranked_time

MAX_ROWS = 200_000
BEST_FIRST = (*CORRECT, "unsupported", "failed", "wrong")
case_of = operator.attrgetter(*CASE)


@dataclass(frozen=True)
class Outcome:
    """A case's launches. `row` is the one that fared worst; `cost` is None if none was timed."""

    row: Row
    cost: Side | None


def read_side(
    path: Path, metric: str, where: Sequence[select.Condition], hints: Hints, tell: Tell
) -> dict[tuple, Outcome]:
    """By case. The cost is the time, or for `speedup` the time over the baseline's."""
    sources = find_sources([path])
    frame = load(sources, hints, tell)
    if len(frame) > MAX_ROWS:
        raise InputError(f"{path}: {len(frame):,} rows are above the limit of {MAX_ROWS:,}")
    everything = {(row.run, case_of(row)): row for row in to_rows(frame)}
    cases = defaultdict(list)
    for row in to_rows(select.matching(frame, where)):
        cases[case_of(row)].append(row)
    pooled = {(row.run, row.case) for row in everything.values() if (row.launches or 1) > 1}
    medians = {key: launch_medians(samples) for key, samples in case_samples(sources, pooled)}

    outcomes = {}
    for case, rows in cases.items():
        timed = [row for row in rows if ranked_time(row)]
        _require_alike(timed, path)
        if metric == "time":
            parts = [_launches(row, row.time_us or 0, None, medians) for row in timed]
        else:
            parts = []
            for row in timed:
                base = everything.get((row.run, case_of(replace(row, algo=baseline_of(row)))))
                theirs = ranked_time(base)
                speedup = theirs / (row.time_us or 0) if theirs else row.speedup
                if speedup and row.algo != baseline_of(row):
                    parts.append(_launches(row, 1 / speedup, base if theirs else None, medians))
        worst = max(rows, key=lambda row: BEST_FIRST.index(row.status))
        cost = replace(_joined(parts), exact=worst.source == "simulated") if parts else None
        outcomes[case] = Outcome(worst, cost)
    return outcomes


def baseline_of(row: Row) -> str:
    return row.baseline or "vendor"


def _require_alike(rows: Sequence[Row], path: Path) -> None:
    for column in SETTING:
        values = list(dict.fromkeys(getattr(row, column) for row in rows))
        if len(values) > 1 and not rows[0].fault:  # each trial of a fault has its own repair
            case = f"{rows[0].algo} at size {cells.size(rows[0].bytes)}"
            found = cells.listed(map(repr, values))
            raise InputError(
                f"{path}: the launches of {case} differ in {column} ({found}) and cannot be"
                " pooled; name one run, or choose with --where"
            )


def _launches(
    row: Row, cost: float, base: Row | None, medians: dict[Key, dict[int, float]]
) -> Side:
    """The row gives the centre. The noise comes from its samples, or else from its interval."""
    own = medians.get((row.run, row.case), {})
    if base:
        theirs = medians.get((base.run, base.case), {})
        own = {launch: time / theirs[launch] for launch, time in own.items() if theirs.get(launch)}
    if len(levels := [math.log(value) for value in own.values() if 0 < value < math.inf]) > 1:
        return replace(side(levels), centre=math.log(cost))
    width = math.hypot(*(_width(one) for one in (row, base) if one))
    if (count := row.launches or 1) == 1:
        return Side(math.log(cost), 1, error=(width / 4) ** 2)
    # The interval is the launches' whole range when they are few, and narrows when they are many.
    deviation = width * max(1 / math.sqrt(count), math.sqrt(count) / 5)
    return Side(math.log(cost), count, (count - 1) * deviation**2)


def _width(row: Row) -> float:
    return abs(math.log(row.ci_high_us / row.ci_low_us)) if row.ci_low_us and row.ci_high_us else 0


def _joined(parts: Sequence[Side]) -> Side:
    """Several rows of one case, as if they had been launches of one run."""
    if len(parts) == 1:
        return parts[0]
    centres, weights = [part.centre for part in parts], [part.launches for part in parts]
    if max(weights) == 1:
        return side(centres)
    mean = statistics.fmean(centres, weights)
    squares = sum(part.squares + part.launches * (part.centre - mean) ** 2 for part in parts)
    return Side(statistics.median(centres), sum(weights), squares)
