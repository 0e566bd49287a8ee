"""No command replaces a result or an input, and every file is written whole or not at all."""

import errno
import os
import resource
import signal
import sys
from contextlib import contextmanager
from pathlib import Path
from subprocess import PIPE

import pytest
from children import started
from conftest import ROOT
from made_up import row, run_folder, save

from allreduce_bench.bench.results.folder import RunFolder
from allreduce_bench.runtime import stats

TIMES = {("vendor", 8): 10, ("ring", 8): 20}
SIM = "sim --algo ring --sizes 8"


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def files(arb):
    run_folder(Path("a"), TIMES)
    run_folder(Path("b"), TIMES)
    save("rows.csv", [row(launches=4)])
    Path("calls.csv").write_text("size,count\n4K,2\n")
    Path("job.toml").write_text("algo = 'ring'\nsizes = '8'\n")
    Path("mine.py").write_bytes((ROOT / "examples/butterfly.py").read_bytes())
    Path("link.csv").symlink_to("a/results.csv")
    os.link("calls.csv", "twin.csv")
    assert arb("topo", "ring", "--ranks", 4, "--save", "net.toml").code == 0
    assert arb("sim", "--config", "job.toml", "--out", "simulated").code == 0
    return contents()


REFUSED = [
    "report b --csv a/results.csv",
    "report b --json a/run.json",
    "report b --csv link.csv",
    "report b --wide a/replay.csv",
    "report b --markdown simulated/job.toml",
    "compare a b --markdown b/samples.csv",
    "compare rows.csv rows.csv --markdown rows.csv",
    "sim --replay calls.csv --csv calls.csv",
    "sim --replay calls.csv --csv twin.csv",
    "sim --replay calls.csv --out new --csv new/calls.csv",
    "sim --config job.toml --csv ./job.toml",
    "sim --topo net.toml:latency=1us --trace net.toml",
    f"{SIM} --out new --csv new/results.csv",
    f"{SIM} --csv same --trace same",
    "sim --algo auto:from=rows.csv --sizes 8 --csv rows.csv",
    "run --ranks 2 --sizes 8 --csv a/results.csv",
    "run --ranks 2 --replay calls.csv --csv calls.csv",
    "check --plugin mine.py --algo ring --csv mine.py",
    "check --algo ring --csv same.svg --plot same.svg",
    "topo net.toml --save net.toml",
    "topo ring --save a/run.json",
    "topo net.toml --probe --save net.toml",
]


def test_an_output_replaces_no_result_input_or_other_output(arb, files):
    for line in REFUSED:
        done = arb(*line.split())
        assert done.code == 2 and "name another file" in done.err, (line, done.err)
        assert contents() == files, line


def test_an_export_may_be_made_again_and_keeps_its_link_and_mode(arb, files):
    Path("a/pooled.csv").write_text("old")
    Path("a/pooled.csv").chmod(0o600)
    Path("latest.csv").symlink_to("a/pooled.csv")
    assert arb("report", "a", "--csv", "latest.csv").code == 0
    assert Path("latest.csv").is_symlink() and "ring" in Path("a/pooled.csv").read_text()
    assert Path("a/pooled.csv").stat().st_mode & 0o777 == 0o600


def test_a_run_never_appends_to_a_file_that_was_there(arb):
    Path("replay.csv").write_text("4K\n")
    assert arb("sim", "--algo", "ring", "--replay", "replay.csv", "--out", ".").code == 0
    assert Path("replay.csv").read_text() == "4K\n"
    (folder,) = (path for path in Path().iterdir() if path.is_dir())
    assert (folder / "replay-2.csv").read_text() == "4K\n"
    assert "Where the time goes" in arb("report", folder).out


@contextmanager
def files_limited_to(size):
    """Writes past `size` fail, as on a disk that fills up."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    "line",
    [
        "report rows.csv --csv old.csv",
        "report rows.csv --plot old.svg",
        "compare rows.csv rows.csv --markdown old.md",
        "check --algo ring --csv old.csv",
        "topo ring --save old.toml",
        "topo ring --plot old.svg",
    ],
)
def test_a_write_that_fails_leaves_the_old_file(arb, line):
    save("rows.csv", [row(launches=4)])
    assert arb(*line.split()).code == 0
    Path(name := line.split()[-1]).write_text("old")
    before = contents()
    with files_limited_to(40):
        done = arb(*line.split())
    assert (done.code, done.err) == (2, f"arb: {name}: File too large\n")
    assert contents() == before


def test_a_run_with_no_row_leaves_the_old_csv(arb):
    Path("old.csv").write_text("old")
    assert arb("sim", "--algo", "switch", "--sizes", 8, "--csv", "old.csv").code == 2
    assert contents() == {Path("old.csv"): b"old"}


@pytest.mark.parametrize("name", ["results.csv", "samples.csv", "run.json", "kept.toml"])
def test_a_full_disk_names_the_folders_file_and_tears_no_line(arb, name):
    folder = RunFolder.create(Path("out"))
    Path("kept.toml").write_text("x" * 2000)
    write = {
        "results.csv": lambda: folder.add(row(case=0, note="x" * 2000)),
        "samples.csv": lambda: folder.add(row(case=0), [(0, 0, 0, 0, "healthy", 1)] * 200),
        "run.json": lambda: folder.describe({"long": "x" * 2000}),
        "kept.toml": lambda: folder.keep(Path("kept.toml")),
    }[name]
    before = contents()
    with pytest.raises(OSError) as caught, files_limited_to(1000):
        write()
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, f"out/{name}")
    assert contents() == before


HOLDER = """
import pathlib, sys
from allreduce_bench.bench.results.folder import RunFolder
folder = RunFolder.create(pathlib.Path("busy"))
folder.describe({"flags": {"ranks": ["2"], "sizes": ["8"]}})
print(flush=True)
sys.stdin.read()
"""


def test_a_folder_cannot_be_resumed_until_its_run_has_died(arb):
    with started([sys.executable, "-c", HOLDER], stdin=PIPE, stdout=PIPE) as holder:
        holder.stdout.readline()
        before, done = contents(), arb("run", "--resume", "busy")
        assert done.code == 2 and "still writing to busy" in done.err
        assert contents() == before
        holder.send_signal(signal.SIGKILL)
        holder.wait()
    RunFolder.reopen(Path("busy"), lambda backend, variables: {}).close()
    assert sorted(os.listdir("busy")) == ["results.csv", "run.json", "samples.csv"]


def test_a_failed_write_of_arb_stats_keeps_the_old_file(tmp_path):
    (path := tmp_path / "calls.csv").write_text("the calls of an earlier job\n")
    destination, limits = stats.Destination(path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))  # bytes, as on a disk that is full
    try:
        with pytest.raises(OSError, match=r"calls\.csv"):
            destination.add([], {}, 2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_text() == "the calls of an earlier job\n"
    destination.add([], {}, 2)
    assert path.read_text().startswith("collective,") and list(tmp_path.iterdir()) == [path]
