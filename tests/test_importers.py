import json
import statistics
from pathlib import Path

import pytest

DEVICES = """\
# nThread 1 nGpus 1 minBytes 4096 maxBytes 4096 step: 2(factor) warmup iters: 1 iters: 7
# Using devices
#  Rank  0 Group  0 Pid 10 on 7f3a device  0 [0000:01:00] Test GPU
#  Rank  1 Group  0 Pid 11 on 7f3a device  1 [0000:02:00] Test GPU
#  Rank  2 Group  0 Pid 12 on other device  0 [0000:01:00] Test GPU
#  Rank  3 Group  0 Pid 13 on other device  1 [0000:02:00] Test GPU
"""
LEFT = "# size count type redop root"
HEADER = f"{LEFT} time algbw busbw #wrong time algbw busbw #wrong\n"
ROW = "4000000 1000000 float sum -1  2000.0 2.00 3.00 0  1000.0 4.00 6.00 0\n"
FOOTER = "# Out of bounds values : 0 OK\n"
LOG = DEVICES + HEADER + ROW + FOOTER
ITER = "i_min i_max i_p99 i_cv%"
LAYOUTS = {
    "ms": (
        "# bytes N type op" + " time algbw busbw res" * 2,
        "2.000 2.00 3.00 1e-07 1.0 4.00 6.00 0e+00",
    ),
    "error": (
        "# size count type redop" + " time algbw busbw error" * 2,
        "2000 2.00 3.00 2e-07 1e+03 4.00 6.00 N/A",
    ),
    "cputime": (LEFT + " cputime algbw busbw #wrong" * 2, "-1 2000 2.00 3.00 0 1000 4.00 6.00 0"),
    "copybw": (
        LEFT + " time algbw busbw copybw #wrong" * 2,
        "-1 2000 2.00 3.00 9.5 0 1000 4.00 6.00 9.5 0",
    ),
    "timestamp": (
        HEADER.strip() + " timestamp",
        "-1 2000 2.00 3.00 0 1000 4.00 6.00 0 2026-01-02 03:04:05",
    ),
    "iterations": (
        LEFT + f" time algbw busbw #wrong {ITER}" * 2,
        "-1 2000 2.00 3.00 0 1 2 3 4 1000 4.00 6.00 0 1 2 3 4",
    ),
}


@pytest.fixture
def read(arb):
    def run(text, *flags):
        Path("a.log").write_text(text)
        return arb("report", "a.log", "--no-pool", "--csv", "-", *flags)

    return run


def figures(done, *columns):
    return [tuple(row[column] for column in columns) for row in done.rows]


@pytest.mark.parametrize("with_header", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_nccl_layout(read, layout, with_header):
    header, cells = LAYOUTS[layout]
    text = f"{DEVICES}{header * with_header}\n4000000 1000000 float sum {cells}\n"
    done = read(text)
    assert figures(done, "time_us", "busbw_gbs", "ranks", "hosts", "status") == [
        ("2000", "3", "4", "2", "ok")
    ]
    assert ("no header" in done.err) != with_header and "no footer" in done.err
    assert figures(read(text, "--in-place"), "time_us", "busbw_gbs") == [("1000", "6")]


@pytest.mark.parametrize(
    "prefix",
    ["[1,0]<stdout>:", "[job-a-1@1,0]<stdout>: ", " 0: ", "[0] ", "2026-01-02T03:04:05.678Z 0: "],
)
@pytest.mark.parametrize("tool", ["nccl", "osu", "imb"])
def test_launcher_prefixes_change_nothing(read, prefix, tool):
    text = {"nccl": LOG, "osu": OSU, "imb": IMB}[tool]
    expected = read(text).rows
    assert (
        expected and read("".join(prefix + line for line in text.splitlines(True))).rows == expected
    )


def test_chatter_inside_a_row_from_a_host_whose_name_starts_with_a_digit(read):
    chatter = "7f3a:10:10 [0] NCCL INFO AllReduce: count 5 6 7 8\n"
    row = ROW.replace("-1 ", f"-1{chatter}{chatter}").replace(" 0  ", f" 0{chatter}")
    assert read(DEVICES + HEADER + row + FOOTER).rows == read(LOG).rows


def test_one_placement(read):
    text = (
        f"{DEVICES}# in-place\n{LEFT} time algbw busbw #wrong\n8 2 float sum -1 5.5 0.00 0.00 0\n"
    )
    assert figures(read(text), "plan", "time_us") == [("nccl-tests, in-place", "5.5")]


@pytest.mark.parametrize(
    "row",
    [
        ROW.replace("1000000", "250000"),  # a reduce-scatter's count
        ROW.replace("-1", "0"),  # a reduce's root
        ROW.replace("sum", "none"),
        ROW.replace("3.00", "2.00").replace("6.00", "4.00"),  # a sendrecv's busbw
    ],
)
def test_an_unnamed_table_that_fits_no_collective_is_skipped_and_told(read, row):
    done = read(LOG + DEVICES + HEADER + row + FOOTER)
    assert len(done.rows) == 1 and "line 16: skipped" in done.err
    alone = read(DEVICES + HEADER + row)
    assert alone.code == 2 and "line 7: skipped" in alone.err


def test_failed_validation_is_wrong(read):
    bad, failed = ROW.replace("6.00 0", "6.00 12"), FOOTER.replace("0 OK", "1 FAILED")
    assert figures(read(DEVICES + HEADER + ROW + bad + failed), "status") == [("ok",), ("wrong",)]
    assert figures(read(DEVICES + HEADER + ROW + failed), "status") == [("wrong",)]


def test_a_rank_count_is_never_guessed(read):
    for text in (HEADER + "4000 1000 float sum -1" + " 200.0 0.02 0.03 0" * 2, OSU):
        assert read(text).rows[0]["ranks"] == "" and "--ranks" in read(text).err
        assert read(text, "--ranks", "4").rows[0]["ranks"] == "4"
    assert read(LOG, "--ranks", "64").rows[0]["ranks"] == "4"


def nccl_json(program="all_reduce_perf", **timing):
    timing = {"time": 2000.0, "alg_bw": 2.0, "bus_bw": 3.0, "nwrong": 0.0} | timing
    devices = [{"rank": rank, "hostname": "h", "device_info": "Test GPU"} for rank in range(4)]
    result = {"size": 4000000, "count": 2000000, "type": "half", "redop": "sum", "root": "    -1"}
    document = {
        "args": [f"./build/{program}"],
        "env": ["A=1"],
        "nccl_version": 22703,
        "config": {"iterations": 20, "blocking_collectives": "false", "devices": devices},
        "results": [result | {"out_of_place": timing, "in_place": None}],
    }
    return json.dumps(document)


def test_nccl_json(read):
    columns = ("library", "machine", "ranks", "dtype", "time_us", "mode", "status")
    assert figures(read(nccl_json()), *columns) == [
        ("NCCL 2.27.3", "Test GPU", "4", "float16", "2000", "stream", "ok")
    ]
    assert read(nccl_json(nwrong=3)).rows[0]["status"] == "wrong"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (nccl_json("alltoall_perf"), "alltoall_perf"),
        (nccl_json(time="slow"), "results[0]"),
        (nccl_json(time=200.0), "results[0]: its time, alg_bw and bus_bw disagree"),
        (nccl_json()[:-20], "line 1: not JSON"),
        ("Dear diary\n", "line 1: neither"),
        ("", "empty"),
        (HEADER, "no complete row"),
    ],
)
def test_unreadable_logs(read, text, message):
    done = read(text)
    assert done.code == 2 and done.err.startswith("arb: a.log") and done.err.count("\n") == 1
    assert message in done.err


OSU = """\
# OSU MPI Broadcast Latency Test v7.4
# Size       Avg Latency(us)
4            99.00
# OSU MPI-CUDA Allreduce Latency Test v7.4
# Datatype: MPI_INT.
# Size  Avg Latency(us)  Min Latency(us)  Max Latency(us)  Iterations  Validation  P50 Tail Lat(us)
4       2.50   1.50   3.50   1000   Pass   2.40
8       2.75   1.75   3.75   1000   Fail   2.60
16      3.0
"""
IMB = """\
# Benchmarking Allreduce
# #processes = 2
# ( 2 additional processes waiting in MPI_Barrier)
  #bytes #repetitions  t_min[usec]  t_max[usec]  t_avg[usec]
       4         1000         1.00         3.00         2.00
# Benchmarking Allreduce
# #processes = 4
  #bytes #repetitions  t_min[usec]  t_max[usec]  t_avg[usec]
       4         1000         4.00         6.00         5.00
       8 time-out.; Time limit is over
# Benchmarking Reduce
# #processes = 4
  #bytes #repetitions  t_min[usec]  t_max[usec]  t_avg[usec]
       4         1000         7.00         9.00         8.00
"""


def test_osu(read):
    done = read(OSU)
    assert figures(done, "time_us", "min_us", "dtype", "device", "status") == [
        ("2.5", "1.5", "int32", "cuda", "ok"),
        ("2.75", "1.75", "int32", "cuda", "wrong"),
    ]
    assert "Broadcast" in done.err and "line 9: skipped" in done.err


def test_imb(read):
    done = read(IMB)
    assert figures(done, "ranks", "time_us", "min_us", "status") == [
        ("2", "2", "1", "ok"),
        ("4", "5", "4", "ok"),
        ("4", "", "", "failed"),
    ]
    assert "other benchmarks: Reduce" in done.err


def test_one_file_may_hold_several_tools(read):
    assert len(read(OSU + LOG + IMB).rows) == 6


def test_logs_pool_only_under_one_label(arb):
    Path("logs").mkdir()
    Path("logs/a.log").write_text(LOG)
    Path("logs/b.log").write_text(LOG.replace("2000.0", "2001.0"))
    Path("logs/notes.txt").write_text("Dear diary")
    done = arb("report", "logs", "--csv", "-")
    assert len(done.rows) == 2 and "skipped logs/notes.txt" in done.err
    assert figures(arb("report", "logs", "--label", "x", "--csv", "-"), "time_us") == [("2000.5",)]


@pytest.mark.parametrize(
    ("name", "count", "ranks", "size", "time", "busbw", "average"),
    [
        ("nccl-tests/01*", 20, 4, 10000000, 1628, 9.21, None),
        ("nccl-tests/02*", 34, 8, 8589934592, 63896, 235.26, 68.4048),
        ("nccl-tests/03*", 30, 16, 4294967296, 183834, 43.81, 11.2432),
        ("nccl-tests/04*", 31, 12, 8589934592, 127453, 123.56, 42.5578),
        ("nccl-tests/05*", 11, 2, 1073741824, 1752724, 0.61, 0.565546),
        ("nccl-tests/08*", 8, 2, 134217728, 58479.5, 2.30, 1.57614),
        ("nccl-tests/09*", 29, 1, 2147483648, 5290, 0, None),
        ("nccl-tests/10*", 2, 1, 16, 27.68, 0, None),
        ("osu/01*", 19, "", 1048576, 1570.95, None, None),
        ("osu/02*", 2, "", 8, 118.95, None, None),
        ("osu/03*", 380, "", 1048576, 438, None, None),
        ("osu/05*", 2, "", 8, 66.14, None, None),
        ("imb/04*", 3, 1408, 16, 27.28, None, None),
    ],
)
def test_real_logs(arb, samples, name, count, ranks, size, time, busbw, average):
    (path,) = samples.glob(name)
    rows = arb("report", path, "--no-pool", "--csv", "-").rows
    top = max(rows, key=lambda row: int(row["bytes"]))
    assert (len(rows), top["ranks"], int(top["bytes"])) == (count, str(ranks), size)
    assert float(top["time_us"]) == time
    assert busbw is None or float(top["busbw_gbs"]) == busbw
    if average:
        rows += arb("report", path, "--no-pool", "--in-place", "--csv", "-").rows
        mean = statistics.fmean(float(row["busbw_gbs"]) for row in rows)
        assert mean == pytest.approx(average, abs=0.005)


def test_a_log_gives_the_collectives_that_are_asked_for(arb, samples):
    log = samples / "nccl-tests/04_five_collectives_one_log.log"
    assert {row["collective"] for row in arb("report", log, "--csv", "-").rows} == {"allreduce"}
    rows = arb("report", log, "--collective", "reduce_scatter,allgather", "--csv", "-").rows
    assert {(row["collective"], row["op"]) for row in rows} == {
        ("reduce_scatter", "sum"),
        ("allgather", ""),
    }
    assert {(row["placement"], row["ranks"]) for row in rows} == {("out-of-place", "12")}
    assert all(
        float(r["algbw_gbs"]) * float(r["time_us"]) * 1e3 == pytest.approx(int(r["bytes"]))
        for r in rows
    )
    small = next(row for row in rows if row["bytes"] == "48")
    assert float(small["busbw_gbs"]) == pytest.approx(48 / 57.46e3 * 11 / 12)


IMB_HALF = """# Intel(R) MPI Benchmarks {}, MPI-1 part
# Benchmarking {}
# #processes = 4
#bytes #repetitions t_min[usec] t_max[usec] t_avg[usec]
1024 1000 1.00 3.00 2.00
"""
OSU_HALF = "# OSU MPI {} Latency Test v7.4\n# Size Avg Latency(us)\n1024 2.00\n"
NCCL_HALF = """# size count type redop root time algbw busbw #wrong time algbw busbw #wrong
4096 256 float {} -1 2.00 2.05 1.54 0 2.00 2.05 1.54 0
"""


@pytest.mark.parametrize(
    ("text", "collective", "size"),
    [
        (IMB_HALF.format("2021.7", "Allgather"), "allgather", 4096),
        (IMB_HALF.format("2021.7", "Reduce_scatter"), "reduce_scatter", 4096),
        (IMB_HALF.format("2018", "Reduce_scatter"), "reduce_scatter", 1024),
        (OSU_HALF.format("Allgather"), "allgather", 4096),
        (OSU_HALF.format("Reduce_scatter"), "reduce_scatter", 1024),
        (NCCL_HALF.format("none"), "allgather", 4096),
        (NCCL_HALF.format("sum"), "reduce_scatter", 4096),
    ],
)
def test_a_log_with_no_allreduce_gives_its_half_at_the_vectors_size(
    text, collective, size, arb, tmp_path
):
    (tmp_path / "log").write_text(text)
    (row,) = arb("report", "log", "--ranks", 4, "--csv", "-").rows
    assert (row["collective"], int(row["bytes"])) == (collective, size)
    assert float(row["busbw_gbs"]) == pytest.approx(size / 2e3 * 3 / 4, rel=0.01)


def test_a_blocks_size_is_refused_without_the_rank_count(arb, tmp_path):
    (tmp_path / "log").write_text(OSU_HALF.format("Allgather"))
    assert "give that with --ranks" in arb("report", "log").err
    (tmp_path / "log").write_text(OSU_HALF.format("Allgatherv"))
    assert "other benchmarks" in arb("report", "log", "--ranks", 4).err
