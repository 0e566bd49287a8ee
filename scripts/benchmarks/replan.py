"""Emulated runs on uneven links and with a late rank, and how well `arb sim` predicts them."""

from collections.abc import Iterator
from dataclasses import dataclass

from .harness import ROOT, Figure, effort, rows, spread_of

MIXED = ROOT / "configs/networks/mixed.toml"
LATE_US = 300_000  # long enough for the other ranks to finish their reduce-scatter


@dataclass(frozen=True)
class Contest:
    """A contest is one emulated run and its prediction, with a row for each algorithm."""

    name: str
    real: dict[str, dict[str, str]]
    model: dict[str, dict[str, str]]
    waiting_us: float = 0.0  # the part of every time that passes before the last rank arrives

    @staticmethod
    def run(name: str, *flags: object, waiting_us: float = 0.0) -> "Contest":
        real = rows("run", *flags, "--iters", effort(3, 8), "--warmup", 0)
        model = rows("sim", *flags)
        by_algo = ({row["algo"]: row for row in found} for found in (real, model))
        return Contest(name, next(by_algo), next(by_algo), waiting_us)

    def real_us(self, algo: str) -> float:
        return float(self.real[algo]["time_us"]) - self.waiting_us

    def model_us(self, algo: str) -> float:
        return float(self.model[algo]["time_us"]) - self.waiting_us


def measure() -> Iterator[Figure]:
    # At higher rates, two cores would limit these runs, and not the links.
    slow = Contest.run(
        "3-cube with a link 4 times slower",
        *(
            "--algo",
            effort("auto", "auto,tree"),
            "--topo",
            "hypercube:dim=3",
            "--sizes",
            "16M",
            "--emulate",
            "100mbit",
        ),
        *("--fault", "slow:link=0-1,factor=4,at=0"),
    )
    yield over_the_optimum(slow)
    mixed = Contest.run(
        "`mixed.toml`",
        *("--algo", "auto,halving", "--topo", MIXED, "--sizes", "16M", "--emulate", "600mbit"),
    )
    yield over_the_optimum(mixed)
    late = Contest.run(
        "8 ranks with one late",
        *("--algo", "stragglar,ring", "--ranks", 8, "--sizes", "448K", "--emulate", "20mbit"),
        *("--fault", f"delay:rank=2,time={LATE_US}us,at=0"),
        waiting_us=LATE_US,
    )
    speedup = late.real_us("ring") / late.real_us("stragglar")
    case = "`stragglar` against `ring` after the late rank arrives, 8 ranks, 448 KiB"
    yield Figure(case, "emulated", f"{speedup:.2f}× as fast", "at least 1.2×", speedup >= 1.2)
    yield from predictions([slow, mixed, late])


def over_the_optimum(contest: Contest) -> Figure:
    """Compare `auto` with the bound, which is the optimum where all links join ranks.

    The bound is taken from the simulation, since the run's own rests on the rates that it measured.
    """
    ratio = contest.real_us("auto") / float(contest.model["auto"]["bound_us"])
    case = f"`auto` over the optimum, {contest.name}, 16 MiB"
    return Figure(case, "emulated", f"{ratio:.2f}×", "at most 1.3×", ratio <= 1.3)


def predictions(contests: list[Contest]) -> Iterator[Figure]:
    errors = {
        f"`{algo}`, {contest.name}": abs(contest.model_us(algo) / contest.real_us(algo) - 1)
        for contest in contests
        for algo in contest.model
    }
    _, value = spread_of(errors)
    case = (
        f"`arb sim --emulate` against those {len(errors)} times, without the wait for a late rank"
    )
    yield Figure(case, "emulated", value, "each within 15%", max(errors.values()) <= 0.15)
    agreed = [
        min(contest.model, key=contest.model_us) == min(contest.model, key=contest.real_us)
        for contest in contests
        if len(contest.model) > 1
    ]
    case = "The same winner, in the runs of two algorithms"
    yield Figure(case, "emulated", f"{sum(agreed)} of {len(agreed)}", "all", all(agreed))
