"""This module selects rows by the conditions of `--where`, and columns by their names."""

import fnmatch
import functools
import operator
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pandas as pd

from allreduce_bench.bench.results.csv_file import KINDS
from allreduce_bench.bench.results.row import COLUMNS
from allreduce_bench.bench.results.rules import DERIVED
from allreduce_bench.bench.results.survival import SHARES
from allreduce_bench.bench.results.tuning import variables_of
from allreduce_bench.errors import InputError
from allreduce_bench.specs import choose
from allreduce_bench.units import parse_size

_CONDITION = re.compile(r"\s*([\w-]+)\s*(<=|>=|!=|==?|<|>)\s*(.*?)\s*", re.DOTALL)
_ORDER = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_ALIASES = {"size": "bytes", "sizes": "bytes", "algorithm": "algo", "topology": "topo"}
_METRIC_ALIASES = {"time": "time_us", "busbw": "busbw_gbs", "survival": "survived"}
_METRIC_ALIASES |= dict.fromkeys(("bound", "xbound", "×bound"), "over_bound")


@dataclass(frozen=True)
class Condition:
    """This is one condition of `--where`, such as `algo=ring` or `bytes>=1M`."""

    column: str
    relation: str
    value: str

    def test(self, frame: pd.DataFrame) -> pd.Series:
        """Return for each row of the frame whether it meets the condition."""
        values = frame[self.column]
        if self.relation in _ORDER:
            return _ORDER[self.relation](values, self._number(self.value))
        if KINDS[self.column] is str:
            # A comma separates alternatives, unless `key=` follows, as inside a spec.
            wanted = {self.value, *re.split(r",\s*(?![\w-]+=)", self.value)}
            patterns = [text.replace("[", "[[]") for text in wanted]
            equal = values.isin([k for k in values.cat.categories if self._fits(k, patterns)])
        else:
            equal = values.isin([self._number(text) for text in self.value.split(",")])
        return ~equal if self.relation == "!=" else equal

    def _fits(self, cell: str, patterns: Sequence[str]) -> bool:
        """Return whether a pattern matches the cell, or any one variable of a `tuning` cell."""
        texts = [cell]
        if self.column == "tuning":
            texts += [f"{name}={value}" for name, value in variables_of(cell).items()]
        return any(fnmatch.fnmatchcase(text, pattern) for text in texts for pattern in patterns)

    def _number(self, text: str) -> float:
        if not text:
            return float("nan")
        if KINDS[self.column] is bool:
            return choose(text.lower(), {"true": 1.0, "false": 0.0}, f"value of {self.column}")
        try:
            return parse_size(text) if KINDS[self.column] is int else float(text)
        except ValueError:
            raise InputError(
                f"--where: {self.column} holds numbers, and '{text}' is not a number"
            ) from None


def column(name: str) -> str:
    """Return the column that a user means by `name`. Aliases and any letter case are allowed."""
    name = name.strip().lower().replace("-", "_")
    return choose(_ALIASES.get(name, name), dict(zip(COLUMNS, COLUMNS)), "column")


def metric(name: str) -> str:
    """Return the full name of the figure that a user means by `--metric name`.

    The figure is a column of numbers, or a derived value such as `slowdown`. Any other name raises
    InputError.
    """
    name = name.strip().lower().replace("-", "_")
    name = _METRIC_ALIASES.get(name, name)
    if name in DERIVED or name in SHARES:
        return name
    if KINDS.get(name := _ALIASES.get(name, name)) is str:
        raise InputError(
            f"--metric: {name} holds text; choose a column of numbers, such as busbw_gbs"
        )
    numbers = [*DERIVED, *SHARES, *(column for column in COLUMNS if KINDS[column] is not str)]
    return choose(name, dict(zip(numbers, numbers)), "metric")


def columns(texts: Iterable[str]) -> tuple[str, ...]:
    """Return the distinct columns that some comma-separated lists name."""
    return tuple(dict.fromkeys(column(name) for text in texts for name in text.split(",")))


def condition(text: str) -> Condition:
    """Parse one argument of `--where`."""
    if not (match := _CONDITION.fullmatch(text)):
        raise InputError(f"--where: '{text}' is not a condition; write algo=ring or 'bytes>=1M'")
    name = column(match[1])
    if match[2] in _ORDER and KINDS[name] is str:
        raise InputError(f"--where: {name} holds text; compare it with = or !=")
    return Condition(name, match[2].replace("==", "="), match[3])


def matching(frame: pd.DataFrame, conditions: Sequence[Condition]) -> pd.DataFrame:
    """Return the rows that meet every condition.

    Several `=` conditions on the same column are alternatives: a row must meet only one of them.
    """
    clauses: dict[object, pd.Series] = {}
    for one in conditions:
        key = one.column if one.relation == "=" else one
        clauses[key] = clauses.get(key, False) | one.test(frame)
    if not clauses:
        return frame
    return frame[functools.reduce(operator.and_, clauses.values())].reset_index(drop=True)
