"""This module decides which launches of one case are pooled, that is, combined into one row.

Launches are pooled if they ended with the same status and lost the same number of ranks. If one
launch is `wrong`, all launches that lost the same number of ranks join its pool, whatever their
status. `arb run` and `arb compare` need one row for each case, and use the pool with the worst
status. `arb report` lists every pool.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from allreduce_bench.bench.results.row import Row
from allreduce_bench.bench.results.statistics import timed
from allreduce_bench.results_format import STATUSES


def pools(case: np.ndarray, severity: np.ndarray, lost: np.ndarray) -> np.ndarray:
    """Return a number for each launch. Launches with the same number are merged into one row.

    The arguments give each launch's case, its status as a number, and how many ranks it lost.
    """
    losses, loss = np.unique(lost, return_inverse=True)
    alike = np.unique(case * len(losses) + loss, return_inverse=True)[1]
    wrong = STATUSES.index("wrong")
    tainted = np.bincount(alike, severity == wrong)[alike] > 0
    return alike * len(STATUSES) + np.where(tainted, wrong, severity)


def precedence(severity: np.ndarray, lost: np.ndarray, noted: np.ndarray) -> np.ndarray:
    """Return the indexes of the launches, sorted with the worst outcome first.

    The worst status comes first, then the most ranks lost, and then launches that have a note. When
    launches are merged into one row, the first in this order supplies the status and the note.
    """
    return np.lexsort((~noted, -lost, -severity))


def worst_pool(launches: Sequence[Row]) -> list[int]:
    """Return the indexes of the launches of one case that had the worst outcome.

    Only these launches are merged into the case's row. The first of them supplies the row's status.
    """
    severity, lost, noted = np.array([(r.severity, r.lost, r.note != "") for r in launches]).T
    pool = pools(np.zeros_like(lost), severity, lost)
    order = precedence(severity, lost, noted > 0)
    return order[pool[order] == pool[order[0]]].tolist()


def pool_launches(rows: Sequence[Row], times_us: Sequence[Sequence[float]]) -> Row:
    """Combine the launches of one case into one row, given each launch's row and samples.

    If the launches ended differently, only those with the worst outcome count, and the row's note
    says how many they were.
    """
    pool = worst_pool(rows)
    row = rows[pool[0]]
    share = f"in {len(pool)} of {len(rows)} launches" if len(pool) < len(rows) else ""
    errors = [error for index in pool if (error := rows[index].max_error) is not None]
    row = replace(row, max_error=max(errors, default=None)).noted(share)
    return timed(row, [times_us[index] for index in pool])
