"""Reliability curves: survival and slowdown against the number of random faults.

A curve is stored as ordinary rows, one for each trial. The `fault` column holds the random spec
with its count, and `culprit` names the ranks or links that were drawn. `arb sim` and `arb check`
both draw their trials here.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from allreduce_bench.bench.faults.fault import Fault
from allreduce_bench.bench.faults.spec import resolve_faults
from allreduce_bench.errors import InputError
from allreduce_bench.specs import Spec
from allreduce_bench.studies.fault_ranges import by_count
from allreduce_bench.topology.graph import Topology

DEFAULT_TRIALS = 100
MAX_TRIALS = 100_000  # over all counts of a curve


@dataclass(frozen=True)
class Trial:
    """One set of faults, in which each `random` has been replaced by a definite rank or link."""

    fault: str  # the `fault` column
    faults: tuple[Fault, ...]

    @property
    def culprit(self) -> str:
        return ", ".join(fault.culprit for fault in self.faults)


def is_curve(specs: Sequence[Spec], trials: int | None) -> bool:
    """Return whether the faults ask for a reliability curve, which is many random trials.

    They do if `--trials` is given with a random fault, or without `--trials` if a fault has a range
    such as `count=1..12`.
    """
    if trials is None:
        return any(len(by_count(spec)) > 1 for spec in specs)
    return any(value.lower() == "random" for spec in specs for _, value in spec.values)


def draw_trials(
    specs: Sequence[Spec], topology: Topology, trials: int | None, seed: int
) -> list[Trial]:
    """Return `trials` random draws of the faults for each value of their `count`.

    If `is_curve` is false, return only the one draw that `arb run` would make with this `seed`.
    """
    repeats = (trials or DEFAULT_TRIALS) if is_curve(specs, trials) else 1
    counts = [by_count(spec) for spec in specs]
    total = repeats * math.prod(map(len, counts))
    if total > MAX_TRIALS:
        raise InputError(f"{total} trials are above the limit of {MAX_TRIALS}; lower --trials")
    return [
        Trial(",".join(map(str, together)), resolve_faults(together, topology, seed + (n << 32)))
        for together in itertools.product(*counts)
        for n in range(repeats)
    ]
