"""Expands the ranges in `--fault`, such as `factor=2..16`, into a set of faults for each value."""

import itertools
import re
from collections.abc import Sequence
from decimal import Decimal

from allreduce_bench.bench.faults.spec import MAX_COUNT
from allreduce_bench.bench.results.fault_sweeps import AMOUNTS, Amount
from allreduce_bench.errors import InputError
from allreduce_bench.specs import Spec
from allreduce_bench.units import parse_count

MAX_VALUES = 100  # in one range of a factor, a time or a rate
MAX_COMBINATIONS = 10_000


def by_amount(specs: Sequence[Spec]) -> list[tuple[Spec, ...]]:
    """Expand ranges such as `factor=2..8`, and return a tuple of faults for each combination.

    The faults in one tuple are injected together. A fault is left out of a tuple in which its value
    is harmless, such as the factor 1. Ranges of `count` are left to `by_count`.
    """
    combinations = itertools.product(*map(_amounts, specs))
    found = list(itertools.islice(combinations, MAX_COMBINATIONS + 1))
    if len(found) > MAX_COMBINATIONS:
        raise InputError(f"the ranges have more than {MAX_COMBINATIONS:,} combinations; use fewer")
    return [tuple(filter(None, together)) for together in found]


def by_count(spec: Spec) -> list[Spec]:
    """Return a spec for each count in a range.

    `count=1..12` means each count from 1 to 12, and `count=0..40:10` means every tenth.
    """
    first, dots, rest = dict(spec.values).get("count", "").partition("..")
    if not dots:
        return [spec]
    last, _, stride = rest.partition(":")
    low, high, step = map(parse_count, (first, last, stride or "1"))
    if not low <= high <= MAX_COUNT or not step:
        raise InputError(f"{spec}: write counts as 1..12 or 0..40:10, up to {MAX_COUNT}")
    return [_with_value(spec, "count", str(count)) for count in range(low, high + 1, step)]


def _amounts(spec: Spec) -> list[Spec | None]:
    """Return a copy of `spec` for each value in its range, or `[spec]` if it has no range.

    None takes the place of a copy whose value is harmless, such as the factor 1.
    """
    for key, text in spec.values:
        if key in AMOUNTS and ".." in text:
            amount = AMOUNTS[key]
            try:
                values = _values(text, amount)
            except InputError as error:
                raise InputError(f"{spec}: {error}") from None
            return [
                _with_value(spec, key, f"{value:f}{amount.unit}")
                if value != amount.harmless
                else None
                for value in values
            ]
    return [spec]


def _values(text: str, amount: Amount) -> list[Decimal]:
    """Return the values of the range `FIRST..LAST[:STEP]`, in the unit of `amount`.

    A step with a unit, such as `5ms`, is added each time. A step without a unit is a factor. By
    default the values double.
    """

    def exactly(number: float) -> Decimal:
        return Decimal(f"{number:.12g}")

    first, _, rest = text.partition("..")
    last, _, step = rest.partition(":")
    value, end = exactly(amount.parse(first)), exactly(amount.parse(last))
    if not step or re.fullmatch(r"[0-9]+(\.[0-9]+)?", step):
        factor, increment = Decimal(step or 2), Decimal(0)
    else:
        factor, increment = Decimal(1), exactly(amount.parse(step))
    if value > end or value * factor + increment <= value:
        raise InputError(f"the range {text} does not rise; write it as {amount.examples}")
    values: list[Decimal] = []
    while value <= end:
        if len(values) == MAX_VALUES:
            raise InputError(f"the range {text} has more than {MAX_VALUES} values; widen its step")
        values.append(Decimal(f"{value:.6g}").normalize())
        value = value * factor + increment
    return values


def _with_value(spec: Spec, key: str, value: str) -> Spec:
    return Spec(spec.name, tuple((dict(spec.values) | {key: value}).items()))
