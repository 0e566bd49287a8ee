"""Reliability curves: survival and slowdown against the number of random faults.

A curve is ordinary rows, one per trial. `fault` is the random spec with its count, and `culprit`
names what was drawn. `arb sim` and `arb check` both draw their trials here.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from allreduce_bench.bench.faults.fault import Fault
from allreduce_bench.bench.faults.spec import MAX_COUNT, resolve_faults
from allreduce_bench.errors import InputError
from allreduce_bench.specs import Spec
from allreduce_bench.topology.graph import Topology
from allreduce_bench.units import parse_count

DEFAULT_TRIALS = 100
MAX_TRIALS = 100_000  # over all counts of a curve


@dataclass(frozen=True)
class Trial:
    """One draw of the faults."""

    fault: str  # the `fault` column
    faults: tuple[Fault, ...]

    @property
    def culprit(self) -> str:
        return ", ".join(fault.culprit for fault in self.faults)


def is_curve(specs: Sequence[Spec], trials: int | None) -> bool:
    """Return whether these faults ask for a curve: with `--trials`, or with a range of counts."""
    if trials is None:
        return any(len(_counted(spec)) > 1 for spec in specs)
    return any(value.lower() == "random" for spec in specs for _, value in spec.values)


def draw_trials(
    specs: Sequence[Spec], topology: Topology, trials: int | None, seed: int
) -> list[Trial]:
    """Draw the faults, `trials` times for each count of a curve.

    If the faults ask for no curve, return the one draw that `arb run` would make.
    """
    repeats = (trials or DEFAULT_TRIALS) if is_curve(specs, trials) else 1
    counts = [_counted(spec) for spec in specs]
    total = repeats * math.prod(map(len, counts))
    if total > MAX_TRIALS:
        raise InputError(f"{total} trials are above the limit of {MAX_TRIALS}; lower --trials")
    return [
        Trial(",".join(map(str, together)), resolve_faults(together, topology, seed + (n << 32)))
        for together in itertools.product(*counts)
        for n in range(repeats)
    ]


def _counted(spec: Spec) -> list[Spec]:
    """Return a spec for each count in a range.

    `count=1..12` means each count from 1 to 12, and `count=0..40:10` means every tenth.
    """
    values = dict(spec.values)
    first, dots, rest = values.get("count", "").partition("..")
    if not dots:
        return [spec]
    last, _, stride = rest.partition(":")
    low, high, step = map(parse_count, (first, last, stride or "1"))
    if not low <= high <= MAX_COUNT or not step:
        raise InputError(f"{spec}: write counts as 1..12 or 0..40:10, up to {MAX_COUNT}")
    counts = range(low, high + 1, step)
    return [Spec(spec.name, tuple((values | {"count": str(n)}).items())) for n in counts]
