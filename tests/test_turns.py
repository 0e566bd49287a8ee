"""The sampling policies, on made-up readings."""

from types import SimpleNamespace

import numpy as np

from allreduce_bench.bench.measure.coordinator import Timing
from allreduce_bench.bench.measure.turns import Racing, SamplingPolicy

COORDINATOR = SimpleNamespace(setting=SimpleNamespace(iters=None))


def case(algo):
    is_forced = algo != "vendor"
    return SimpleNamespace(is_vendor=True, forced=is_forced, row=SimpleNamespace(algo=algo))


def take(series, *seconds):
    series.add(Timing(np.array([seconds]).T, 0, 0, False), [0], 0.001, False)


def test_a_race_drops_only_the_clearly_slower():
    race = Racing(COORDINATOR)
    every = race.new_series([case("vendor"), case("close"), case("slow")])
    for series, seconds in zip(every, (1.0, 1.2, 1.3)):
        take(series, seconds, seconds)
    race.after_round(None)
    assert [bool(race.wanted(series, False)) for series in every] == [True, True, False]
    assert every[2].notes == ["dropped early, because it was clearly slower than vendor"]


def test_a_precise_case_goes_on_only_while_a_fault_is_due():
    policy = SamplingPolicy(COORDINATOR)
    (series,) = policy.new_series([case("vendor")])
    for _ in range(4):
        assert policy.wanted(series, False)
        take(series, 1.0, 1.0)
    assert policy.wanted(series, True) and not policy.wanted(series, False)
