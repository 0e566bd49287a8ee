"""Run folders: their tuning, their age, a spreadsheet's work on them, and a full disk."""

import errno
import json
import re
from pathlib import Path

import pytest
from made_up import row, run_folder, save

from allreduce_bench.bench.backends.registry import tuning_variables
from allreduce_bench.bench.results import csv_file, frame
from allreduce_bench.bench.results.csv_file import read_rows
from allreduce_bench.bench.results.folder import RunFolder
from allreduce_bench.errors import InputError
from allreduce_bench.writing import output

ALGORITHM = "OMPI_MCA_coll_tuned_allreduce_algorithm"
COMMON = "OMPI_MCA_btl=self,tcp"
TIMES = {("vendor", 8): 10, ("ring", 8): 20}


def edit(path, change):
    path.write_bytes(change(path.read_text()).encode())


def older(name, seed=0, **environment):
    """A folder as it was written before the `tuning` column."""
    path = run_folder(Path(name), TIMES, seed=seed)
    edit(
        path / "results.csv",
        lambda text: re.sub(r",(tuning,.*|,allreduce,in-place,,,,)\n", "\n", text),
    )
    edit(path / "run.json", lambda t: json.dumps(json.loads(t) | {"environment": environment}))
    return path


@pytest.fixture
def tuned(arb):
    rows = [row("vendor", 90, tuning=COMMON), row("vendor", 30, tuning=f"{COMMON} {ALGORITHM}=4")]
    return save("a.csv", rows)


def test_tunings_never_pool_and_tables_show_what_differs(arb, tuned):
    assert [one["time_us"] for one in arb("report", tuned, "--csv", "-").rows] == ["90", "30"]
    out = arb("report", tuned).out
    assert re.search(f"{ALGORITHM} unset.*90.0 µs.*{ALGORITHM}=4.*30.0 µs", out, re.DOTALL)
    assert "btl" not in out
    assert arb("report", tuned, "--plot", "p.svg").code == 0
    assert f"{ALGORITHM}=4" in Path("p.svg").read_text()


def test_versus_tuning(arb, tuned):
    out = arb("report", tuned, "--versus", "tuning", "--markdown", "-").out.replace("\\", "")
    (best,) = [line for line in out.splitlines() if "best" in line]
    assert f"vendor ({ALGORITHM}=4)" in best and f"vendor ({ALGORITHM} unset)" in out


@pytest.mark.parametrize(
    ("condition", "times"),
    [(f"={ALGORITHM}=4", ["30"]), (f"={COMMON}", ["90", "30"]), ("!=*algorithm*", ["90"])],
)
def test_where_tuning(arb, tuned, condition, times):
    done = arb("report", tuned, "--where", f"tuning{condition}", "--csv", "-")
    assert [one["time_us"] for one in done.rows] == times


@pytest.mark.parametrize("fault", ["", "kill:rank=1"])
def test_compare_refuses_a_side_of_two_tunings(arb, fault):
    path = save("a.csv", [row(fault=fault), row(fault=fault, tuning=COMMON)])
    done = arb("compare", path, path)
    assert done.code == 2 and "differ in tuning" in done.err


def test_older_folders_take_their_tuning_from_run_json_on_the_quick_path(arb, monkeypatch):
    older("all/a", OMP_NUM_THREADS="1")
    older("all/b", seed=1, **{ALGORITHM: "4"})
    run_folder(Path("all/c"), TIMES, seed=2, tuning=f"{ALGORITHM}=4")
    monkeypatch.delattr(frame, "read_source")
    done = arb("report", "all", "--where", "algo=ring", "--csv", "-")
    found = [(one["tuning"], one["launches"]) for one in done.rows]
    assert found == [("", "4"), (f"{ALGORITHM}=4", "8")] and not done.err
    warning = f"warning: the tuning differs in {ALGORITHM}: not recorded, then 4\n"
    assert arb("compare", "all/a", "all/b").err == warning
    assert arb("compare", "all/b", "all/c").err == ""


def test_an_older_folder_saved_again_keeps_its_tuning_unless_run_json_is_broken(arb):
    path = older("a", **{ALGORITHM: "4"})
    edit(path / "results.csv", lambda text: "Title\n" + text.replace(",", ";"))
    assert arb("report", path, "--csv", "-").rows[0]["tuning"] == f"{ALGORITHM}=4"
    (path / "run.json").write_text("{")
    done = arb("report", path)
    assert done.code == 0 and "tuning of a/results.csv is unknown" in done.err


def test_a_resumed_older_folder_keeps_each_rows_own_tuning(arb):
    path = older("a", **{ALGORITHM: "4"})
    before = (path / "results.csv").read_text().splitlines()
    folder = RunFolder.reopen(path, tuning_variables)
    folder.add(row("tree", run=folder.run, case=2))
    RunFolder.reopen(path, tuning_variables).close()
    after = (path / "results.csv").read_text().splitlines()
    assert after[1:3] == [f"{line},{ALGORITHM}=4,allreduce,in-place,,,," for line in before[1:]]
    tunings = [one["tuning"] for one in arb("report", path, "--csv", "-").rows]
    assert tunings == [f"{ALGORITHM}=4", f"{ALGORITHM}=4", ""]
    assert len(list(path.iterdir())) == 3


def turned(text):
    return "".join(",".join(line.split(",")[::-1]) + "\n" for line in text.splitlines())


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: text.upper().replace(",", "\t"),
        lambda text: "Samples,,,,,\n" + text.replace("\n", "\n,,,,,\n"),
        lambda text: re.sub(r"([^,\n]+)", r'"\1"', text),
        lambda text: text.replace("\n", ",mine\n"),
        lambda text: text.replace("\n1,", "\n1.0,"),
        str.rstrip,
        turned,
    ],
)
def test_samples_saved_again_read_the_same(arb, change):
    run_folder(Path("old"), TIMES, seed=1)
    samples = run_folder(Path("new"), TIMES) / "samples.csv"
    written, compared = samples.read_bytes(), arb("compare", "old", "new")
    edit(samples, change)
    assert arb("compare", "old", "new") == compared
    RunFolder.reopen(Path("new"), tuning_variables)
    assert samples.read_bytes() == written


def test_samples_as_arb_wrote_them_skip_the_careful_reader(tmp_path, monkeypatch):
    RunFolder.create(tmp_path).add(row(case=0), [(0, 0, 0, 0, "after", t) for t in (1e8, 2e-5, 3)])
    edit(tmp_path / "samples.csv", lambda text: text + "1,0,")
    monkeypatch.delattr(csv_file, "records")
    assert csv_file.read_sample_lines(tmp_path / "samples.csv").count("\n") == 3


@pytest.mark.parametrize(
    ("cells", "cause"), [("one,healthy", "rank is 'one'"), ("1,healthy.", "phase is 'healthy.'")]
)
def test_a_bad_sample_is_refused_with_its_line_and_nothing_is_rewritten(arb, cells, cause):
    samples = run_folder(Path("a"), TIMES) / "samples.csv"
    edit(samples, lambda text: text.replace("0,0,0,1,healthy", f"0,0,0,{cells}", 1))
    before, done = samples.read_text(), arb("compare", "a", "a")
    assert done.code == 2 and done.err.startswith(f"arb: a/samples.csv, line 3: {cause}")
    with pytest.raises(InputError, match="line 3"):
        RunFolder.reopen(Path("a"), tuning_variables)
    assert samples.read_text() == before


def test_a_run_with_no_samples_has_no_spread(arb):
    RunFolder.create(Path("a")).add(row(case=0))
    done = arb("report", "a", "--plot", "p.svg", "--kind", "spread")
    assert done.code == 2 and "needs a run folder with its samples.csv" in done.err


def test_reopening_keeps_the_users_own_cells_and_needs_the_case_numbers(tmp_path):
    results = run_folder(tmp_path, TIMES) / "results.csv"
    rows = read_rows(results)
    edit(results, lambda text: text.replace("\n", ",mine\n"))
    edited = results.read_text()
    assert RunFolder.reopen(tmp_path, tuning_variables).rows == rows
    assert (tmp_path / "results-edited.csv").read_text() == edited
    edit(results, lambda text: text.replace("case", "number"))
    with pytest.raises(InputError, match="no case number"):
        RunFolder.reopen(tmp_path, tuning_variables)


needs_full = pytest.mark.skipif(not Path("/dev/full").exists(), reason="no /dev/full here")


@needs_full
@pytest.mark.parametrize(
    "line",
    [
        *(f"report a.csv --{form} full" for form in ("csv", "wide", "json", "markdown", "latex")),
        *(f"report a.csv --plot full.{suffix}" for suffix in ("png", "svg", "pdf")),
        "compare a.csv a.csv --markdown full",
        "sim --algo ring --sizes 8 --csv full",
        "check --algo ring --fault cut:link=random --trials 2 --csv full",
    ],
)
def test_a_full_disk_names_the_export(arb, line):
    save("a.csv", [row(launches=4)])
    Path(name := line.split()[-1]).symlink_to("/dev/full")
    done = arb(*line.split())
    assert (done.code, done.err) == (2, f"arb: {name}: No space left on device\n")


def test_an_open_file_is_not_blamed_for_other_errors(tmp_path):
    with pytest.raises(OSError) as caught, output(tmp_path / "a.csv"):
        raise ConnectionResetError(errno.ECONNRESET, "a worker went away")
    assert caught.value.filename is None
