"""The flags that narrow a view of a schedule."""

import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, TypeVar

import click
import numpy as np
from numpy.typing import NDArray

from allreduce_bench.errors import InputError
from allreduce_bench.schedule.goal import ranges
from allreduce_bench.schedule.steps import Ints

F = TypeVar("F", bound=Callable[..., Any])
_RANGE = re.compile(r"\s*([0-9]{1,9})(?:(?:\.\.|-)([0-9]{1,9}))?\s*")
_HELP = {
    "rank": "Show only these ranks or helpers: 5, 0,4 or 0..7.",
    "lane": "Show only these lanes.",
    "step": "Show only these steps, which count from 0.",
    "piece": "Show only these pieces.",
}


@dataclass(frozen=True)
class Only:
    """The numbers that one flag names; all, if it was not given."""

    noun: str
    spans: tuple[tuple[int, int], ...] = ()  # both ends included

    @staticmethod
    def parse(noun: str, texts: tuple[str, ...]) -> "Only":
        spans = []
        for item in (item for text in texts for item in text.split(",")):
            match = _RANGE.fullmatch(item)
            if not match or int(match[1]) > int(match[2] or match[1]):
                raise InputError(
                    f"--only-{noun}: '{item}' is no number or rising range; write 5, 0,4 or 0..7"
                )
            spans.append((int(match[1]), int(match[2] or match[1])))
        return Only(noun, tuple(spans))

    def __bool__(self) -> bool:
        return bool(self.spans)

    def has(self, numbers: Ints) -> NDArray[np.bool_]:
        found = np.full(len(numbers), not self.spans)
        for first, last in self.spans:
            found |= (first <= numbers) & (numbers <= last)
        return found

    def of(self, numbers: Ints, owner: str) -> Ints:
        """Those chosen, which must be some."""
        if not len(chosen := numbers[self.has(numbers)]) and self:
            there = f"its {self.noun}s are {ranges(numbers.tolist())}" if len(numbers) else ""
            raise InputError(
                f"--only-{self.noun}: {owner} has no such {self.noun}; {there or 'it has none'}"
            )
        return chosen


@dataclass(frozen=True)
class Choice:
    rank: Only
    lane: Only
    step: Only
    piece: Only

    @staticmethod
    def taken_from(given: dict[str, Any]) -> "Choice":
        return Choice(*(Only.parse(noun, given.pop(f"only_{noun}")) for noun in _HELP))

    def __bool__(self) -> bool:
        return any(getattr(self, field.name) for field in fields(self))


def choice_flags(function: F) -> F:
    for noun, text in reversed(_HELP.items()):
        function = click.option(f"--only-{noun}", multiple=True, metavar="N", help=text)(function)
    return function
