"""The results that releases stored still open, whole. Each release's own code wrote them."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from conftest import ROOT, start
from real import need_fabric, need_open_mpi, run

from allreduce_bench.bench.cluster import mpi

FIRST, LATEST = ROOT / "tests/data/9e26b0e", ROOT / "tests/data/3a3910f"
RUNS = LATEST / "runs"
FOLDERS = [*(FIRST / name for name in ("plain", "fault", "simulated")), *sorted(RUNS.iterdir())]
MEASURED = [folder for folder in FOLDERS if folder.name != "simulated"]


def for_each(folders):
    def name(folder):
        return str(folder.relative_to(FIRST.parent))

    return pytest.mark.parametrize("folder", folders, ids=name)


def read(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def assert_whole(old, new):
    """Every old cell is there, in its place. New columns may follow."""
    assert len(old) == len(new)
    for before, after in zip(old, new):
        assert list(after.items())[: len(before)] == list(before.items())


def upgraded_copy(folder, tmp_path):
    """Copy a folder, and take the changelog's upgrade step in the first release's plugin."""
    copy = shutil.copytree(folder, tmp_path / folder.name)
    if (plugin := copy / "everything.py").exists():
        text = plugin.read_text()
        text = text.replace("ring_scatter", "ring_reduce_scatter")
        text = text.replace("ring_gather", "ring_allgather")
        # Its assertions read attributes that the manual does not show, and that may change.
        kept = (line for line in text.splitlines(True) if not line.startswith("    assert "))
        plugin.write_text("".join(kept))
    return copy


@for_each(FOLDERS)
def test_every_cell_of_the_results_is_read(folder, arb):
    done = arb("report", folder, "--no-pool", "--csv", "-")
    assert (done.code, done.err) == (0, "")
    assert_whole(read(folder / "results.csv"), done.rows)


@pytest.mark.parametrize(
    ("name", "figures"),
    [
        ("plain", ["two_rings", "e9c32410", "136 µs", "2.87×"]),
        ("fault", ["recovered", "kill:rank=1", "1.43 ms", "504 µs", "112 ms", "23.0 ms"]),
        ("groups", ["2 strided", "out-of-place", "513 µs", "group 1 (ranks 1, 3)"]),
        ("soak", ["10.3 ms", "-13.8%", "59.379", "419 ms", "rank 1"]),  # the last three: a stall
        ("replay", ["calls.txt", "1.25 ms", "bfloat16", "43.1 ms", "935 µs", "0.781 µs"]),
        ("tuned", ["Open MPI 5.0.11", "latency=5000us", "check-8a7c39fb", "11.5 ms"]),
    ],
)
def test_the_tables_and_the_page_show_a_runs_details(name, figures, arb, tmp_path):
    done = arb("report", RUNS / name, "--html", "page.html")
    assert (done.code, done.err) == (0, "")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    for shown in (" ".join(done.out.split()), page):
        assert [figure for figure in figures if figure not in shown] == []
    assert "<svg" in page and json.loads((RUNS / name / "run.json").read_text())["run"] in page


@pytest.mark.parametrize(
    ("folder", "kind"),
    [(FIRST / "plain", "spread"), (RUNS / "again", "spread"), (RUNS / "soak", "soak")],
)
def test_samples_and_intervals_are_plotted(folder, kind, arb, tmp_path):
    assert arb("report", folder, "--kind", kind, "--plot", "plot.svg").code == 0
    assert "ring" in (tmp_path / "plot.svg").read_text(encoding="utf-8")


@for_each(FOLDERS)
def test_a_folder_compares_equal_to_itself(folder, arb):
    race_only = ["--where", "label="] if folder.name == "tuned" else []  # its check has a label
    assert arb("compare", folder, folder, *race_only).code == 0


@for_each([RUNS / name for name in ("plain", "again", "soak")])
def test_a_slower_copy_is_a_regression(folder, arb, tmp_path):
    slower = shutil.copytree(folder, tmp_path / "slower")
    for file in (slower / "results.csv", slower / "samples.csv"):
        rows = read(file)
        for row in rows:
            row |= {name: 10 * float(us) for name, us in row.items() if name.endswith("_us") and us}
        write(file, rows)
    assert arb("compare", folder, slower).code == 1


@pytest.mark.parametrize("source", ["runs", "launches.csv"])
def test_rows_pool_as_they_did(source, arb):
    expected = (LATEST / "expected" / source).with_suffix(".csv")
    assert_whole(read(expected), arb("report", LATEST / source, "--csv", "-").rows)


@pytest.mark.parametrize(
    ("folder", "ranks", "best"),
    [(RUNS / "plain", 2, "doubling"), (RUNS / "soak", 2, "ring"), (FIRST / "plain", 4, "ring")],
)
def test_auto_takes_the_best_stored_row(folder, ranks, best, arb):
    done = arb("sim", f"--algo=auto:from={folder}", "--ranks", ranks, "--sizes=64", "--csv=-")
    assert [row["plan"].split()[0] for row in done.rows] == [best], done.err


@for_each([folder for folder in MEASURED if folder.name != "tuned"])
def test_resuming_a_finished_run_keeps_every_cell_of_every_file(folder, arb, tmp_path):
    """`--resume` reads each file and writes it again."""
    copy = upgraded_copy(folder, tmp_path)
    done = arb("run", "--resume", copy)
    assert done.code == 0, done.err
    for file in folder.glob("*.csv"):
        assert_whole(read(file), read(copy / file.name))
    before, after = (json.loads((each / "run.json").read_text()) for each in (folder, copy))
    assert before.items() <= after.items()


@for_each(
    [
        *(FIRST / name for name in ("plain", "fault")),
        *(RUNS / name for name in ("plain", "replay", "groups")),
        pytest.param(RUNS / "soak", marks=pytest.mark.slow),
    ]
)
def test_an_interrupted_run_goes_on(folder, tmp_path):
    copy = upgraded_copy(folder, tmp_path)
    *finished, missing = read(folder / "results.csv")
    write(copy / "results.csv", finished)
    done = run(f"--resume {copy}", tmp_path)
    assert done.code == 0, done.err

    *kept, added = read(copy / "results.csv")
    assert_whole(finished, kept)
    same = ["run", "case", "label", "algo", "topo", "ranks", "bytes", "fault", "status"]
    same += ["collective", "placement", "groups", "workload"]
    assert all(added[name] == missing[name] for name in same if name in missing), added
    for file in {"samples.csv", "soak.csv", "replay.csv"} & {f.name for f in folder.iterdir()}:
        old = [line for line in read(folder / file) if line["case"] != missing["case"]]
        new = read(copy / file)
        assert_whole(old, new[: len(old)])
        assert {line["case"] for line in new[len(old) :]} == {missing["case"]}


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--from", "--resume"])
def test_a_tuning_gives_the_same_findings(flag, tmp_path):
    need_open_mpi()
    need_fabric()
    stored = RUNS / "tuned"
    if mpi.installed().library != (library := read(stored / "results.csv")[0]["library"]):
        pytest.skip(f"the tuning is of {library}")
    copy = shutil.copytree(stored, tmp_path / "copy")
    out = copy if flag == "--resume" else tmp_path / "merged"
    arguments = [copy] if flag == "--resume" else [copy, "--out", out]
    for name in ("tuning.env", "tuned.rules"):
        (copy / name).unlink()
    done = start("tune", flag, *arguments, cwd=tmp_path)
    assert done.code == 0, done.err

    def settings(file):
        lines = (line.partition("#")[0].strip() for line in file.read_text().splitlines())
        return [line.replace("/data/tuned", str(out)) for line in lines if line]

    assert all(gain in done.out for gain in ("1.84×", "1.52×", "1.83×", "1.51×")), done.out
    for name in ("tuning.env", "tuned.rules"):
        assert settings(out / name) == settings(stored / name)
    for name in ("results.csv", "samples.csv"):
        assert_whole(read(stored / name), read(copy / name))


def test_the_simulation_repeats_but_for_faster_repairs(arb):
    command = json.loads((FIRST / "simulated/run.json").read_text())["command"]
    done = arb(*command[1:], "--csv", "-")
    old = read(FIRST / "simulated/results.csv")
    for before, after in zip(old, done.rows, strict=True):
        changed = ["run"]
        if "repair: forest" in after["plan"]:
            assert float(after["time_us"]) < float(before["time_us"])
            changed += ["plan", "steps", "sent_bytes"]
            changed += ["time_us", "algbw_gbs", "busbw_gbs", "speedup"]
        assert_whole([before | {column: after[column] for column in changed}], [after])
    summaries = (read(folder / "simulated/reliability.csv") for folder in (FIRST, Path()))
    for before, after in zip(*summaries, strict=True):
        changed = ["median_slowdown", "worst_slowdown"] if before["algo"] == "hring" else []
        assert all(float(after[column]) < float(before[column]) for column in changed)
        assert_whole([before | {column: after[column] for column in changed}], [after])


def test_the_first_releases_config_plugin_and_topology_run_after_the_upgrade_step(tmp_path):
    copy = upgraded_copy(FIRST / "plain", tmp_path)
    done = run(f"--config {copy / 'job.toml'}", tmp_path)
    columns = ("label", "algo", "topo", "bytes", "status", "samples", "steps", "sent_bytes")
    assert [[row[c] for c in columns] for row in done.rows] == [
        [row[c] for c in columns] for row in read(FIRST / "plain/results.csv")
    ]


def test_a_plugin_that_imports_a_removed_name_is_told_the_present_names(arb):
    done = arb("check", "--plugin", FIRST / "plain/everything.py", "--algo", "everything")
    assert done.code == 2 and done.err.count("\n") == 1
    for words in ("everything.py, line 3", "'ring_gather'", "ring_allgather"):
        assert words in done.err
