from pathlib import Path

import numpy as np
import pytest
from made_up import row, run_folder, save

from allreduce_bench.bench.results.significance import differences, holm, side, t_tail

TIMES = {(algo, size): 10.0 * size for size in (8, 64, 512) for algo in ("vendor", "ring")}


def slowed(factor, algos=("ring",)):
    return {case: time * (factor if case[0] in algos else 1) for case, time in TIMES.items()}


def compare(arb, times, *flags, **run):
    run_folder(Path("old"), TIMES, **run)
    run_folder(Path("new"), times, seed=1, **run)
    return arb("compare", "old", "new", *flags)


def compare_rows(arb, old, new, *flags):
    return arb("compare", save("old.csv", old), save("new.csv", new), *flags)


@pytest.mark.parametrize(
    ("t", "freedom", "tail"),
    [(12.706, 1, 0.025), (2.920, 2, 0.05), (3.365, 5, 0.01), (3.930, 12, 0.001), (0, 7, 0.5)],
)
def test_t_tail_matches_the_tables(t, freedom, tail):
    assert t_tail(t, freedom) == pytest.approx(tail, rel=1e-3)


def test_one_disturbed_launch_neither_hides_a_slowdown_nor_makes_one():
    def changed(old, new):
        (found,) = differences([(side(np.log(old)), side(np.log(new)))])
        return found.beyond_noise

    assert changed([100, 102, 99, 9000], [131, 129, 133, 130])
    assert not changed([100, 102, 99, 101], [100, 9000, 8000, 8500])
    assert not changed([100, 100, 100, 100], [99, 130, 130, 130])


def test_holm():
    assert holm([0.04, 0.01, 0.03, 0.016], 0.05) == [False, True, False, True]


def test_noise_rarely_alarms_over_many_cases_and_a_slowdown_still_does():
    random = np.random.default_rng(0)

    def alarms(shift):
        levels = random.standard_t(5, (26, 2, 4)) * 0.04
        levels[::2, 1] += shift
        found = differences([(side(old), side(new)) for old, new in levels])
        return any(one.beyond_noise and one.change > np.log(1.1) for one in found)

    assert sum(alarms(0) for _ in range(200)) <= 10
    assert sum(alarms(np.log(1.3)) for _ in range(50)) == 50


@pytest.mark.parametrize(
    ("factor", "flags", "code", "words"),
    [
        (1.0, [], 0, "No regression in 6 cases ("),
        (1.3, [], 1, "3 regressions"),
        (1.3, ["--threshold", "50%"], 0, "3 slower"),
        (0.7, [], 0, "3 faster"),
        (1.3, ["--where", "algo=vendor"], 0, "in 3 cases"),
        (1.3, ["--metric", "speedup"], 1, "3 regressions"),
    ],
)
def test_verdicts(arb, factor, flags, code, words):
    done = compare(arb, slowed(factor), *flags)
    assert done.code == code and words in done.out and not done.err


@pytest.mark.parametrize("file", ["", "results.csv"])
def test_noise_between_launches_counts_though_each_launch_is_steady(arb, file):
    assert compare(arb, slowed(1.2), noise=0.3).code == 0
    if file:
        for name in ("old", "new"):
            Path(name, "samples.csv").unlink()
    done = arb("compare", Path("old", file), Path("new", file))
    assert done.code == 0 and "unclear" in done.out


def test_speedup_forgives_a_slower_runner(arb):
    assert compare(arb, slowed(1.5, ("vendor", "ring"))).code == 1
    assert arb("compare", "old", "new", "--metric", "speedup").code == 0


@pytest.mark.parametrize(
    ("factor", "columns", "code"), [(1, {}, 0), (1.2, {}, 1), (1.2, {"library": "Newer"}, 0)]
)
def test_vendor_shows_the_pace_of_a_machine_that_has_two(arb, factor, columns, code):
    run_folder(Path("old"), TIMES, pace=[2, 1, 2, 2])
    run_folder(Path("new"), slowed(factor), pace=[1, 1, 2, 1], seed=1, **columns)
    done = arb("compare", "old", "new")
    assert done.code == code and ("3 regressions" in done.out) == bool(code)
    assert ("* Against vendor" in done.out) == (not columns)


def test_a_machine_that_is_clearly_slower_is_not_forgiven_as_pace(arb):
    run_folder(Path("old"), TIMES, pace=[1, 1.2, 1.1, 1])
    run_folder(Path("new"), TIMES, pace=[3, 3.6, 3.3, 3], seed=1)
    assert "6 regressions" in arb("compare", "old", "new").out


def test_single_launches_assume_noise_and_say_so(arb):
    small, large = (compare_rows(arb, [row()], [row(time=time)]) for time in (112, 130))
    assert (small.code, large.code) == (0, 1) and "--runs 4" in small.err


def test_folders_of_single_launches_pool(arb):
    for seed in range(4):
        run_folder(Path("old"), TIMES, launches=1, noise=0.005, seed=seed)
        run_folder(Path("new"), slowed(1.15), launches=1, noise=0.005, seed=9 + seed)
    done = arb("compare", "old", "new")
    assert done.code == 1 and "3 regressions" in done.out and not done.err


def test_simulated_rows_have_no_noise(arb):
    old, new = ([row(time=time, source="simulated")] for time in (100, 111))
    assert compare_rows(arb, old, new).code == 1
    assert compare_rows(arb, old, old, "--threshold", "0").code == 0


@pytest.mark.parametrize(
    ("before", "after", "code"),
    [
        ("ok", None, 1),
        ("ok", "wrong", 1),
        ("ok", "failed", 1),
        ("ok", "unsupported", 1),
        ("ok", "recovered", 1),
        ("masked", "recovered", 1),
        ("failed", "ok", 0),
        ("unsupported", None, 0),
        (None, "ok", 0),
    ],
)
def test_statuses(arb, before, after, code):
    old, new = ([row("vendor"), *[row(status=s)] * bool(s)] for s in (before, after))
    assert compare_rows(arb, old, new).code == code


def test_other_machines_and_libraries_are_warned_of(arb):
    done = compare_rows(arb, [row()], [row(machine="B", library="C", label="x", plan="y")])
    assert done.code == 0 and "machines differ" in done.err and "libraries differ" in done.err


@pytest.mark.parametrize(
    ("new", "flags", "message"),
    [
        ([row(ranks=8)], [], "no case in common: ranks was 4 and is 8"),
        ([], [], "no rows"),
        ([row(), row(machine="B")], [], "differ in machine"),
        ([row()], ["--metric", "speedup"], "--metric time"),
        ([row()], ["--threshold", "0.1"], "write it as 10%"),
    ],
)
def test_what_cannot_be_compared_is_exit_2(arb, new, flags, message):
    done = compare_rows(arb, [row()], new, *flags)
    assert done.code == 2 and message in done.err
