"""Pooling the launches of one case."""

from collections.abc import Sequence
from dataclasses import replace

from allreduce_bench.results.row import STATUSES, Row
from allreduce_bench.results.statistics import timed


def pool_launches(rows: Sequence[Row], times_us: Sequence[Sequence[float]]) -> Row:
    """One row for the launches of a run, given each one's untimed row and its samples."""
    worst = max(rows, key=lambda row: STATUSES.index(row.status))
    errors = [row.max_error for row in rows if row.max_error is not None]
    return timed(replace(worst, max_error=max(errors, default=None)), times_us)
