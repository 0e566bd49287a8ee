"""Healthy runs must blame nothing, on a quiet machine and beside two busy processes."""

import itertools
import sys
from collections.abc import Iterator

from .harness import Figure, busy_processes, is_thorough, rows

JOBS = [
    "--backend gloo --ranks 2",
    "--backend gloo --ranks 5 --transport shm",
    "--backend gloo --ranks 4",
    "--backend mpi --ranks 2",
    "--backend mpi --ranks 4",
    "--backend gloo --topo hypercube --ranks 4",
    "--backend mpi --topo ring --ranks 3",
]
CASES = ("--algo", "ring,doubling,tree", "--sizes", "8,1K,16K,128K", "-n", 8)


def _runs() -> list[tuple[int, str, bool]]:
    """Return each run's number of busy processes, its job, and whether it has `--recover`."""
    if is_thorough():
        return list(itertools.product((0, 2), JOBS, (False, True)))
    # Every job runs once or more, and each of the four conditions gets two jobs.
    conditions = 2 * list(itertools.product((0, 2), (False, True)))
    jobs = itertools.cycle(JOBS)
    return [(busy, next(jobs), recovers) for busy, recovers in conditions]


def measure() -> Iterator[Figure]:
    found: dict[int, list[dict]] = {0: [], 2: []}
    for busy, job, recovers in _runs():
        recover = ["--recover"] if recovers else []
        with busy_processes([()] * busy):
            found[busy] += rows("run", *job.split(), *CASES, *recover)
    every = [*found[0], *found[2]]
    blamed = [row for row in every if row["culprit"] or row["status"] != "ok"]
    for row in blamed:
        print(
            *(row[c] for c in ("backend", "topo", "ranks", "algo", "bytes", "note")),
            file=sys.stderr,
        )
    case = (
        "Healthy rows that blame something; half beside two busy processes, half with `--recover`"
    )
    value, met = f"{len(blamed)} of {len(every)}", len(blamed) <= len(every) / 200
    yield Figure(case, "measured, emulated", value, "at most 1 in 200", met)
    quiet, busy = (sum("other programs" in row["note"] for row in found[n]) for n in found)
    value = f"{busy} of {len(found[2])} beside them, {quiet} of {len(found[0])} without"
    met = busy >= 0.9 * len(found[2]) and quiet <= 0.05 * len(found[0])
    target = "at least 90%; at most 5%"
    yield Figure("Rows that warn of other programs", "measured, emulated", value, target, met)
