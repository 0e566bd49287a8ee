"""Puts tables and panels in the order of the numbers in their headings."""

import re
from collections.abc import Callable, Sequence
from typing import TypeVar

from allreduce_bench.bench.results.row import grouped

T = TypeVar("T")

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "%": 0.01}
_UNITS |= {"K": 2.0**10, "M": 2.0**20, "G": 2.0**30}
_QUANTITY = re.compile(rf"([0-9]+(?:\.[0-9]+)?)(?:({'|'.join(_UNITS)})(?![A-Za-z]))?")


def in_order(items: Sequence[T], heading: Callable[[T], Sequence[str]]) -> list[T]:
    """Sort the items whose headings differ only in numbers, so that 2ms comes before 1s.

    Such items are reordered only among the positions that they already hold. All other items stay
    where they are.
    """
    texts = ["\n".join(heading(item)) for item in items]

    def numbers(index: int) -> list[float]:
        found = _QUANTITY.findall(texts[index])
        return [float(number) * _UNITS.get(unit, 1.0) for number, unit in found]

    ordered = list(items)
    for places in grouped(range(len(items)), lambda index: _QUANTITY.sub("0", texts[index])):
        for place, index in zip(places, sorted(places, key=numbers)):
            ordered[place] = items[index]
    return ordered
