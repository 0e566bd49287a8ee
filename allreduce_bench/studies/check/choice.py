"""Which ranks, lanes, steps and pieces of a schedule the user wants to see."""

import re
from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.errors import InputError
from allreduce_bench.schedule.goal import ranges
from allreduce_bench.schedule.steps import Ints

_RANGE = re.compile(r"\s*([0-9]{1,9})(?:(?:\.\.|-)([0-9]{1,9}))?\s*")


@dataclass(frozen=True)
class Only:
    """The numbers that one flag such as `--only-rank 0..3,7` selects. By default it selects all."""

    noun: str
    spans: tuple[tuple[int, int], ...] = ()  # both ends included

    @staticmethod
    def parse(noun: str, texts: tuple[str, ...]) -> "Only":
        spans = []
        for item in (item for text in texts for item in text.split(",")):
            match = _RANGE.fullmatch(item)
            if not match or int(match[1]) > int(match[2] or match[1]):
                raise InputError(
                    f"--only-{noun}: '{item}' is not a number or a rising range; "
                    "write 5, 0,4 or 0..7"
                )
            spans.append((int(match[1]), int(match[2] or match[1])))
        return Only(noun, tuple(spans))

    def __bool__(self) -> bool:
        return bool(self.spans)

    def has(self, numbers: Ints) -> NDArray[np.bool_]:
        """Return a mask that says which of `numbers` are chosen."""
        found = np.full(len(numbers), not self.spans)
        for first, last in self.spans:
            found |= (first <= numbers) & (numbers <= last)
        return found

    def of(self, numbers: Ints, owner: str) -> Ints:
        """Return those of `numbers` that the flag selects.

        Raise InputError if the flag was given but selects none of them. The message names `owner`,
        the algorithm that is being shown.
        """
        if not len(chosen := numbers[self.has(numbers)]) and self:
            there = f"its {self.noun}s are {ranges(numbers.tolist())}" if len(numbers) else ""
            raise InputError(
                f"--only-{self.noun}: {owner} has no such {self.noun}; {there or 'it has none'}"
            )
        return chosen


@dataclass(frozen=True)
class Selection:
    """The values of all four `--only-…` flags. The object is false if none of them was given."""

    rank: Only
    lane: Only
    step: Only
    piece: Only

    def __bool__(self) -> bool:
        return any(getattr(self, field.name) for field in fields(self))
