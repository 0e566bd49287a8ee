"""All-to-all, broadcast and reduce: `auto` against the bound, and the simulator's speed."""

from collections.abc import Iterator

from .harness import Figure, arb, rows, succeeded, table

COLLECTIVES = ("alltoall", "broadcast", "reduce")
ON_CUBE = ("--topo", "hypercube:dim=3", "--emulate", "100mbit", "--backend", "gloo")
MOST_OVER_BOUND = 1.3
RANKS = 1024


def measure() -> Iterator[Figure]:
    yield large_simulation()
    yield from on_the_fabric()


def large_simulation() -> Figure:
    """Time a large `arb sim` of `auto`, which simulates every algorithm that fits."""
    case = ("--collective", "alltoall", "--topo", "fattree", "--ranks", RANKS, "--sizes", "64M")
    done = succeeded(arb("sim", "--algo", "auto", *case, "--csv", "-"))
    (row,) = table(done)
    return Figure(
        f"`arb sim` of `auto`, an all-to-all of 64 MiB on {RANKS:,} ranks of a fat tree",
        "measured",
        f"{done.seconds:.1f} s, {done.peak_bytes / 1e9:.2f} GB",
        "at most 30 s and 2 GB",
        row["status"] == "ok" and done.seconds <= 30 and done.peak_bytes <= 2e9,
    )


def on_the_fabric() -> Iterator[Figure]:
    case = ("--algo", "auto", "--collective", ",".join(COLLECTIVES), "--sizes", "4M", *ON_CUBE)
    predicted = _over_bound(rows("sim", *case))
    emulated = _over_bound(rows("run", *case, "-n", 8, "--warmup", 2))
    for name in COLLECTIVES:
        yield Figure(
            f"`auto` over the bound, `{name}` on the 3-cube, 4 MiB at 100mbit",
            "emulated",
            f"{emulated[name]:.2f}×",
            f"at most {MOST_OVER_BOUND}×",
            emulated[name] <= MOST_OVER_BOUND,
        )
        yield Figure("The prediction of that run", "simulated", f"{predicted[name]:.2f}×", "", True)


def _over_bound(found: list[dict[str, str]]) -> dict[str, float]:
    """Return the time of `auto` divided by the bound, for each collective."""
    own = (row for row in found if row["algo"] == "auto" and row["status"] == "ok")
    return {row["collective"]: float(row["time_us"]) / float(row["bound_us"]) for row in own}
