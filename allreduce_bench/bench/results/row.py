"""One row per case: the columns of results format 1, in their order."""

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
    """A cell that does not apply is None, or the empty string in a text column."""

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
    # Added since, and so at the end: of the Setting
    tuning: str = ""
    # and of the Case
    collective: str = ALLREDUCE.name
    placement: str = IN_PLACE
    groups: str = ""
    workload: str = ""
    # and of the Setting again
    variant: str = ""

    @property
    def severity(self) -> int:
        return rules.severity(self)

    @property
    def lost(self) -> int:
        return rules.lost(self)

    @property
    def struck(self) -> bool:
        return rules.struck(self)

    def at(self, time_us: float, ranks: int | None = None) -> "Row":
        """Return the row with this time and its bandwidths. `ranks` is how many took part."""
        algbw, busbw = (
            None if math.isnan(rate) else rate for rate in rules.bandwidths(self, time_us, ranks)
        )
        return replace(self, time_us=time_us, algbw_gbs=algbw, busbw_gbs=busbw)

    def noted(self, *notes: str) -> "Row":
        """Return the row with `notes` after its own note, each of them once."""
        return replace(self, note="; ".join(dict.fromkeys(filter(None, [self.note, *notes]))))

    def cells(self, columns: Iterable[str]) -> tuple[Any, ...]:
        return tuple(getattr(self, column) for column in columns)


COLUMNS = tuple(field.name for field in fields(Row))


def _columns_before(name: str) -> tuple[str, ...]:
    return COLUMNS[: COLUMNS.index(name)]


FIRST_COLUMNS = _columns_before("tuning")  # all that the oldest files have
# Every header that arb has written
HEADERS = (COLUMNS, _columns_before("variant"), _columns_before("collective"), FIRST_COLUMNS)

SETTING = ("label", "machine", "library", "plan", "tuning", "variant")
CASE = (
    *("source", "rate_mbit", "backend", "transport", "device", "topo", "hosts", "ranks", "algo"),
    *("dtype", "op", "bytes", "mode", "fault", "collective", "placement", "groups", "workload"),
)
LIKE = tuple(column for column in COLUMNS if column in SETTING + CASE)
# Rows that agree in these are rivals. If they agree in `algo` and in what ran as well, they pool.
CONTEST = tuple(column for column in LIKE if column not in ("algo", "plan", "variant"))


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Return a list of the items that have each key, in order of appearance."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
