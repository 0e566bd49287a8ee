"""The one rule for pooling the launches of one case in one setting.

They pool if they ended alike: with the same status, and as many ranks lost. A `wrong` launch takes
the others into its pool, whatever their status. Where one row must stand for the case, as in
`arb run` and `arb compare`, it is the worst pool; `arb report` lists every pool.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from allreduce_bench.bench.results.row import Row
from allreduce_bench.bench.results.statistics import timed
from allreduce_bench.results_format import STATUSES


def pools(case: np.ndarray, severity: np.ndarray, lost: np.ndarray) -> np.ndarray:
    """Return a number for each launch, equal where they pool."""
    losses, loss = np.unique(lost, return_inverse=True)
    alike = np.unique(case * len(losses) + loss, return_inverse=True)[1]
    wrong = STATUSES.index("wrong")
    tainted = np.bincount(alike, severity == wrong)[alike] > 0
    return alike * len(STATUSES) + np.where(tainted, wrong, severity)


def precedence(severity: np.ndarray, lost: np.ndarray, noted: np.ndarray) -> np.ndarray:
    """Order launches by which may stand for a pool: the worst first, then those with a note."""
    return np.lexsort((~noted, -lost, -severity))


def worst_pool(launches: Sequence[Row]) -> list[int]:
    """Return the indexes of the launches that make a case's row. The first gives its status."""
    severity, lost, noted = np.array([(r.severity, r.lost, r.note != "") for r in launches]).T
    pool, order = pools(np.zeros_like(lost), severity, lost), precedence(severity, lost, noted > 0)
    return order[pool[order] == pool[order[0]]].tolist()


def pool_launches(rows: Sequence[Row], times_us: Sequence[Sequence[float]]) -> Row:
    """Return one row for the launches of a run, given each one's untimed row and its samples."""
    pool = worst_pool(rows)
    row = rows[pool[0]]
    share = f"in {len(pool)} of {len(rows)} launches" if len(pool) < len(rows) else ""
    errors = [error for index in pool if (error := rows[index].max_error) is not None]
    row = replace(row, max_error=max(errors, default=None)).noted(share)
    return timed(row, [times_us[index] for index in pool])
