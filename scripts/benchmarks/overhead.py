"""What arb itself costs: its executors against the libraries' own loops, and its memory."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from allreduce_bench.bench.vendors.mpi_calls import MpiCalls
from allreduce_bench.collectives import COLLECTIVES
from allreduce_bench.units import format_size, parse_series

from .harness import Figure, arb, best_custom, effort, succeeded, times, times_by_collective
from .peers import environment
from .plain import Plain
from .sizes import ALL

SOME = "8..32M:16,64M"  # every second size of ALL, and the largest


def _mpi() -> Iterator[Figure]:
    python, launches, samples = environment("Open MPI") / "bin/python", effort(3, 5), effort(9, 21)
    two = ("--backend", "mpi", "--ranks", 2, "--mode", "stream", "--sizes", ALL, "--runs", launches)
    found = times("--algo", "ring,doubling", *two, "-n", samples, python=python)
    used = {size: best_custom(t) / (1.25 * t["vendor"] + 0.5) for size, t in found.items()}
    size = max(used, key=used.__getitem__)
    ours, theirs = best_custom(found[size]), found[size]["vendor"]
    value = f"worst at {format_size(size)}: {ours:.4g} µs against {theirs:.4g}"
    case = (
        "The best schedule on Open MPI's send and receive against `vendor`, 2 ranks, 8 B to 64 MiB"
    )
    yield Figure(case, "measured", value, "at most 1.25× plus 0.5 µs", used[size] <= 1)


def _against_a_c_loop() -> Iterator[Figure]:
    """Yield, for each collective, how closely the time of `vendor` matches a plain C loop's.

    The launches of the two alternate, and the best launch of each counts. That is because the host
    moves a virtual machine's cores closer together and further apart, which changes these times by
    up to a factor of two.
    """
    python, launches, samples = environment("Open MPI") / "bin/python", effort(5, 9), effort(7, 21)
    series = effort(SOME, ALL)
    kinds = COLLECTIVES.values()
    sizes = {kind.name: parse_series(series) if kind.has_data else (0,) for kind in kinds}
    job = ["--backend", "mpi", "--ranks", 2, "--mode", "stream", "--algo", "vendor", "-n", samples]
    job += ["--collective", ",".join(sizes), "--sizes", series]
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as folder:
        plain = Plain("Open MPI", Path(folder), samples, ranks="2")
        for _ in range(launches):
            ours.append(times_by_collective(*job, python=python))
            theirs.append(plain.times_of(sizes))
    for name, own in sizes.items():
        vendor = {size: min(each[name][size]["vendor"] for each in ours) for size in own}
        looped = {size: min(each[name][size].us for each in theirs) for size in own}
        yield _agreement(name, vendor, looped, launches)


def _agreement(
    collective: str, vendor: dict[int, float], plain: dict[int, float], launches: int
) -> Figure:
    """Return the figure for how far the times in `vendor` are from the C loop's in `plain`.

    Both map a size to a time in µs.
    """
    off = {size: abs(vendor[size] - us) / max(0.15 * us, 0.1) for size, us in plain.items()}
    size = max(off, key=off.__getitem__)
    value = f"{vendor[size]:.4g} µs against {plain[size]:.4g}"
    if len(off) > 1:
        within = sum(each <= 1 for each in off.values())
        value = f"{within} of {len(off)} sizes are within; worst at {format_size(size)}: {value}"
    call = MpiCalls.vendor_names[collective]
    case = f"`vendor` against a plain C loop over `{call}`, the best of {launches} launches of each"
    return Figure(case, "measured", value, "within 15% or 0.1 µs", off[size] <= 1)


def _gloo() -> Iterator[Figure]:
    for ranks in (2, 4):
        job = ("--backend", "gloo", "--ranks", ranks, "--sizes", "1M..64M:4")
        found = times(*job, "--runs", effort(1, 3))
        ratios = [each["ring"] / each["vendor"] for each in found.values()]
        case = f"`ring` over `vendor` on Gloo, {ranks} ranks, 1 to 64 MiB"
        value = f"{min(ratios):.2f}× to {max(ratios):.2f}×"
        yield Figure(case, "measured", value, "at most 1.15×", max(ratios) <= 1.15)


def _memory() -> Iterator[Figure]:
    # Spawned workers start as large as the coordinator, so the largest process is a worker.
    size, where = 128 << 20, ("--topo", "hypercube", "--no-emulate", "--backend", "gloo", "-n", 1)
    for algo in effort(["hring"], ["hring", "ring"]):
        small, large = (
            succeeded(arb("run", "--algo", algo, *where, "--sizes", n, ARB_START_METHOD="spawn"))
            for n in (8, size)
        )
        buffers = (large.peak_bytes - small.peak_bytes) / size
        case = f"Memory per rank beyond start-up, `{algo}` at 128 MiB, validation included"
        yield Figure(case, "measured", f"{buffers:.1f} buffers", "at most 4", buffers <= 4)


def _imports() -> Iterator[Figure]:
    heavy = set()
    for arguments in (["--help"], ["list"], ["check", "--algo", "hring", "--topo", "hypercube"]):
        command = [sys.executable, "-X", "importtime", "-m", "allreduce_bench", *arguments]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        heavy |= {line.split()[-1] for line in log.splitlines()} & {"torch", "pandas"}
    case = "torch or pandas imported by `--help`, `list` and `check`"
    yield Figure(case, "measured", ", ".join(heavy) or "neither", "neither", not heavy)


def measure() -> Iterator[Figure]:
    for part in (_mpi, _against_a_c_loop, _gloo, _memory, _imports):
        yield from part()
