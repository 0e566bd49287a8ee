"""From rows to rules and files: `arb tune --from`, on made-up times."""

import json
import os
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import made_up
import pytest
import real
from hypothesis import given
from hypothesis import strategies as st

from allreduce_bench.bench.backends.mpi import Mpi
from allreduce_bench.bench.cluster import mpi
from allreduce_bench.bench.results.statistics import compared
from allreduce_bench.bench.vendors.intel_mpi import IntelMpi
from allreduce_bench.bench.vendors.library import LARGEST, Own, spans
from allreduce_bench.bench.vendors.nccl import NcclLibrary
from allreduce_bench.collectives import COLLECTIVES, OUT_OF_PLACE
from allreduce_bench.specs import parse_spec
from allreduce_bench.studies.tune import trial
from allreduce_bench.studies.tune.rules import between, rules_from
from allreduce_bench.units import parse_series

DOUBLING, RING, LINEAR = "recursive_doubling", "ring", "basic_linear"
RULES = "OMPI_MCA_coll_tuned_dynamic_rules_filename"
FORCED = "OMPI_MCA_coll_tuned_dynamic_rules_filename=sha256:0 I_MPI_ADJUST_ALLREDUCE=1 NCCL_ALGO=x"


@pytest.fixture(autouse=True)
def _no_trials(monkeypatch):
    real.need_open_mpi()
    monkeypatch.setattr(
        trial, "objection", lambda _, __, forced, ___: trial.NOT_COMMUTING * (forced.name == RING)
    )


def race(times, **columns):
    """`times` has, by size and algorithm, the time in each launch. The default takes 100."""
    columns = {"library": mpi.installed().library} | columns
    for size, entrants in times.items():
        for name, launches in entrants.items():
            for case, time in enumerate(launches):
                base = made_up.row("vendor", bytes=size, case=case, **columns)
                algo = name if name == "auto" else f"vendor:algo={name}"
                yield base
                yield compared(made_up.row(algo, time, bytes=size, case=case, **columns), base)


def check(label, times, **columns):
    """`times` has `vendor`'s time under the rules, by size."""
    columns = {"library": mpi.installed().library, "label": label} | columns
    for case in range(3):
        for size, tuned in times.items():
            for time, tuning in ((100, ""), (tuned, FORCED)):
                how = {"bytes": size, "tuning": tuning, "case": case} | columns
                yield (base := made_up.row("vendor", time, **how))
                yield compared(made_up.row("ring", 70, **how), base)


def tune(arb, *runs, flags=()):
    paths = [made_up.save(f"{n}.csv", rows) for n, rows in enumerate(runs)]
    done = arb("tune", "--from", *paths, "--out", "out", *flags)
    done.text = " ".join(done.out.split())
    return done


def checked(arb, *runs, flags=()):
    """Tune, with a made-up check in which every proposed rule halves the time."""
    runs = [list(rows) for rows in runs]
    done = tune(arb, *runs, flags=flags)
    asked = re.findall(
        r"^ +[^( ].*--ranks (\d+) .*--sizes (\S+) --label (\S+)", done.out, re.MULTILINE
    )
    like = {
        name: getattr(runs[0][0], name) for name in ("library", "hosts", "collective", "placement")
    }
    rows = [
        row
        for ranks, sizes, label in asked
        for row in check(label, dict.fromkeys(parse_series(sizes), 50), ranks=int(ranks), **like)
    ]
    for file in Path("out").glob("*.*"):  # or else the second command would keep a copy of them
        file.unlink()
    return tune(arb, *runs, rows, flags=flags)


def blocks():
    """The rules file as Open MPI reads it: by rank count, (from bytes, algorithm)."""
    lines = (line.partition("#")[0] for line in Path("out/tuned.rules").read_text().splitlines())
    numbers = map(int, " ".join(lines).split())
    assert (next(numbers), next(numbers)) == (1, 2)
    found = {}
    for _ in range(next(numbers)):
        ranks = next(numbers)
        found[ranks] = [tuple(next(numbers) for _ in range(4))[:2] for _ in range(next(numbers))]
    assert not list(numbers)
    return found


def exported(name="tuning.env"):
    line = f"set -eu; . {Path('out', name).resolve()}; env -0"
    out = subprocess.check_output(["sh", "-c", line], cwd="/", env={"PATH": os.defpath}, text=True)
    pairs = dict(each.split("=", 1) for each in out.split("\0") if each)
    return {name: value for name, value in pairs.items() if "MPI" in name or "NCCL" in name}


def label_in(done):
    return done.out.partition("--label ")[2].split()[0]


def test_rules_cover_what_was_measured_on_each_rank_count(arb):
    four = race(
        {1024: {DOUBLING: [50] * 3, LINEAR: [80] * 3}, 4096: {DOUBLING: [90] * 3, LINEAR: [60] * 3}}
    )
    done = checked(arb, four, race({1024: {LINEAR: [50] * 3}}, ranks=8))
    default = [(0, 0)]
    assert blocks() == {
        0: default,
        4: [(0, 0), (1024, 3), (4096, 1), (4097, 0)],
        5: default,
        8: [(0, 0), (1024, 1), (1025, 0)],
        9: default,
    }
    assert Path(exported()["OMPI_MCA_coll_tuned_dynamic_rules_filename"]).is_file()
    assert "The rules for 8 ranks held" in done.text and not Path("out/unchecked").exists()


def test_rules_are_not_in_force_before_their_check(arb):
    four, eight = ([*race({1024: {DOUBLING: [50] * 3}}, ranks=ranks)] for ranks in (4, 8))
    done = tune(arb, four, eight)
    assert exported() == {} and "To use them" not in done.text and "unchecked" in done.text
    assert f"(. {Path('out/unchecked/8-ranks/check.env').resolve()};" in done.out
    assert Path(exported("unchecked/8-ranks/check.env")[RULES]).is_file()
    done = tune(arb, four, eight, check(label_in(done), {1024: 50}))
    assert set(blocks()) == {0, 4, 5} and "for 8 ranks must first pass a check" in done.text


@pytest.mark.parametrize("launches", [[97] * 3, [50, 60, 101], [120] * 3])
def test_a_gain_within_noise_leaves_the_default(launches, arb):
    done = tune(arb, race({1024: {DOUBLING: launches}}))
    assert done.code == 0 and "The default is already best" in done.text
    assert exported() == {}


def test_a_rule_must_not_lose_in_either_mode(arb):
    tune(arb, race({64: {DOUBLING: [40] * 3}}), race({64: {DOUBLING: [115] * 3}}, mode="stream"))
    assert exported() == {}


def test_what_was_ever_wrong_or_was_a_fall_back_is_not_used(arb):
    rows = [
        *race({4: {"rabenseifner": [10] * 3}, 64: {DOUBLING: [10] * 3}, 256: {DOUBLING: [10] * 3}})
    ]
    rows[-1] = replace(rows[-1], status="wrong", note="rank 2 differs")
    done = checked(arb, rows, race({64: {LINEAR: [80] * 3}}))
    assert blocks()[4] == [(0, 0), (64, 1), (65, 0)]
    assert f"{DOUBLING} is left out: at 256 it was wrong: rank 2 differs" in done.text


def test_an_unsafe_winner_needs_the_flag_and_brings_a_warning(arb):
    rows = [*race({1024: {RING: [40] * 3, DOUBLING: [80] * 3, "auto": [20] * 3}})]
    done = checked(arb, rows)
    assert blocks()[4][1] == (1024, 3) and "ring would gain 2.50× at 1K" in done.text
    assert "Our auto on p2p beats the library's best by 2.00× at 1K" in done.text
    assert "WARNING" not in Path("out/tuning.env").read_text()
    checked(arb, rows, flags=["--assume-commutative"])
    assert blocks()[4][1] == (1024, 4) and "WARNING" in Path("out/tuned.rules").read_text()


def test_a_second_tuning_keeps_the_first_ones_files(arb):
    rows = [*race({1024: {DOUBLING: [50] * 3}})]
    checked(arb, rows)
    first = {path.name: path.read_text() for path in Path("out").iterdir()}
    assert "kept in" not in arb("tune", "--from", "0.csv", "1.csv", "--out", "out").err
    assert "kept in out/earlier-1" in tune(arb, race({1024: {DOUBLING: [100] * 3}})).err
    assert {path.name: path.read_text() for path in Path("out/earlier-1").iterdir()} == first
    assert "tuned.rules" in first and exported() == {}


def test_the_check_takes_back_what_does_not_hold(arb):
    rows = [*race({1024: {DOUBLING: [50] * 3}, 2048: {LINEAR: [50] * 3}})]
    label = label_in(tune(arb, rows))
    done = tune(arb, rows, check(label, {1024: 50, 2048: 110}))
    assert blocks()[4] == [(0, 0), (1024, 3), (1025, 0)]
    assert "2.00× written" in done.text and "0.91× taken back" in done.text
    assert "To check" not in done.text

    assert "must first pass" in tune(arb, rows, check("check-other", {1024: 50, 2048: 50})).text
    assert "No rule held" in tune(arb, rows, check(label, {1024: 100, 2048: 100})).text
    assert exported() == {} and not Path("out/tuned.rules").exists()


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"library": "MPICH 4.3.0"}, "the runs mix MPICH 4.3.0 and Open MPI"),
        ({"hosts": 2}, "4 ranks with different hosts"),
        ({"machine": "Another"}, "different machine"),
    ],
)
def test_runs_that_one_file_cannot_serve_are_refused(other, words, arb):
    times = {1024: {DOUBLING: [50]}}
    done = tune(arb, race(times), race(times, **other))
    assert done.code == 2 and words in done.err and not Path("out").exists()


def test_runs_without_a_race_or_of_another_library_are_refused(arb):
    assert "none of the library's own" in tune(arb, race({64: {"auto": [50]}})).err
    assert "is loaded" in tune(arb, race({64: {RING: [50]}}, library="Open MPI 4.1.6")).err


def test_across_hosts_han_is_told_to_hand_over(arb):
    checked(arb, race({1024: {DOUBLING: [50] * 3}}, hosts=2))
    assert "1024 tuned" in Path(exported()["OMPI_MCA_coll_han_dynamic_rules_filename"]).read_text()


def test_open_mpi_6_gets_rules_that_name_both_ends(arb, monkeypatch):
    six = mpi.installed()._replace(version=[6, 0, 0])
    monkeypatch.setattr(mpi, "installed", lambda: six)
    checked(arb, race({1024: {DOUBLING: [50] * 3}, 2048: {DOUBLING: [50] * 3}}))
    rule = {"msg_size_min": 1024, "msg_size_max": 2048, "alg": DOUBLING, "seg_size": 0}
    assert json.loads(Path(exported()[RULES]).read_text())["collectives"] == {
        "allreduce": [{"comm_size_min": 4, "comm_size_max": 4, "rules": [rule]}]
    }


def test_open_mpi_gets_no_rule_for_an_all_gather_in_place(arb):
    times = {1024: {"bruck": [50] * 3}}
    done = tune(arb, race(times, collective="allgather"))
    assert "bruck would gain 2.00× at 1K" in done.text and "--out-of-place" in done.text
    assert "To check" not in done.text
    done = checked(arb, race(times, collective="allgather", placement=OUT_OF_PLACE))
    assert RULES in exported() and "Such calls keep the default" in done.text


def _use(monkeypatch, library):
    monkeypatch.setattr(Mpi, "own", lambda environment: library)
    return {"library": library.name}


def test_intel_s_ranges_leave_no_measured_size_to_preset_0(arb, monkeypatch):
    library = IntelMpi("Intel MPI 2021", {})
    library.algorithms = {str(n): Own(str(n), n) for n in range(4)}
    named = _use(monkeypatch, library)
    rows = [
        *race({64: {"1": [50] * 3, "2": [99] * 3}, 128: {"1": [150] * 3, "2": [101] * 3}}, **named)
    ]
    label = label_in(tune(arb, rows))
    ranges = {"I_MPI_ADJUST_ALLREDUCE": f"0:0-63;1:64-127;2:128-128;0:129-{LARGEST}"}
    tune(arb, rows, check(label, {64: 50, 128: 101}, **named))
    assert (exported(), exported("tuning-4-ranks.env")) == ({}, ranges)
    tune(arb, rows, check(label, {64: 50, 128: 130}, **named))
    assert exported() == {} and not Path("out/tuning-4-ranks.env").exists()


def tuner_lines():
    text = Path("out/nccl_tuner.csv").read_text()
    assert "never been run" in text and max(map(len, text.splitlines())) < 255
    return [line for line in text.splitlines() if not line.startswith("#")]


def test_nccl_algo_is_checked_and_stays_out_of_tuning_env(arb, monkeypatch):
    named = _use(monkeypatch, NcclLibrary("NCCL 2.29.7", {}, (2, 29, 7)))
    ring = {"Ring": [59] * 3, "Ring,proto=Simple": [60] * 3}
    rows = [*race({64: ring | {"Tree,proto=LL": [200] * 3}, 4096: ring}, **named)]
    tune(arb, rows)
    assert not Path("out/tuning-4-ranks.env").exists()
    checked(arb, rows)
    assert (exported(), exported("tuning-4-ranks.env")) == ({}, {"NCCL_ALGO": "allreduce:Ring"})
    assert tuner_lines() == ["allreduce,64,4096,ring,simple,0,1,4"]


@pytest.mark.parametrize(
    ("version", "small", "large", "lines"),
    [
        ((2, 29, 7), "NVLS", "NVLS", ["64,4096,nvls,simple"]),  # which has no avg
        ((2, 29, 7), "Tree,proto=LL", "Ring", ["64,4095,tree,ll"]),
        ((2, 21, 5), "Ring", "Ring", []),  # the variable would bind every collective
    ],
)
def test_nccl_algo_is_not_proposed(version, small, large, lines, arb, monkeypatch):
    named = _use(monkeypatch, NcclLibrary("NCCL", {}, version))
    done = tune(arb, race({64: {small: [50] * 3}, 4096: {large: [50] * 3}}, **named))
    assert exported() == {} and "To check" not in done.text
    assert ("a line must name a protocol" in done.text) == (large == "Ring")
    if lines:
        assert tuner_lines() == [f"allreduce,{line},0,1,4" for line in lines]


@given(st.dictionaries(st.integers(1, LARGEST), st.sampled_from([None, "a", "b"]), max_size=12))
def test_spans_tile_all_sizes_and_give_each_its_pick(picks):
    found = list(spans(list(rules_from(dict(sorted(picks.items())), 4, 1))))
    assert [first for first, _, _ in found] == [0, *(last + 1 for _, last, _ in found[:-1])]
    assert found[-1][1] == LARGEST and all(first <= last for first, last, _ in found)
    for size, pick in picks.items():
        assert [each for first, last, each in found if first <= size <= last] == [pick]


@given(st.integers(1, 1 << 20), st.integers(1, 1 << 20), st.sampled_from([1, 4, 8]))
def test_a_size_between_two_is_whole_elements(low, gap, itemsize):
    low, high = low * itemsize, (low + gap) * itemsize
    size = between(low, high, itemsize)
    assert gap == 1 or (low < size < high and size % itemsize == 0)


@pytest.mark.parametrize("name", ["Tree", "tree"])
def test_an_algorithm_of_another_collective_is_skipped_in_any_letter_case(name):
    library, spec = NcclLibrary("NCCL", {}, (2, 27)), parse_spec(f"vendor:algo={name}")
    assert library.offered(spec) is not None
    assert library.of(COLLECTIVES["allgather"]).offered(spec) is None
