import csv
import io
import json
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_up import PLAIN, row, save

from allreduce_bench.bench.backends.registry import tuning_variables
from allreduce_bench.bench.results.csv_file import RowWriter, parse_rows, read_rows
from allreduce_bench.bench.results.folder import RunFolder
from allreduce_bench.bench.results.statistics import compared, outside, pool, summarize, timed
from allreduce_bench.errors import InputError


@pytest.mark.parametrize("count", [*range(1, 40), 100, 299, 1000])
def test_interval_is_the_narrowest_with_95_percent_coverage(count):
    def coverage(skip):
        return 1 - 2 * sum(math.comb(count, k) for k in range(skip + 1)) / 2**count

    assert coverage(outside(count)) >= 0.95 > coverage(outside(count) + 1)


def test_few_samples_give_no_interval_and_no_p99():
    assert summarize(range(5)).low is None
    assert (summarize(range(6)).low, summarize(range(6)).high) == (0, 5)
    assert summarize(range(298)).p99 is None
    assert summarize(range(1, 301)).p99 == 297


def test_a_slow_first_call_does_not_move_the_median():
    assert timed(PLAIN, [[200_000, *[10] * 9]]).time_us == 10


def test_bandwidths_are_those_of_nccl_tests():
    one = timed(replace(PLAIN, bytes=10**9, ranks=4), [[1e6]])
    assert (one.algbw_gbs, one.busbw_gbs) == (1.0, 1.5)


def test_launches_pool_by_their_medians_not_their_samples():
    one = timed(PLAIN, [[10] * 100, [20] * 6, [30] * 6])
    assert (one.time_us, one.ci_low_us, one.ci_high_us) == (20, 10, 30)
    assert (one.launches, one.samples, one.min_us) == (3, 112, 10)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 99), st.integers(1, 4)), min_size=1))
def test_pool_gives_each_groups_weighted_median(entries):
    group, median, weight = np.array(entries).T
    group, none = np.unique(group, return_inverse=True)[1], np.full(len(entries), np.nan)
    middle, _, _ = pool(group, median.astype(float), none, none, weight)
    for index, value in enumerate(middle):
        assert value == np.median(np.repeat(median[group == index], weight[group == index]))


def test_a_wrong_row_has_no_speedup_and_is_no_baseline():
    vendor, ring = row("vendor", 300), row("ring", 100)
    assert compared(ring, vendor).speedup == 3
    assert compared(replace(ring, status="wrong"), vendor).speedup is None
    assert compared(ring, replace(vendor, status="wrong")).speedup is None


@given(st.text("'=+-@\t\r\n\",; aµ1").filter(lambda text: text.strip() and text.strip(" ") == text))
def test_text_is_never_a_formula_and_reads_back_exactly(label):
    stream = io.StringIO(newline="")
    RowWriter(stream).add(written := replace(PLAIN, algo="ring", label=label, time_us=1.5))
    (cells,) = csv.DictReader(io.StringIO(stream.getvalue(), newline=""))
    assert cells["label"][0] not in "=+-@\t\r"
    assert parse_rows(stream.getvalue(), Path("x.csv")) == [written]


CSV = "algo,bytes,status,time_us,oversubscribed\nring,1024,ok,12.5,true\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace("\n", "\r"),
        CSV.replace(",", ";").replace(".", ","),
        CSV.replace(",", "\t"),
        CSV.replace(",", ", "),
        CSV.upper().replace("RING", "ring").replace("TIME_US", "Time us"),
        CSV.replace("12.5", "1.25E+01").replace("1024", "1024.00"),
        "My results,,,,\n,,,,\n" + CSV + ",,,,\n\n",
        CSV.replace("\n", ",mine\n"),
        CSV.rstrip(),
    ],
)
def test_a_file_saved_again_reads_the_same(tmp_path, text):
    (tmp_path / "a.csv").write_bytes(text.encode())
    assert read_rows(tmp_path / "a.csv") == parse_rows(CSV, Path())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CSV.replace("1024", "1.02E+03"), "line 2: bytes is '1.02E\\+03'"),
        (CSV.replace("12.5", '"1,012.5"'), "line 2: time_us .* thousands"),
        (CSV + 'ring,8,ok,"1,012",true\n', "line 3: time_us .* one decimal mark"),
        (CSV.replace("12.5", "12,5"), "line 2: 6 cells under a header of 5"),
        (CSV.replace("12.5", "-1"), "line 2: time_us .* not negative"),
        (CSV.replace("ok", "fine"), "line 2: status is 'fine'"),
        (CSV.replace("time_us", "time"), "line 1: the header lacks time_us"),
        (CSV + "ring,8", "line 3: the last line is cut short"),
        ("format,algo,bytes,status,time_us\n2,ring,8,ok,1\n", "line 2: results format 2"),
        (CSV.replace("ring", "µ"), "line 2: not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_place_and_cause(tmp_path, content, message):
    (tmp_path / "a.csv").write_bytes(content.encode("latin-1"))
    with pytest.raises(InputError, match=f"a.csv, {message}"):
        read_rows(tmp_path / "a.csv")


@pytest.mark.parametrize("out", [None, Path("out")])
def test_jobs_that_start_together_get_separate_folders(tmp_path, monkeypatch, out):
    monkeypatch.chdir(tmp_path)
    with ThreadPoolExecutor(8) as threads:
        folders = list(threads.map(RunFolder.create, [out] * 8))
    assert len({folder.path for folder in folders}) == len({folder.run for folder in folders}) == 8


def test_results_are_never_overwritten(tmp_path):
    before = save(tmp_path / "results.csv", [row()]).read_bytes()
    folder = RunFolder.create(tmp_path)
    folder.add(row("tree"))
    assert folder.path.parent == tmp_path
    assert (tmp_path / "results.csv").read_bytes() == before


def test_reopening_drops_what_an_unfinished_case_left(tmp_path):
    folder = RunFolder.create(tmp_path)
    folder.describe({"command": "arb run"})
    folder.add(row(case=0), [(0, 0, 0, 0, "healthy", 1.5)])
    for name, torn in (("samples.csv", "1,0,0,0,healthy,2\n0,0"), ("results.csv", '1,x,1,"la')):
        with (tmp_path / name).open("a") as stream:
            stream.write(torn)
    again = RunFolder.reopen(tmp_path, tuning_variables)
    again.add(row("tree", case=1), [(1, 0, 0, 0, "healthy", 3)])
    assert (again.run, again.info["command"]) == (folder.run, "arb run")
    assert [one.algo for one in read_rows(tmp_path / "results.csv")] == ["ring", "tree"]
    samples = (tmp_path / "samples.csv").read_text().split()
    assert samples[1:] == ["0,0,0,0,healthy,1.5", "1,0,0,0,healthy,3"]


def test_kept_files_never_replace_each_other_and_an_empty_run_leaves_nothing(tmp_path):
    (tmp_path / "run.json").write_text("mine")
    folder = RunFolder.create(tmp_path / "new" / "out")
    assert folder.keep(tmp_path / "run.json").read_text() == "mine"
    assert json.loads((folder.path / "run.json").read_text())["run"] == folder.run
    folder.close()
    assert [path.name for path in tmp_path.iterdir()] == ["run.json"]
