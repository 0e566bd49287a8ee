"""The cost model: against emulated runs, against closed formulas, and at scale."""

import itertools
import math
from collections.abc import Iterator

from .harness import Figure, arb, effort, rows, spread_of, table

SIZE, RATE = "4M", "100mbit"
PAIRS = {
    "hypercube": "ring,hring,halving,doubling,twoshot",
    "torus:shape=2x3": "ring,hring,tree,circulant",
    "switch --ranks 8": "ring,switch,rmult",
    "rail:servers=2,gpus=4,intra=50,nic=50": "rail,rail:group=4",
    "nvlink": "collab,collab:share=0",
}
AT_4096 = {
    "full": "ring,doubling,halving,tree,circulant,oneshot,twoshot,hring,rmult,auto",
    "hypercube": "tree,twoshot",
    "switch": "switch",
    "rail:servers=512,gpus=8": "rail",
}
QUICK_AT_4096 = {"full": "ring,hring,auto", "hypercube": "twoshot"}


def measure() -> Iterator[Figure]:
    yield from textbook()
    yield from multiplying()
    yield from at_scale()
    yield from against_emulation()


def times(*arguments: object) -> dict[str, float]:
    found = rows(*arguments)
    return {row["algo"]: float(row["time_us"]) for row in found if row["algo"] != "vendor"}


def against_emulation() -> Iterator[Figure]:
    errors, contests, agreed = {}, 0, 0
    for topo, algos in PAIRS.items():
        flags = ("--topo", *topo.split(), "--algo", algos, "--sizes", SIZE, "--emulate", RATE)
        real = times("run", *flags, "--iters", effort(3, 6), "--warmup", 1)
        model = times("sim", *flags)
        for algo in real:
            errors[f"{algo} on {topo.split()[0]}"] = abs(model[algo] / real[algo] - 1)
        for quick, slow in itertools.permutations(real, 2):
            if real[slow] > 1.25 * real[quick]:
                contests += 1
                agreed += model[quick] < model[slow]
    median, value = spread_of(errors)
    yield Figure(
        f"`arb sim` against {len(errors)} pairs of algorithm and topology, {SIZE} at {RATE}",
        "emulated",
        value,
        "at least 12 pairs; median at most 15%",
        len(errors) >= 12 and median <= 0.15,
    )
    yield Figure(
        "The same winner where two real times are over 25% apart",
        "emulated",
        f"{agreed} of {contests}",
        "all",
        0 < contests == agreed,
    )


def textbook() -> Iterator[Figure]:
    topo = "full:link=10,latency=1us,overhead=0.4us,reduce=50"
    alpha, wire, reduce = 1.4, 1 / 10e3, 1 / 50e3  # µs, and µs per byte
    flags = ("--topo", topo, "--ranks", "2..256", "--sizes", "1K..1G:32")
    found = rows("sim", "--algo", "ring,doubling,halving", *flags)
    errors = []
    for row in found:
        ranks, size = int(row["ranks"]), int(row["bytes"])
        stages, sharded = math.log2(ranks), size * (ranks - 1) / ranks * (2 * wire + reduce)
        formula = {
            "ring": 2 * (ranks - 1) * alpha + sharded,
            "halving": 2 * stages * alpha + sharded,
            "doubling": stages * (alpha + size * (wire + reduce)),
        }[row["algo"]]
        errors.append(abs(float(row["time_us"]) / formula - 1))
    below = sum(float(row["time_us"]) < float(row["bound_us"]) for row in found)
    yield Figure(
        f"`ring`, `doubling` and `halving` on `full` against closed formulas, {len(found)} cases",
        "simulated",
        f"largest difference {max(errors):.0e}; {below} below the bound",
        "equal; none below",
        max(errors) < 1e-8 and not below,
    )


def multiplying() -> Iterator[Figure]:
    for ranks in (16, 64):
        topo = "full:latency=1us,overhead=0.4us"
        us = times(
            "sim", "--algo", "doubling,rmult", "--topo", topo, "--ranks", ranks, "--sizes", 8
        )
        saving = 1 - us["rmult"] / us["doubling"]
        case = f"`rmult` against `doubling`, 8 B on {ranks} ranks"
        yield Figure(case, "simulated", f"saves {saving:.1%}", "21%", round(saving, 2) == 0.21)


def cost(command: str, algo: str, topo: str, ranks: int) -> tuple[float, float]:
    """Return the seconds and gigabytes that one case of 1 GiB takes."""
    flags = ("--algo", algo, "--topo", topo, "--ranks", ranks, "--sizes", "1G", "--csv", "-")
    done = arb(command, *flags)
    if done.code or any(row["status"] != "ok" for row in table(done)):
        raise RuntimeError(f"{command} of {algo} on {topo}: {done.err.strip()}")
    return done.seconds, done.peak_bytes / 1e9


def at_scale() -> Iterator[Figure]:
    costs = {
        f"{algo} on {topo.partition(':')[0]}": cost("sim", algo, topo, 4096)
        for topo, algos in effort(QUICK_AT_4096, AT_4096).items()
        for algo in algos.split(",")
    }
    slowest = max(costs, key=costs.__getitem__)
    seconds, memory = costs[slowest][0], max(gigabytes for _, gigabytes in costs.values())
    yield Figure(
        f"`arb sim` at 4,096 ranks, the slowest of {len(costs)} cases",
        "measured",
        f"{seconds:.1f} s ({slowest}); at most {memory:.2f} GB",
        "under 30 s and 2 GB",
        seconds < 30 and memory < 2,
    )
    for algo, ranks, limit in (("hring", 4096, 5), ("hring", 65536, 60), ("rmult", 65536, 60)):
        seconds, memory = cost("sim", algo, "hypercube", ranks)
        case = f"`arb sim` of `{algo}` on a hypercube of {ranks:,} ranks"
        value = f"{seconds:.1f} s, {memory:.2f} GB"
        yield Figure(case, "measured", value, f"under {limit} s", seconds < limit)

    done = arb("check", "--algo", "hring", "--topo", "hypercube", "--ranks", 4096, "--sizes", "1G")
    value = f"{'not proved' if done.code else 'proved'}, in {done.seconds:.1f} s"
    yield Figure("`arb check` of `hring` on 4,096 ranks", "proved", value, "proved", not done.code)

    done = arb("sim", "--algo", "ring", "--ranks", 65536, "--sizes", "1G")
    yield Figure(
        "`arb sim` past its limits: `ring` on 65,536 ranks",
        "measured",
        f"exit {done.code} after {done.seconds:.1f} s",
        "refused at once",
        done.code == 2 and done.seconds < 5,
    )
