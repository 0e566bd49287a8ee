"""Finds the fault sweeps among some rows.

A fault sweep is a set of rows whose faults differ in one amount only: their number, the factor of a
slow link, the delay of a late rank, or the share of lost packets.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from allreduce_bench.bench.results.row import Row, grouped
from allreduce_bench.bench.results.survival import faults
from allreduce_bench.errors import InputError
from allreduce_bench.specs import Spec, parse_specs
from allreduce_bench.units import parse_time


@dataclass(frozen=True)
class Amount:
    """An amount is a quantity that a fault sweep can vary, such as the delay of a late rank."""

    title: str  # the name in a table's heading or on an axis
    unit: str  # as a spec writes it
    harmless: int  # the value at which the fault does nothing
    parse: Callable[[str], float]  # from a spec's text to a number in `unit`
    examples: str  # example ranges, for error messages

    def spell(self, value: float) -> str:
        """Return `value` with its unit, as a table shows it."""
        return f"{value:g} {self.unit}".replace(" %", "%").strip()


def _number(text: str) -> float:
    try:
        if 0 <= (number := float(text)) < math.inf:
            return number
    except ValueError:
        pass
    raise InputError(f"'{text}' is not a number from 0 up")


def _percent(text: str) -> float:
    return _number(text[:-1]) if text.endswith("%") else 100 * _number(text)


COUNT = Amount("faults", "", 0, _number, "1..12 or 0..40:10")
# The amounts other than the count, by their keys in a spec
AMOUNTS = {
    "factor": Amount("slow factor", "", 1, _number, "1..16 or 1..81:3"),
    "time": Amount("delay", "ms", 0, lambda t: 1e3 * parse_time(t), "1ms..64ms or 0..80ms:20ms"),
    "rate": Amount("loss", "%", 0, _percent, "0.5%..8% or 0..4%:1%"),
}


@dataclass(frozen=True)
class Varied:
    """This says what a fault sweep varies: which quantity, and of which faults."""

    amount: Amount
    faults: str  # the `fault` cell without the amount
    harmless: str  # the `fault` cell of the rows in which the amount does no harm


@dataclass(frozen=True)
class FaultSweep:
    varied: Varied
    points: Mapping[float, Sequence[Row]]  # the rows at each amount, from the smallest amount up

    @property
    def rows(self) -> list[Row]:
        return [row for rows in self.points.values() for row in rows]


def fault_sweeps(rows: Sequence[Row]) -> tuple[list[FaultSweep], list[Row]]:
    """Return the fault sweeps among the rows of one setting, and the other rows with faults.

    A sweep is a set of rows whose faults differ in only one quantity, such as a delay. A row that
    fits several sweeps goes to the sweep with the most points. Rows that lack the sweep's fault are
    added as its first point. Random faults always make a sweep, even if it has only one point.
    """
    by_cell = {same[0].fault: same for same in grouped(rows, lambda row: row.fault)}
    candidates: dict[Varied, dict[str, float]] = defaultdict(dict)
    for cell in by_cell:
        for varied, value in _readings(cell):
            candidates[varied][cell] = value
    sweeps, taken, shown = [], set[str](), set[str]()
    for varied, values in sorted(candidates.items(), key=lambda each: -len({*each[1].values()})):
        values = {cell: value for cell, value in values.items() if cell not in taken}
        is_random = varied.amount is COUNT and any(faults(cell).random for cell in values)
        if len({*values.values()}) < 2 and not is_random:
            continue
        taken |= values.keys()
        if varied.harmless in by_cell and varied.amount.harmless not in values.values():
            values[varied.harmless] = varied.amount.harmless
        shown |= values.keys()
        points: dict[float, list[Row]] = defaultdict(list)
        for cell in sorted(values, key=values.__getitem__):
            points[values[cell]] += by_cell[cell]
        sweeps.append(FaultSweep(varied, dict(points)))
    return sweeps, [row for row in rows if row.fault and row.fault not in shown]


@functools.lru_cache(maxsize=4096)
def _readings(cell: str) -> list[tuple[Varied, float]]:
    """Return each quantity that a sweep could vary in this `fault` cell, with its value.

    For example, a spec with `factor=4` could be the point 4 of a sweep over the factor, or the
    point 1 of a sweep over the number of faults.
    """
    try:
        specs = parse_specs(cell)
        return [*_counts(cell, specs), *_other_amounts(specs)]
    except InputError:  # the cell is empty, or is free text and not a spec
        return []


def _counts(cell: str, specs: Sequence[Spec]) -> Iterator[tuple[Varied, float]]:
    """Yield the number of faults as a quantity that a sweep could vary.

    Nothing is yielded unless a fault is random, or all the faults are equal apart from their rank
    or link.
    """
    if (facts := faults(cell)).random:
        yield Varied(COUNT, facts.kinds, ""), facts.count
    elif len(kinds := {str(_without(spec, "rank", "link")) for spec in specs}) == 1:
        yield Varied(COUNT, kinds.pop(), ""), len(specs)


def _other_amounts(specs: Sequence[Spec]) -> Iterator[tuple[Varied, float]]:
    """Yield the slow factor, the delay and the loss rate that the specs give, with their values.

    A quantity is skipped if two specs give different values for it.
    """
    for key, amount in AMOUNTS.items():
        texts = {text for spec in specs for name, text in spec.values if name == key}
        if len(texts) == 1:
            rest = ",".join(str(_without(spec, key)) for spec in specs)
            others = ",".join(str(spec) for spec in specs if key not in dict(spec.values))
            yield Varied(amount, rest, others), float(f"{amount.parse(texts.pop()):.12g}")


def _without(spec: Spec, *keys: str) -> Spec:
    return Spec(spec.name, tuple(pair for pair in spec.values if pair[0] not in keys))
