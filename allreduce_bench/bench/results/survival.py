"""The one rule for survival and slowdown over trials of faults."""

import functools
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from allreduce_bench.bench.results.row import CONTEST, Row, grouped
from allreduce_bench.bench.results.rules import is_trial
from allreduce_bench.bench.results.statistics import ranked_time
from allreduce_bench.bench.results.writing import output
from allreduce_bench.errors import InputError
from allreduce_bench.results_format import CORRECT
from allreduce_bench.specs import Spec, parse_specs
from allreduce_bench.tables import line


@dataclass(frozen=True)
class Survival:
    """One point of a curve. The interval is Wilson's at 95%; slowdowns are the survivors'."""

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


@dataclass(frozen=True)
class Faults:
    """What a `fault` cell says."""

    count: int
    random: bool  # whether any of them is drawn
    kinds: str  # the cell without its counts: the same along a curve


@functools.cache
def faults(cell: str) -> Faults:
    try:
        specs = parse_specs(cell)
        count = sum(int(dict(spec.values).get("count", 1)) for spec in specs)
    except (InputError, ValueError):  # empty, or somebody's own words for one fault
        return Faults(int(bool(cell)), False, cell)
    random = any(value.lower() == "random" for spec in specs for _, value in spec.values)
    kinds = (Spec(s.name, tuple(pair for pair in s.values if pair[0] != "count")) for s in specs)
    return Faults(count, random, ",".join(map(str, kinds)))


def slowdowns(trials: Iterable[Row]) -> list[float]:
    """Each survivor's time after the fault over its time before."""
    return [t / row.healthy_us for row in trials if (t := ranked_time(row)) and row.healthy_us]


def point(trials: Sequence[Row]) -> Survival:
    """For one or more trials of one case."""
    first, slower = trials[0], slowdowns(trials)
    survived = sum(row.status in CORRECT for row in trials)
    return Survival(
        *(first.source, first.topo, first.ranks, first.algo, first.bytes, first.fault),
        faults(first.fault).count,
        len(trials),
        survived,
        survived / len(trials),
        *_wilson(survived, len(trials)),
        statistics.median(slower) if slower else None,
        max(slower, default=None),
    )


def survival(rows: Iterable[Row]) -> list[Survival]:
    """The curve's points, one for each case that has trials."""
    cases = grouped(filter(is_trial, rows), lambda row: row.cells(("algo", *CONTEST)))
    return list(map(point, cases))


def write_curve(points: Iterable[Survival], target: Path | str) -> None:
    """'-' is stdout."""
    with output(str(target)) as stream:
        stream.write(line(field.name for field in fields(Survival)))
        stream.writelines(line(astuple(one)) for one in points)


def _wilson(successes: int, trials: int, z: float = 1.96) -> tuple[float, float]:
    centre = successes + z * z / 2
    spread = z * math.sqrt(successes * (trials - successes) / trials + z * z / 4)
    scale = trials + z * z
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)
