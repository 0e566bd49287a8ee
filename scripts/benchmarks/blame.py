"""Healthy runs must blame nothing, on a quiet machine and beside two busy processes."""

import contextlib
import itertools
import subprocess
import sys
from collections.abc import Iterator

from .harness import Figure, rows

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


@contextlib.contextmanager
def _busy(count: int) -> Iterator[None]:
    spinning = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in spinning:
            process.kill()
            process.wait()


def measure() -> Iterator[Figure]:
    found: dict[int, list[dict]] = {0: [], 2: []}
    for busy, job, recover in itertools.product(found, JOBS, ([], ["--recover"])):
        with _busy(busy):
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
    met = len(every) >= 400 and len(blamed) <= len(every) / 200
    yield Figure(case, "measured, emulated", f"{len(blamed)} of {len(every)}", "1 in 200", met)
    quiet, busy = (sum("other programs" in row["note"] for row in found[n]) for n in found)
    value = f"{busy} of {len(found[2])} beside them, {quiet} of {len(found[0])} without"
    met = busy >= 0.9 * len(found[2]) and quiet <= 0.05 * len(found[0])
    yield Figure("Rows that warn of other programs", "measured, emulated", value, "90%; 5%", met)
