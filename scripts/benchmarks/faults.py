"""Real, seeded faults: is the culprit named, and how soon is there a correct result?"""

import contextlib
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path

from .harness import Figure, Unavailable, arb, rows, table

TIMEOUT = 0.5
CUBE = (
    "--algo",
    "hring",
    "--topo",
    "hypercube",
    "--emulate",
    "100mbit",
    "--timeout",
    f"{TIMEOUT}s",
)
KINDS = ("kill:rank=random", "hang:rank=random", "cut:link=random", "slow:link=random")
FAULTS = 100


def _orphans(mark: str) -> int:
    count = 0
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            count += mark.encode() in path.read_bytes()
    return count


def _campaign() -> Iterator[Figure]:
    mark, found = uuid.uuid4().hex, []
    for seed in range(
        FAULTS // 2
    ):  # `vendor` and `hring` each meet the fault in a launch of its own
        backend, kind = ("gloo", "mpi")[seed // len(KINDS) % 2], KINDS[seed % len(KINDS)]
        job = ("--backend", backend, "--sizes", "64K", "-n", 8, "--seed", seed, "--csv", "-")
        done = arb("run", *CUBE, *job, "--fault", f"{kind},at={seed % 3}", ARB_BENCH_MARK=mark)
        if done.code == 2:
            raise Unavailable(done.err.strip())
        found += table(done)
    for row in found:
        row["right"] = row["fault"].split(":")[1].split(",")[0].replace("=", " ")
    named = sum(row["culprit"] == row["right"] for row in found)
    for row in (row for row in found if row["culprit"] != row["right"]):
        print(*(row[c] for c in ("backend", "algo", "fault", "status", "note")), file=sys.stderr)
    case = "Culprit named, on Gloo and Open MPI"
    yield Figure(case, "emulated", f"{named} of {FAULTS}", "99", named >= 99)
    bad = FAULTS - sum(row["status"] in ("ok", "recovered") for row in found)
    orphans = _orphans(mark)
    value = f"{bad} without a validated result, {orphans} orphans"
    yield Figure("The same faults", "emulated", value, "none", not bad and not orphans)
    for kinds, limit in ((("kill",), 1), (("cut", "hang"), TIMEOUT + 1)):
        for backend in ("gloo", "mpi"):
            seconds = sorted(
                (float(row["detect_ms"]) + float(row["recover_ms"])) / 1e3
                for row in found
                if row["fault"].startswith(kinds)
                and row["recover_ms"]
                and row["backend"] == backend
            )
            case = f"Correct result after a {' or '.join(kinds)}, {backend}, 64 KiB"
            value = f"median {seconds[len(seconds) // 2]:.2f} s, worst {seconds[-1]:.2f} s"
            yield Figure(case, "emulated", value, f"{limit:g} s", seconds[-1] <= limit)


def measure() -> Iterator[Figure]:
    row = rows("run", *CUBE, "--sizes", "4M", "--fault", "cut:link=0-1")[-1]
    ratio = float(row["time_us"]) / float(row["healthy_us"])
    yield Figure(
        "`hring` after one cut, 3-cube, 4 MiB",
        "emulated",
        f"{ratio:.2f}× its healthy time",
        "1.7×",
        ratio <= 1.7,
    )
    job = ("--algo", "hring:copies=2", "--topo", "hypercube:dim=4", "--emulate", "100mbit")
    status = rows("run", *job, "--sizes", "256K", "--timeout", "1s", "--fault", "cut:link=0-1")[-1][
        "status"
    ]
    yield Figure(
        "`hring:copies=2`, 16 ranks, one real cut",
        "emulated",
        f"`{status}`",
        "`masked`",
        status == "masked",
    )
    yield from _campaign()
