"""This module defines `Row`, whose fields are the columns of results format 1, in order."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

from allreduce_bench.bench.results import rules
from allreduce_bench.collectives import ALLREDUCE, IN_PLACE
from allreduce_bench.results_format import FORMAT

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Row:
    """A row is the result of one case: one algorithm at one size in one setting.

    A field that does not apply is None, or the empty string if the field holds text.
    """

    # Identity
    format: int = FORMAT
    run: str = ""
    case: int | None = None
    # Setting
    label: str = ""
    machine: str = ""
    library: str = ""
    plan: str = ""
    # Case
    source: str = ""
    rate_mbit: float | None = None
    backend: str = ""
    transport: str = ""
    device: str = ""
    topo: str = ""
    hosts: int | None = None
    ranks: int | None = None
    algo: str = ""
    dtype: str = ""
    op: str = ""
    bytes: int | None = None
    mode: str = ""
    fault: str = ""
    # Outcome
    status: str = ""
    note: str = ""
    max_error: float | None = None
    oversubscribed: bool | None = None
    # Time
    launches: int | None = None
    samples: int | None = None
    time_us: float | None = None
    ci_low_us: float | None = None
    ci_high_us: float | None = None
    min_us: float | None = None
    p99_us: float | None = None
    algbw_gbs: float | None = None
    busbw_gbs: float | None = None
    baseline: str = ""
    speedup: float | None = None
    bound_us: float | None = None
    # Schedule
    steps: int | None = None
    sent_bytes: int | None = None
    # Faults
    injection: str = ""
    healthy_us: float | None = None
    survivors: int | None = None
    culprit: str = ""
    detect_ms: float | None = None
    recover_ms: float | None = None
    # Columns that were added later must come last. `tuning` belongs to the setting.
    tuning: str = ""
    # The next four columns belong to the case.
    collective: str = ALLREDUCE.name
    placement: str = IN_PLACE
    groups: str = ""
    workload: str = ""
    # `variant` belongs to the setting.
    variant: str = ""
    # `parameters` belongs to the case: a root, distance or matrix that is not the default.
    parameters: str = ""

    @property
    def severity(self) -> int:
        return rules.severity(self)

    @property
    def lost(self) -> int:
        return rules.lost(self)

    @property
    def struck(self) -> bool:
        return rules.struck(self)

    @property
    def over_bound(self) -> float | None:
        return None if math.isnan(ratio := rules.over_bound(self)) else ratio

    @property
    def slowdown(self) -> float | None:
        return None if math.isnan(ratio := rules.slowdown(self)) else ratio

    def at(self, time_us: float, ranks: int | None = None) -> "Row":
        """Return a copy of the row with the time `time_us`, and the bandwidths at that time.

        `ranks` is how many ranks took part. By default it is the row's number of surviving ranks.
        """
        algbw, busbw = (
            None if math.isnan(rate) else rate for rate in rules.bandwidths(self, time_us, ranks)
        )
        return replace(self, time_us=time_us, algbw_gbs=algbw, busbw_gbs=busbw)

    def noted(self, *notes: str) -> "Row":
        """Return a copy of the row with `notes` appended to its `note` field.

        Empty and repeated notes are dropped.
        """
        return replace(self, note="; ".join(dict.fromkeys(filter(None, [self.note, *notes]))))

    def cells(self, columns: Iterable[str]) -> tuple[Any, ...]:
        return tuple(getattr(self, column) for column in columns)


COLUMNS = tuple(field.name for field in fields(Row))


def _columns_before(name: str) -> tuple[str, ...]:
    return COLUMNS[: COLUMNS.index(name)]


FIRST_COLUMNS = _columns_before("tuning")  # the columns of the oldest files
# Every header that any version of arb has written
HEADERS = (COLUMNS, *map(_columns_before, ("parameters", "variant", "collective", "tuning")))

SETTING = ("label", "machine", "library", "plan", "tuning", "variant")
CASE = (
    *("source", "rate_mbit", "backend", "transport", "device", "topo", "hosts", "ranks", "algo"),
    *("dtype", "op", "bytes", "mode", "fault", "collective", "placement", "groups", "workload"),
    "parameters",
)
# All columns that say what was measured and where, in the order of the file
LIKE = tuple(column for column in COLUMNS if column in SETTING + CASE)
# Rows that agree in these columns may be ranked against each other. If they also agree in `algo`
# and in what ran (see `cases.what_ran`), they are launches of one case and are pooled.
CONTEST = tuple(column for column in LIKE if column not in ("algo", "plan", "variant"))


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Group the items by `key`. The groups are in the order of their first items."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
