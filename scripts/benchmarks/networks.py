"""Today's networks at scale: how long they take to simulate, and what a taper costs."""

import math
from collections.abc import Iterator

from .harness import Figure, arb, rows, table

RANKS, LEAF, TAPER = 4096, 32, 4
NETWORKS = ("fattree", "dragonfly:p=8,a=16,h=8", "torus:shape=64x64")


def measure() -> Iterator[Figure]:
    for topo in NETWORKS:
        for algo in ("halving", "hring", "swing"):
            done = arb("sim", "--topo", topo, "--ranks", RANKS, "--algo", algo, "--csv", "-")
            found = table(done)
            sound = not done.code and {row["status"] for row in found} == {"ok"}
            case = f"`sim` of `{algo}` on {RANKS:,} ranks of `{topo}`, {len(found)} sizes"
            value = f"{done.seconds:.1f} s" if sound else "failed"
            yield Figure(case, "measured", value, "at most 30 s", sound and done.seconds <= 30)

    # Every step sends the whole vector, and those that leave a leaf share its uplinks.
    steps, inside = math.log2(RANKS), math.log2(LEAF)
    formula = (inside + TAPER * (steps - inside)) / steps
    ratio = _doubling(TAPER) / _doubling(1)
    case = f"`doubling` at 64 MiB on `fattree:leaf={LEAF}`, {RANKS:,} ranks, taper {TAPER} over 1"
    met = abs(ratio / formula - 1) <= 0.1
    yield Figure(case, "simulated", f"{ratio:.2f}×", f"{formula:.2f}×, within 10%", met)


def _doubling(taper: int) -> float:
    topo = f"fattree:leaf={LEAF},taper={taper}"
    (row,) = rows("sim", "--topo", topo, "--ranks", RANKS, "--algo", "doubling", "--sizes", "64M")
    return float(row["time_us"])
