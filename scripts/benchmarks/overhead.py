"""What arb itself costs: its executors against the libraries' own loops, and its memory."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean

from allreduce_bench.bench.vendors.mpi_calls import MpiCalls
from allreduce_bench.collectives import COLLECTIVES
from allreduce_bench.units import format_size, parse_series

from .harness import Figure, arb, best_custom, effort, succeeded, times, times_by_collective
from .in_turns import in_turns, logged_times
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

    The two take turns in the same ranks. A last figure runs the C loop as a program of its own, in
    case arb's processes or buffers slow the library. Separate launches differ too much for that
    figure to judge single sizes.
    """
    python = environment("Open MPI") / "bin/python"
    series, launches = effort(SOME, ALL), effort(3, 9)
    kinds = COLLECTIVES.values()
    sizes = {kind.name: parse_series(series) if kind.has_data else (0,) for kind in kinds}
    job = ["--backend", "mpi", "--ranks", 2, "--mode", "stream", "--algo", "vendor"]
    job += ["--collective", ",".join(sizes), "--sizes", series]
    with tempfile.TemporaryDirectory() as folder:
        plain, log = Plain("Open MPI", Path(folder), 5, ranks="2"), Path(folder, "log")
        how = in_turns(plain.build_shared_library(), log)
        ours = times_by_collective(*job, "-n", effort(16, 60), python=python, **how)
        for name, looped in logged_times(log).items():
            yield _agreement(name, {size: t["vendor"] for size, t in ours[name].items()}, looped)
        arb_launches, c_launches = [], []
        for _ in range(launches):
            arb_launches.append(times_by_collective(*job, "-n", 4, python=python))
            c_launches.append(plain.times_of(sizes))
    mean = geometric_mean(
        min(each[name][size]["vendor"] for each in arb_launches)
        / min(each[name][size].us for each in c_launches)
        for name, own in sizes.items()
        for size in own
    )
    case = "`vendor` over the C loop as a program of its own, all those cases"
    case += f", the best of {launches} launches of each"
    value = f"{mean:.2f}× in geometric mean"
    yield Figure(case, "measured", value, "within 15%", abs(mean - 1) <= 0.15)


def _agreement(collective: str, vendor: dict[int, float], plain: dict[int, float]) -> Figure:
    """Return the figure for how far the times in `vendor` are from the C loop's in `plain`.

    Both map a size to a time in µs.
    """
    off = {
        size: abs(us - plain[size]) / max(0.15 * plain[size], 0.1) for size, us in vendor.items()
    }
    size = max(off, key=off.__getitem__)
    value = f"{vendor[size]:.4g} µs against {plain[size]:.4g}"
    if len(off) > 1:
        within = sum(each <= 1 for each in off.values())
        value = f"{within} of {len(off)} sizes are within; worst at {format_size(size)}: {value}"
    case = f"`vendor` against a plain C loop over `{MpiCalls.vendor_names[collective]}`"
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
