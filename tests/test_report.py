import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from conftest import ROOT
from made_up import row, run_folder, save

from allreduce_bench.bench.results.bulk import read_in_bulk
from allreduce_bench.bench.results.csv_file import read_rows
from allreduce_bench.bench.results.frame import to_rows

TIMES = {("vendor", 8): 10, ("ring", 8): 20, ("vendor", 1 << 20): 900, ("ring", 1 << 20): 300}


def report(arb, rows, *flags):
    return arb("report", save("in.csv", rows), *flags)


def test_winner_crossover_speedup_and_bound(arb):
    rows = [
        row(algo, time, bytes=size, bound_us=size / 8192) for (algo, size), time in TIMES.items()
    ]
    out = report(arb, rows).out
    (line,) = [line for line in out.splitlines() if "300 µs" in line]
    assert line.split()[-4:] == ["3.00×", "2.94–3.06", "2.34", "best"]
    assert "ring overtakes vendor between 8 and 1M" in out


def test_launches_pool_by_medians_and_speedup_follows(arb):
    rows = [row("ring", time, run=str(time), case=0) for time in (100, 200, 900)]
    ring, _ = report(arb, [*rows, row("vendor", 400)], "--csv", "-").rows
    assert (ring["time_us"], ring["launches"], ring["samples"]) == ("200", "3", "18")
    assert (ring["ci_low_us"], ring["ci_high_us"], ring["speedup"]) == ("100", "900", "2")
    assert float(ring["busbw_gbs"]) == pytest.approx(1024 / 200e3 * 1.5)
    assert len(report(arb, rows, "--no-pool", "--csv", "-").rows) == 3


@pytest.mark.parametrize(
    "other",
    [{"label": "x"}, {"machine": "x"}, {"plan": "x"}, {"source": "simulated"}, {"hosts": None}],
)
def test_unlike_rows_do_not_pool(arb, other):
    assert len(report(arb, [row(), row(**other)], "--csv", "-").rows) == 2


def test_one_wrong_launch_takes_a_case_out_of_the_ranking(arb):
    rows = [row("vendor", 500), row("ring", 1), row("ring", 1, status="wrong", note="rank 2")]
    _, ring = report(arb, rows, "--csv", "-").rows
    assert (ring["status"], ring["note"], ring["speedup"]) == ("wrong", "rank 2", "")
    assert "best" not in report(arb, rows).out


def test_a_failed_launch_and_fault_trials_stay_apart(arb):
    trials = [row(fault="cut:link=random", status="recovered")] * 3
    rows = [row(), replace(row(), status="failed", time_us=None), *trials]
    assert len(report(arb, rows, "--csv", "-").rows) == 5


def test_a_run_given_twice_counts_once_and_folders_of_folders_work(arb):
    run_folder(Path("all/a"), TIMES)
    run_folder(Path("all/deep/b"), TIMES, seed=1)
    shutil.copytree("all/a", "copy")
    done = arb("report", "all", "all/a/results.csv", "copy", "--csv", "-")
    assert [one["launches"] for one in done.rows] == ["8"] * 4
    assert "given twice" in done.err


@pytest.mark.parametrize(
    ("conditions", "kept"),
    [
        (["algo=ring"], 1),
        (["algo=ring,hring:width=2,lanes=3"], 2),
        (["algo=ring", "algo=tree"], 2),
        (["algo=*ring*", "size>=1K"], 1),
        (["algo!=ring", "bytes=8,1M"], 2),
        (["label=[a]"], 1),
        (["time_us<50.5"], 1),
        (["bound_us="], 3),
    ],
)
def test_where(arb, conditions, kept):
    rows = [
        row("ring", 50),
        row("hring:width=2,lanes=3", bytes=8),
        row("tree", bytes=8, label="[a]"),
    ]
    flags = [word for condition in conditions for word in ("--where", condition)]
    assert len(report(arb, rows, *flags, "--csv", "-").rows) == kept


def test_group_by_counts_wins_and_keeps_sources_apart(arb):
    rows = [row(algo, time, bytes=size) for (algo, size), time in TIMES.items()]
    out = report(arb, [*rows, row(source="simulated")], "--group-by", "algo").out
    (line,) = [line for line in out.splitlines() if line.split()[:2] == ["measured", "ring"]]
    assert line.split()[2:5] == ["2", "1", "1.22×"]  # the geometric mean of 0.5 and 3


def test_group_by_run_sees_each_launch(arb):
    out = report(arb, [row(run="one", case=0), row(run="two", case=0)], "--group-by", "run").out
    assert "one" in out and "two" in out


def test_versus_ranks_libraries_in_one_table(arb):
    rows = [row("vendor", 9, library="A"), row("vendor", 5, library="B", backend="gloo")]
    out = report(arb, rows, "--versus", "library").out
    assert [line.split()[:2] for line in out.splitlines() if "best" in line] == [["vendor", "(B)"]]


def test_another_baseline(arb):
    rows = report(arb, [row("a", 10), row("b", 40)], "--baseline", "b", "--csv", "-").rows
    assert [(one["baseline"], one["speedup"]) for one in rows] == [("b", "4"), ("b", "1")]


def test_too_many_cases_give_a_summary(arb):
    done = report(arb, [row(bytes=size) for size in range(1100)])
    assert "1,100 cases by algo" in done.out and "--where" in done.err


LABEL = '=SUM(A1), "50%" & $x_1$ | <b> \\end'


def test_exports_keep_users_text_as_text(arb):
    rows = [row("vendor", 200, label=LABEL), row("[my]_ring|2", 100, label=LABEL)]
    files = ["--csv", "t.csv", "--wide", "w.csv", "--json", "j.json"]
    assert report(arb, rows, *files, "--markdown", "m.md", "--latex", "l.tex").code == 0
    assert [one.label for one in read_rows(Path("t.csv"))] == [LABEL] * 2
    header, values = Path("w.csv").read_text().splitlines()
    assert header.endswith("vendor time_us,[my]_ring|2 time_us") and values.endswith(",200,100")
    assert values.startswith("\"'=SUM")
    _, ring = json.loads(Path("j.json").read_text())
    assert (ring["label"], ring["bytes"], ring["verdict"]) == (LABEL, 1024, "best")
    assert ring["p99_us"] is None
    assert r"| \[my\]\_ring\|2 |" in Path("m.md").read_text()
    latex = Path("l.tex").read_text()
    assert r"\%" in latex and r"\& \$x\_1\$" in latex and r"\textbackslash{}end" in latex
    assert latex.isascii() and r"\toprule" in latex


def test_the_quick_reader_agrees_with_the_careful_one(tmp_path):
    rows = [row(label=LABEL, note="two\nlines", oversubscribed=True), row("NA")]
    rows = [replace(one, run="007", machine="true") for one in rows]
    path = save(tmp_path / "a.csv", rows)
    assert to_rows(read_in_bulk([path] * 2)) == read_rows(path) * 2


@pytest.mark.parametrize(
    ("old", "new"),
    [(",100,", ",fast,"), (",100,", ",-1,"), (",ok,", ",good,"), (",1024,", ",1.02E+03,")],
)
def test_a_bad_cell_gives_one_line_with_file_place_and_cause(arb, old, new):
    path = Path(save("a.csv", [row(time=7, bytes=8, status="masked"), row()]))
    path.write_text(path.read_text().replace(old, new))
    done = arb("report", path)
    assert done.code == 2 and done.err.count("\n") == 1
    assert done.err.startswith("arb: a.csv, line 3: ") and new.strip(",") in done.err


def test_a_killed_runs_torn_line_is_skipped_and_told(arb):
    path = Path(save("a.csv", [row("a"), row("b")]))
    path.write_text(path.read_text()[:-30])
    done = arb("report", path, "--csv", "-")
    assert len(done.rows) == 1 and "line 3: skipped" in done.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["missing"], "no such file"),
        (["--where", "algo=tree"], "algo is ring"),
        (["--where", "colour=red"], "unknown column"),
        (["--where", "bytes>big"], "holds numbers"),
        (["--where", "ring"], "not a condition"),
        (["--csv", "in.csv"], "is being read"),
        (["--csv", "-", "--json", "-"], "already taken"),
        (["--baseline", "tree"], "choose from ring"),
        (["--plot", "a.gif"], "end the name with"),
        (["--versus", "time_us"], "cannot take"),
    ],
)
def test_bad_requests(arb, flags, message):
    done = report(arb, [row()], *flags)
    assert done.code == 2 and message in done.err and not done.out


def test_no_rows(arb):
    done = report(arb, [])
    assert done.code == 2 and "no rows" in done.err


def test_a_format_1_run_folder_still_opens(arb):
    """The folder was written by arb 0.1.0. It must never be edited or made again."""
    folder = ROOT / "tests" / "data" / "format-1"
    rows = arb("report", folder, "--csv", "-").rows
    with (folder / "results.csv").open(encoding="utf-8") as stream:
        written = list(csv.DictReader(stream))
    assert len(rows) == len(written) == 4
    for read, original in zip(rows, written):
        assert float(read["speedup"]) == pytest.approx(float(original.pop("speedup")))
        assert read.items() >= original.items()
    assert "No regression in 4 cases" in arb("compare", folder, folder).out
