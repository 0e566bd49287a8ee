"""This module computes how often a case survives injected faults, and how much it slows down."""

import functools
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from allreduce_bench.bench.results.row import CONTEST, Row, grouped
from allreduce_bench.bench.results.rules import is_trial
from allreduce_bench.bench.results.statistics import ranked_time
from allreduce_bench.errors import InputError
from allreduce_bench.results_format import CORRECT
from allreduce_bench.specs import Spec, parse_specs
from allreduce_bench.tables import line
from allreduce_bench.writing import output

# A plot can show the share of trials that survived, or that were masked. These statuses count.
SHARES = {"survived": CORRECT, "masked": ("masked",)}


@dataclass(frozen=True)
class Survival:
    """This is one point of a reliability curve, which sums up all trials of one case.

    A trial is one run of the case with injected faults, and it survives if its result is correct.
    `survival_low` and `survival_high` are the 95% Wilson interval of the share that survived. The
    slowdowns and medians count only the trials that survived.
    """

    source: str
    topo: str
    ranks: int | None
    algo: str
    bytes: int | None
    fault: str
    faults: int
    trials: int
    survived: int
    survival: float
    survival_low: float
    survival_high: float
    median_slowdown: float | None
    worst_slowdown: float | None
    masked: int | None  # None in the CSV of `arb check`, which repairs every fault by replanning
    median_time_us: float | None
    median_over_bound: float | None
    collective: str
    parameters: str


@dataclass(frozen=True)
class Faults:
    """This describes the injected faults that are listed in a row's `fault` column."""

    count: int
    random: bool  # whether any fault has a parameter that is chosen at random
    kinds: str  # the fault specs without `count=`; all points of one curve share this text


@functools.cache
def faults(cell: str) -> Faults:
    """Parse a `fault` cell. Text that is not a fault spec counts as one fault."""
    try:
        specs = parse_specs(cell)
        count = sum(int(dict(spec.values).get("count", 1)) for spec in specs)
    except (InputError, ValueError):  # the cell is empty, or is free text and not a spec
        return Faults(int(bool(cell)), False, cell)
    random = any(value.lower() == "random" for spec in specs for _, value in spec.values)
    kinds = (Spec(s.name, tuple(pair for pair in s.values if pair[0] != "count")) for s in specs)
    return Faults(count, random, ",".join(map(str, kinds)))


def point(trials: Sequence[Row]) -> Survival:
    """Return the survival rate, slowdowns and median time of some fault trials of one case."""
    first = trials[0]
    factors = [ratio for row in trials if (ratio := row.slowdown)]
    survived = sum(row.status in CORRECT for row in trials)
    low, high = wilson(survived, len(trials))
    return Survival(
        source=first.source,
        topo=first.topo,
        ranks=first.ranks,
        algo=first.algo,
        bytes=first.bytes,
        fault=first.fault,
        faults=faults(first.fault).count,
        trials=len(trials),
        survived=survived,
        survival=survived / len(trials),
        survival_low=low,
        survival_high=high,
        median_slowdown=_median(factors),
        worst_slowdown=max(factors, default=None),
        masked=sum(row.status == "masked" for row in trials),
        median_time_us=_median(map(ranked_time, trials)),
        median_over_bound=_median(row.over_bound for row in trials),
        collective=first.collective,
        parameters=first.parameters,
    )


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


def survival(rows: Iterable[Row]) -> list[Survival]:
    """Return the survival statistics of each case that was run with injected faults."""
    cases = grouped(filter(is_trial, rows), lambda row: row.cells(("algo", *CONTEST)))
    return list(map(point, cases))


def write_curve(points: Iterable[Survival], target: Path | str) -> None:
    """Write the points as CSV to `target`, where '-' means stdout."""
    with output(str(target)) as stream:
        stream.write(line(field.name for field in fields(Survival)))
        stream.writelines(line(astuple(one)) for one in points)


def wilson(successes: int, trials: int, z: float = 1.96) -> tuple[float, float]:
    """Return the Wilson score interval of a success rate. The default `z` gives 95%."""
    centre = successes + z * z / 2
    spread = z * math.sqrt(successes * (trials - successes) / trials + z * z / 4)
    scale = trials + z * z
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)
