"""Survival and slowdown over trials of random faults."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from allreduce_bench.results.csv_file import line, output
from allreduce_bench.results.row import CORRECT, Row
from allreduce_bench.specs import parse_specs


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


def survival(rows: Iterable[Row]) -> list[Survival]:
    """The curve's points, one for each case that has trials."""
    cases: dict[tuple, list[Row]] = defaultdict(list)
    for row in rows:
        if row.fault and row.status != "unsupported":
            cases[row.source, row.topo, row.ranks, row.algo, row.bytes, row.fault].append(row)
    return list(_points(cases))


def write_curve(points: Iterable[Survival], target: Path | str) -> None:
    """'-' is stdout."""
    with output(str(target)) as stream:
        stream.write(line(field.name for field in fields(Survival)))
        stream.writelines(line(astuple(point)) for point in points)


def _points(cases: dict[tuple, list[Row]]) -> Iterator[Survival]:
    for (source, topo, ranks, algo, size, fault), rows in cases.items():
        alive = [row for row in rows if row.status in CORRECT]
        slowdowns = [r.time_us / r.healthy_us for r in alive if r.time_us and r.healthy_us]
        yield Survival(
            source,
            topo,
            ranks,
            algo,
            size,
            fault,
            sum(int(dict(spec.values).get("count", 1)) for spec in parse_specs(fault)),
            len(rows),
            len(alive),
            len(alive) / len(rows),
            *_wilson(len(alive), len(rows)),
            statistics.median(slowdowns) if slowdowns else None,
            max(slowdowns, default=None),
        )


def _wilson(successes: int, trials: int, z: float = 1.96) -> tuple[float, float]:
    centre = successes + z * z / 2
    spread = z * math.sqrt(successes * (trials - successes) / trials + z * z / 4)
    scale = trials + z * z
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)
