"""One row per case: the columns of results format 1, in their order."""

from dataclasses import dataclass, fields

FORMAT = 1
STATUSES = ("ok", "masked", "recovered", "wrong", "failed", "unsupported")
CORRECT = STATUSES[:3]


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


COLUMNS = tuple(field.name for field in fields(Row))
SETTING = COLUMNS[COLUMNS.index("label") : COLUMNS.index("source")]
CASE = COLUMNS[COLUMNS.index("source") : COLUMNS.index("status")]


def bandwidths(size: int, time_us: float, ranks: int) -> tuple[float, float]:
    """algbw and busbw in 10⁹ bytes per second, as nccl-tests defines them."""
    algbw = size / time_us / 1e3 if time_us else 0.0
    return algbw, algbw * 2 * (ranks - 1) / ranks
