"""`arb compare` on real runs: false alarms, and slowdowns that it must catch.

KEEP=FOLDER keeps the runs.
"""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .harness import Figure, arb, require_thorough, rows, succeeded

SLOWDOWN = 0.15
RUN = ("run", "--backend", "mpi", "--ranks", 2, "--runs", 4, "--iters", 200)

# One name for two amounts of work, so that the rows match in every Case column.
PLUGIN = """\
from allreduce_bench import algorithm, copy, ring_allreduce

@algorithm
def mine(group, context, extra={extra}):
    yield from ring_allreduce(group)
    for first in range(0, extra, 100):  # send `extra` percent of each shard again
        yield [copy(group.shard().part(0, 100, min(100, extra - first)), to=group.shift(1))]
"""


def _times(
    folder: Path, out: str, extra: int = 0, algo: str = "mine", sizes: str = "8,4K,256K"
) -> dict[str, float]:
    (plugin := folder / "mine.py").write_text(PLUGIN.format(extra=extra))
    flags = ("--plugin", plugin, "--algo", algo, "--sizes", sizes, "--out", folder / out)
    return {row["algo"]: float(row["time_us"]) for row in rows(*RUN, *flags)}


def _alarms(folder: Path, name: str, pairs: int, extra: int, sizes: str) -> dict[str, int]:
    """Count the alarms by metric. Each pair is two runs of its own, one after the other."""
    alarms = {"time": 0, "speedup": 0}
    for pair in range(pairs):
        sides = {f"{name}{pair}-old": 0, f"{name}{pair}-new": extra}
        for out, more in sides.items():
            _times(folder, out, more, sizes=sizes)
        for metric in alarms:
            done = arb("compare", *(folder / out for out in sides), "--metric", metric)
            if done.code != 1:
                succeeded(done)
            alarms[metric] += done.code
    return alarms


def measure() -> Iterator[Figure]:
    require_thorough("a rate of alarms takes many runs")
    slowed, identical = 10, 40
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(os.environ.get("KEEP", scratch))).mkdir(exist_ok=True)
        trials = {f"mine:extra={extra}": extra for extra in range(5, 100, 5)}
        tried = _times(folder, "trial", algo=",".join(["mine", *trials]), sizes="256K")
        costs = {extra: tried[algo] / tried["mine"] - 1 for algo, extra in trials.items()}
        extra = min(costs, key=lambda extra: abs(costs[extra] - SLOWDOWN))
        least, most = slowed - slowed // 10, identical // 20
        for metric, count in _alarms(folder, "slow", slowed, extra, "256K").items():
            case = f"Slowdowns of {costs[extra]:.0%} at 256 KiB that `--metric {metric}` catches"
            value, target = f"{count} of {slowed}", f"at least {least}"
            yield Figure(case, "measured", value, target, count >= least)
        for metric, count in _alarms(folder, "same", identical, 0, "8,4K,256K").items():
            case = f"False alarms of `--metric {metric}` in pairs of identical runs, at 3 sizes"
            value, target = f"{count} of {identical}", f"at most {most}"
            yield Figure(case, "measured", value, target, count <= most)
