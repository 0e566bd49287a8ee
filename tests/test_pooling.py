"""`arb run`, `arb report` and `arb compare` pool by one rule, and count survival by another."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import real
from made_up import PLAIN, row, save

from allreduce_bench.bench.results.csv_file import parse_rows, read_rows
from allreduce_bench.bench.results.importers.log import Hints
from allreduce_bench.bench.results.pooling import pool_launches
from allreduce_bench.bench.results.statistics import compared, timed
from allreduce_bench.bench.results.survival import Faults, faults, survival
from allreduce_bench.render.fault_plot import reliability
from allreduce_bench.render.grouping import Grouping
from allreduce_bench.studies.compare.sides import read_side

KILL = "kill:rank=1"


def pooled_by_run(launches, fault=""):
    """Launches are (status, survivors, time). Gives the run's row, and each as a run of its own."""
    rows = [replace(PLAIN, algo="ring", fault=fault, status=s, survivors=n) for s, n, _ in launches]
    times = [[time] * 6 if time else [] for _, _, time in launches]
    return pool_launches(rows, times), [timed(one, [own]) for one, own in zip(rows, times)]


def pooled_by_compare(path):
    (outcome,) = read_side(path, [], Hints(), print).values()
    return outcome


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("launches", "status", "time", "count", "pools"),
    [
        ([("ok", None, 10), ("ok", 4, 20), ("ok", None, 90)], "ok", 20, 3, 1),
        ([("wrong", None, 10), ("failed", None, None), ("ok", None, 30)], "wrong", 20, 2, 1),
        ([("wrong", None, None), ("failed", None, None)], "wrong", None, None, 1),
        ([("wrong", 4, 10), ("ok", 3, 30)], "wrong", 10, 1, 2),
        ([("ok", None, 10), ("failed", None, None), ("ok", None, 30)], "failed", None, None, 2),
        ([("failed", None, None), ("unsupported", None, None)], "failed", None, None, 2),
        ([("ok", 4, 10), ("ok", 3, 50), ("ok", 3, 70)], "ok", 60, 2, 2),
        ([("ok", 4, 10), ("ok", 4, 10), ("recovered", 4, 70)], "recovered", 70, 1, 2),
        ([("ok", None, None), ("ok", None, 10), ("ok", None, 30)], "ok", 20, 2, 1),
    ],
)
def test_run_report_and_compare_agree(arb, launches, order, status, time, count, pools):
    run, rows = pooled_by_run(launches[::order])
    assert (run.status, run.time_us, run.launches) == (status, time, count)

    listed = parse_rows(arb("report", path := save(Path("a.csv"), rows), "--csv", "-").out, path)
    worst = max(listed, key=lambda one: (one.severity, one.lost))
    figures = ("status", "lost", "launches", "samples", "time_us", "min_us", "busbw_gbs")
    assert len(listed) == pools and worst.cells(figures) == pytest.approx(run.cells(figures))

    outcome = pooled_by_compare(path)
    assert outcome.row.cells(("status", "lost")) == run.cells(("status", "lost"))
    correct = status in ("ok", "recovered")
    assert (outcome.time and outcome.time.launches) == (count if correct else None)


def test_a_row_says_when_it_stands_for_only_some_launches():
    assert pooled_by_run([("ok", 4, 9), ("failed", 4, None)])[0].note == "in 1 of 2 launches"
    assert pooled_by_run([("ok", 4, 9), ("ok", 4, 9)])[0].note == ""


def test_a_later_launchs_note_is_kept(arb):
    rows = [row(), row(note="busy")]
    assert pool_launches(rows, [[1], [1]]).note == "busy"
    assert [one["note"] for one in arb("report", save("a.csv", rows), "--csv", "-").rows] == [
        "busy"
    ]


def test_trials_give_their_worst_pool_where_a_case_has_one_row(arb):
    launches = [("recovered", 3, 10), ("recovered", 2, 50), ("recovered", 2, 50)]
    run, rows = pooled_by_run(launches, KILL)
    outcome = pooled_by_compare(path := save(Path("a.csv"), rows))
    assert (run.survivors, run.launches, run.time_us) == (2, 2, 50)
    assert (outcome.row.survivors, outcome.time.launches) == (2, 2)
    assert len(arb("report", path, "--csv", "-").rows) == 3


def test_pooled_busbw_counts_the_survivors(arb):
    (one,) = arb("report", save("a.csv", [row(survivors=2)] * 2), "--csv", "-").rows
    assert float(one["busbw_gbs"]) == float(one["algbw_gbs"]) == pytest.approx(1024 / 100e3)


def test_rows_that_lost_ranks_are_not_set_against_full_ones(arb):
    rows = [row("vendor", 500), row("ring", 100, survivors=3)]
    assert compared(rows[1], rows[0]).speedup is None
    out = arb("report", save("a.csv", rows), "--json", "a.json", "--wide", "w.csv").out
    assert "best" not in out and out.count("3 ranks left") == 1
    _, ring = json.loads(Path("a.json").read_text())
    assert (ring["speedup"], ring["verdict"]) == (None, None)
    assert Path("w.csv").read_text().endswith(",500,\n")


def test_compare_sees_lost_ranks_however_quick_the_rest_are(arb):
    full, less = save("a.csv", [row()]), save("b.csv", [row(time=10, survivors=3)])
    worse, better = arb("compare", full, less), arb("compare", less, full)
    assert worse.code == 1 and "lost 0 ranks, and now 1" in worse.out and "-90" not in worse.out
    assert better.code == 0 and "1 fixed" in better.out


def test_a_worse_status_is_not_called_a_slower_vendor(arb):
    old, new = (save(f"{s}.csv", [row("vendor", status=s)]) for s in ("ok", "masked"))
    done = arb("compare", old, new)
    assert done.code == 1 and "vendor itself is slower" not in done.out


def test_each_trial_is_compared_by_its_own_speedup(arb):
    def trials(name, times):
        columns = {"fault": "cut:link=random", "source": "simulated", "baseline": "vendor"}
        rows = [row("vendor", 2 * time, **columns) for time in times]
        return save(name, rows + [row("ring", time, speedup=2.0, **columns) for time in times])

    sides = trials("a.csv", [10, 10, 90]), trials("b.csv", [90, 10, 10])
    done = arb("compare", *sides, "--metric", "speedup")
    assert done.code == 0 and done.out.count("2.00×") == 2


def test_an_unsupported_trial_counts_nowhere(arb):
    one = row(fault="cut:link=RANDOM,count=2,kill:rank=1", status="recovered", healthy_us=50.0)
    others = [replace(one, status=s, time_us=None) for s in ("failed", *["unsupported"] * 4)]
    rows = [one] * 3 + others + [replace(others[-1], algo="rail", note="needs rails")] * 2
    (point,) = survival(rows)
    assert (point.faults, point.trials, point.survival, point.median_slowdown) == (3, 4, 0.75, 2)

    out = arb("report", save("a.csv", rows)).out
    (line,) = [line for line in out.splitlines() if "%" in line]
    assert line.split()[-6:] == ["75%", "0%", "100", "µs", "2.00×", "2.00×"]
    assert "4 trials each" in out
    assert "rail is unsupported: needs rails" in out
    assert "75.0%" in arb("report", "a.csv", "--group-by", "algo").out

    (curve,) = next(reliability(rows, Grouping(), "survived")).curves
    assert curve.points == [(3, 75, 100 * point.survival_low, 100 * point.survival_high)]


@pytest.mark.parametrize("other", [{"dtype": "int8"}, {"topo": "full:shape=2x2"}])
def test_another_settings_row_is_no_further_trial(arb, other):
    rows = [row(fault=KILL, status="recovered"), row(fault=KILL, status="failed", **other)]
    assert [point.survival for point in survival(rows)] == [1, 0]
    out = arb("report", save("a.csv", rows)).out
    assert "failed" in out and "50%" not in out


@pytest.mark.parametrize(
    ("cell", "meaning"),
    [
        ("cut:count=3,link=random", Faults(3, True, "cut:link=random")),
        ("kill:rank=1,at=2,cut:link=0-1", Faults(2, False, "kill:rank=1,at=2,cut:link=0-1")),
        ("cut:count=some random ones", Faults(1, False, "cut:count=some random ones")),
        ("", Faults(0, False, "")),
    ],
)
def test_a_fault_cell_is_read_as_specs(cell, meaning):
    assert faults(cell) == meaning


def test_the_caveat_on_a_log_does_not_depend_on_its_wording(arb):
    header = "# OSU MPI Allreduce Latency Test v7.0\n# Size Avg Latency(us)"
    Path("plain.log").write_text(f"{header}\n8 2.50\n")
    Path("checked.log").write_text(f"{header} Validation\n8 2.50 Pass\n")
    assert "not validated" in arb("report", "plain.log").out
    assert "not validated" not in arb("report", "checked.log").out
    reworded = save("a.csv", [row(source="imported", note="unchecked")])
    assert "not validated" in arb("report", reworded).out


@pytest.mark.parametrize(
    ("launches", "pools"),
    [
        ([("ring", "ring"), ("a ring, in other words", "ring")], [2]),
        ([("ring", "ring"), ("ring", "ring tile=4096")], [1, 1]),
        ([("ring", ""), ("ring", ""), ("ring, in tiles of 4K", "")], [2, 1]),
        ([("ring", ""), ("ring", "ring"), ("reworded", "ring"), ("other", "")], [3, 1]),
        ([("ring", ""), ("ring", "ring topo=1"), ("ring", "ring topo=2")], [1, 1, 1]),
    ],
)
def test_rows_pool_on_their_variant_and_older_rows_on_their_words(arb, launches, pools):
    path = save("a.csv", [row(plan=plan, variant=variant) for plan, variant in launches])
    assert [int(one["launches"]) for one in arb("report", path, "--csv", "-").rows] == pools
    assert arb("compare", path, path).code == (0 if len(pools) == 1 else 2)


def test_an_edited_topology_file_does_not_pool_with_what_it_was(arb, tmp_path):
    for link in (10, 10, 20):
        assert arb("topo", f"ring:link={link}", "--ranks", 4, "--save", "net.toml").code == 0
        done = arb("sim", "--topo", "net.toml", "--algo", "ring", "--sizes", "1M", "--csv", "a.csv")
        # Where only one inner link changes, `machine` does not show it.
        (one,) = read_rows(tmp_path / "a.csv")
        save(tmp_path / f"{one.run}.tsv", [replace(one, machine="")])
        assert done.code == 0 and one.variant.startswith("ring topo=")
    rows = arb("report", *tmp_path.glob("*.tsv"), "--csv", "-").rows
    assert sorted(one["launches"] or "1" for one in rows) == ["1", "2"]


def test_the_variant_has_the_choices_and_none_of_the_remarks(arb):
    flags = "--algo doubling,tree:trees=1,chunks=2,auto --ranks 6 --sizes 8 --csv -"
    doubling, tree, auto = arb("sim", *flags.split()).rows
    assert (doubling["variant"], tree["variant"]) == ("doubling", "tree:trees=1,chunks=2")
    assert "folded" in doubling["plan"] and auto["plan"].startswith(auto["variant"] + " (")


def test_rows_that_were_measured_in_other_ways_do_not_pool(arb, tmp_path):
    ways = {"plain": "", "cold": "--warmup 0", "guarded": "--recover"}
    for out, flags in ways.items():
        assert real.run(f"--ranks 2 --sizes 8 -n 1 --out {out} {flags}", tmp_path).code == 0
    rows = arb("report", *ways, "--where", "algo=ring", "--csv", "-").rows
    assert sorted(one["variant"] for one in rows) == ["ring", "ring recover=yes", "ring warmup=0"]
    assert "ring (ring recover=yes)" in arb("report", *ways).out


def test_a_row_says_when_another_case_made_mpi_allow_threads(tmp_path):
    real.need_open_mpi()
    links = [[a, b, 1] for b in range(5) for a in range(b)]
    (tmp_path / "five.toml").write_text(f"format = 1\nranks = 5\nlinks = {links}")
    line = "--backend mpi --topo five.toml --no-emulate --sizes 64 -n 1"
    vendor, *_ = real.run(f"{line} --algo hring:copies=2", tmp_path).rows
    assert vendor["variant"].endswith(" threads=multiple")


def test_an_export_is_refused_beside_a_run_that_it_has_pooled(arb):
    runs = [save(f"{name}.csv", [row(run=name, case=0, launches=1)]) for name in "ab"]
    assert arb("report", *runs, "--csv", "pooled.csv").code == 0
    assert [one["launches"] for one in arb("report", "pooled.csv", "--csv", "-").rows] == ["2"]
    done = arb("report", "pooled.csv", *runs)
    assert done.code == 2 and "would count twice" in done.err
