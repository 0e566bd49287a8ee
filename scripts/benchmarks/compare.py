"""`arb compare` on real runs: false alarms, and slowdowns that it must catch.

KEEP=FOLDER keeps the runs.
"""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .harness import Figure, Unavailable, arb, rows

PAIRS, SLOWED, SLOWDOWN = 40, 10, 0.15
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
    """By metric. Each pair is two runs of its own, one after the other."""
    alarms = {"time": 0, "speedup": 0}
    for pair in range(pairs):
        sides = {f"{name}{pair}-old": 0, f"{name}{pair}-new": extra}
        for out, more in sides.items():
            _times(folder, out, more, sizes=sizes)
        for metric in alarms:
            done = arb("compare", *(folder / out for out in sides), "--metric", metric)
            if done.code not in (0, 1):
                raise Unavailable(done.err.strip())
            alarms[metric] += done.code
    return alarms


def measure() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(os.environ.get("KEEP", scratch))).mkdir(exist_ok=True)
        trials = {f"mine:extra={extra}": extra for extra in range(5, 100, 5)}
        tried = _times(folder, "trial", algo=",".join(["mine", *trials]), sizes="256K")
        costs = {extra: tried[algo] / tried["mine"] - 1 for algo, extra in trials.items()}
        extra = min(costs, key=lambda extra: abs(costs[extra] - SLOWDOWN))
        for metric, count in _alarms(folder, "slow", SLOWED, extra, "256K").items():
            case = f"{SLOWED} slowdowns of {costs[extra]:.0%}, by {metric}"
            yield Figure(case, "measured", f"{count} caught", "9", count >= 9)
        for metric, count in _alarms(folder, "same", PAIRS, 0, "8,4K,256K").items():
            case = f"{PAIRS} pairs of identical runs, by {metric}"
            yield Figure(case, "measured", f"{count} false alarms", "at most 2", count <= 2)
