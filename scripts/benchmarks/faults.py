"""Real, seeded faults: is the culprit named, and how soon is there a correct result?"""

import contextlib
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path

from .harness import Figure, Unavailable, arb, effort, rows, table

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


def _orphans(mark: str) -> int:
    count = 0
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            count += mark.encode() in path.read_bytes()
    return count


def _campaign() -> Iterator[Figure]:
    mark, faults, found = uuid.uuid4().hex, effort(16, 100), []
    # `vendor` and `hring` each meet a seed's fault, in a launch of its own.
    for seed in range(faults // 2):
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
    case = "Kills, hangs, cuts and slow links on Gloo and Open MPI: the right culprit, and no other"
    least = faults - faults // 100
    yield Figure(case, "emulated", f"{named} of {faults}", f"{least} of {faults}", named >= least)
    bad = faults - sum(row["status"] in ("ok", "recovered") for row in found)
    orphans = _orphans(mark)
    value = f"{bad} without a validated result, {orphans} orphans"
    case = "Hangs, wrong results and orphans after those faults"
    yield Figure(case, "emulated", value, "none", not bad and not orphans)
    for kinds, limit in ((("kill",), 1), (("cut", "hang"), TIMEOUT + 1)):
        for backend in ("gloo", "mpi"):
            seconds = sorted(
                (float(row["detect_ms"]) + float(row["recover_ms"])) / 1e3
                for row in found
                if row["fault"].startswith(kinds)
                and row["recover_ms"]
                and row["backend"] == backend
            )
            case = f"Time to a correct result after a {' or '.join(kinds)}, {backend}, 64 KiB"
            middle = seconds[len(seconds) // 2]
            value = f"median {middle:.2f} s, worst {seconds[-1]:.2f} s, of {len(seconds)} faults"
            yield Figure(case, "emulated", value, f"at most {limit:g} s", seconds[-1] <= limit)


def measure() -> Iterator[Figure]:
    row = rows("run", *CUBE, "--sizes", "4M", "--fault", "cut:link=0-1")[-1]
    ratio = float(row["time_us"]) / float(row["healthy_us"])
    yield Figure(
        "`hring` after one cut, 3-cube, 4 MiB",
        "emulated",
        f"{ratio:.2f}× its healthy time",
        "at most 1.7×",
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
