"""One row per case: the columns of results format 1, in their order."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

from allreduce_bench.collectives import ALLREDUCE, COLLECTIVES, IN_PLACE, busbw
from allreduce_bench.results_format import FORMAT, STATUSES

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

    @property
    def severity(self) -> int:
        return STATUSES.index(self.status)

    @property
    def lost(self) -> int:
        """How many ranks are missing from the row's figures."""
        return self.ranks - self.survivors if self.ranks and self.survivors else 0

    @property
    def struck(self) -> bool:
        """Whether a fault was injected, or a real one was recovered from."""
        return bool(self.fault) or self.status == "recovered"

    def at(self, time_us: float, ranks: int | None = None) -> "Row":
        """With that time, and the bandwidths in 10⁹ bytes per second, as nccl-tests defines them.

        `ranks` are those that took part; groups count as whole. A replay has no busbw.
        """
        algbw = (self.bytes or 0) / time_us / 1e3 if time_us else 0.0
        ranks, bus = self.ranks if self.groups else ranks or (self.ranks or 0) - self.lost, None
        if ranks and not self.workload:
            bus = busbw(algbw, ranks, COLLECTIVES[self.collective].halves)
        return replace(self, time_us=time_us, algbw_gbs=algbw, busbw_gbs=bus)

    def noted(self, *notes: str) -> "Row":
        """With `notes` after its own, each once."""
        return replace(self, note="; ".join(dict.fromkeys(filter(None, [self.note, *notes]))))

    def cells(self, columns: Iterable[str]) -> tuple[Any, ...]:
        return tuple(getattr(self, column) for column in columns)


COLUMNS = tuple(field.name for field in fields(Row))
FIRST_COLUMNS = COLUMNS[: COLUMNS.index("tuning")]  # all that the oldest files have
HEADERS = (COLUMNS, COLUMNS[: COLUMNS.index("collective")], FIRST_COLUMNS)  # that arb has written
SETTING = (*COLUMNS[COLUMNS.index("label") : COLUMNS.index("source")], "tuning")
CASE = COLUMNS[COLUMNS.index("source") : COLUMNS.index("status")] + COLUMNS[len(HEADERS[1]) :]
LIKE = tuple(column for column in COLUMNS if column in SETTING + CASE)  # launches of one case
CONTEST = tuple(column for column in LIKE if column not in ("algo", "plan"))  # rivals


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """The items that have each key, in order of appearance."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
