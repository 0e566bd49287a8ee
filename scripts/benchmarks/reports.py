"""`arb report` at scale."""

import itertools
import random
import shlex
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from allreduce_bench.bench.results.row import COLUMNS

from .harness import ROOT, Figure, Unavailable, arb, is_thorough, succeeded

RELEASE = "9e26b0e"
ALGORITHMS = ("vendor", "ring", "doubling", "halving", "hring")


def made_up_results(path: Path, count: int, columns: Sequence[str] = COLUMNS) -> None:
    """Many runs of one sweep of 100 cases, on 1,000 machines. The times are random numbers."""
    draw = random.Random(0).uniform
    fixed = dict.fromkeys(columns, "") | {"format": 1, "library": "Open MPI 5.0", "ranks": 8}
    fixed |= {"source": "measured", "backend": "mpi", "transport": "p2p", "device": "cpu"}
    fixed |= {"topo": "full", "hosts": 1, "dtype": "float32", "op": "sum", "mode": "isolated"}
    fixed |= {"status": "ok", "oversubscribed": "false", "launches": 1, "baseline": "vendor"}
    sweep = list(itertools.product(range(3, 23), ALGORITHMS))
    with path.open("w") as stream:
        print(*columns, sep=",", file=stream)
        for index in range(count):
            run, case = divmod(index, len(sweep))
            power, algo = sweep[case]
            time = (5 + 2**power / 1e3) * draw(1, 2)
            figures = {"time_us": time, "ci_low_us": 0.98 * time, "ci_high_us": 1.02 * time}
            figures |= {"min_us": 0.9 * time, "algbw_gbs": 2**power / time / 1e3}
            figures |= {"busbw_gbs": 1.75 * 2**power / time / 1e3, "speedup": draw(0.5, 2)}
            row = fixed | {name: f"{value:.10g}" for name, value in figures.items()}
            row |= {"run": f"run-{run}", "case": case, "machine": f"CPU {run % 1000}"}
            row |= {"algo": algo, "plan": algo, "bytes": 2**power, "samples": 6 + index % 300}
            stream.write(",".join(map(str, row.values())) + "\n")


def scale(folder: Path) -> Iterator[Figure]:
    done = {}
    for count in (100_000, 1_000_000):
        made_up_results(folder / "big.csv", count)
        done[count] = succeeded(arb("report", folder / "big.csv"))
    small, large = done.values()
    value = f"{large.seconds:.1f} s, {large.peak_bytes / 1e9:.2f} GB"
    met = large.seconds < 15 and large.peak_bytes < 2e9
    yield Figure("`arb report` on a million rows", "measured", value, "under 15 s and 2 GB", met)
    growth = large.seconds / small.seconds
    case = "The same over a tenth of the rows"
    yield Figure(case, "measured", f"{growth:.1f}× the time", "at most 12×", growth <= 12)


def against_release(folder: Path) -> Figure:
    """The best of three turns each, on the columns that it knows: others would slow it tenfold."""
    made_up_results(folder / "big.csv", 1_000_000, COLUMNS[: COLUMNS.index("tuning")])
    (source := folder / "released").mkdir()
    unpack = f"git archive {RELEASE} allreduce_bench | tar -x -C {shlex.quote(str(source))}"
    if subprocess.run(unpack, shell=True, cwd=ROOT, check=False).returncode:
        raise Unavailable(f"this checkout lacks the commit {RELEASE}")
    turns = [
        [
            succeeded(arb("report", folder / "big.csv", PYTHONPATH=str(path)))
            for path in (ROOT, source)
        ]
        for _ in range(3)
    ]
    ours, theirs = (min(done.seconds for done in side) for side in zip(*turns))
    case = "A million rows, over the time of the first release"
    return Figure(case, "measured", f"{ours / theirs:.2f}×", "at most 1×", ours <= theirs)


def page(folder: Path) -> Figure:
    made_up_results(folder / "many.csv", 10_000)
    file = folder / "page.html"
    done = succeeded(arb("report", folder / "many.csv", "--html", file))
    value = f"{done.seconds:.1f} s, {file.stat().st_size / 1e6:.1f} MB"
    met = done.seconds <= 15 and file.stat().st_size <= 5e6
    return Figure("`--html` of 10,000 rows", "measured", value, "at most 15 s and 5 MB", met)


def measure() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        yield from scale(folder)
        yield page(folder)
        if is_thorough():
            yield against_release(folder)
