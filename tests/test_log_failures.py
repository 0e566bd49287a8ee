"""Failures that a log reports outside its table, and IMB's tables with a line for each group."""

from pathlib import Path

import pytest

IMB = """\
# Benchmarking {name}
# #processes = 4
       #bytes #repetitions  t_min[usec]  t_max[usec]  t_avg[usec]      defects
            4         1000         1.00         3.00         2.00         0.00
{between}
           16         1000         1.50         3.50         2.50         0.00
{after}
"""
OSU = """\
# OSU MPI Allreduce Latency Test v7.3
# Size       Avg Latency(us)
4                       1.50
16                      2.50
"""
ERROR = "3: Error {},size = {},sample #0\nProcess 3: Got invalid buffer:"
ABORT = "Application error code 1 occurred"
CRASH = "prterun noticed that process rank 1 on node a exited on signal 11 (Segmentation fault)."


def imb(between="", after="", name="Allreduce"):
    return IMB.format(between=between, after=after, name=name)


@pytest.mark.parametrize(
    ("text", "outcomes"),
    [
        (imb(), "4:ok 16:ok"),
        (imb(ERROR.format("Allreduce", 16), ABORT), "4:ok 16:wrong"),
        (imb(ERROR.format("Allreduce", 4)), "4:wrong 16:ok"),
        (imb(after=ERROR.format("Allreduce", 32)), "4:ok 16:ok 32:wrong"),
        (imb(ERROR.format("Allgather", 64), name="Allgather"), "16:ok 64:wrong"),
        (imb(after="!!!!  1  BENCHMARK FAILED !!!!\nAllreduce  : FAILED !!"), "4:wrong 16:wrong"),
        (imb(after="Bcast  : FAILED !!\nAllreduce  : Successful"), "4:ok 16:ok"),
        (imb(after=f"# Benchmarking Allreduce\n{CRASH}"), "4:ok 16:ok :failed"),
        (imb(after=f"# Benchmarking Bcast\n{CRASH}"), "4:ok 16:ok"),
        (OSU + "DATA VALIDATION ERROR: exited with status 1 on message size 16.", "4:ok 16:wrong"),
        (f"{OSU.splitlines()[0]}\n{CRASH}\nBAD TERMINATION", ":failed"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_failure_outside_the_table_reaches_the_rows(arb, text, outcomes):
    Path("a.log").write_text(text)
    rows = arb("report", "a.log", "--csv", "-").rows
    assert " ".join(f"{row['bytes']}:{row['status']}" for row in rows) == outcomes
    assert all(not row["max_error"] for row in rows if row["status"] != "ok")
    assert arb("report", "a.log").code == 0


@pytest.mark.parametrize("text", [imb(after=CRASH), OSU + CRASH], ids=["IMB", "OSU"])
def test_a_crash_after_some_rows_is_told_of(arb, text):
    Path("a.log").write_text(text)
    done = arb("report", "a.log", "--csv", "-")
    assert len(done.rows) == 2 and "cut short: exited on signal 11" in done.err


def test_a_line_for_each_group_gives_the_slowest_groups_row(arb):
    Path("a.log").write_text("""\
# Benchmarking Multi-Allreduce
# ( 2 groups of 2 processes each running simultaneous )
# Group 0:    0    1
# Group 1:    2    3
        Group       #bytes #repetitions  t_min[usec]  t_max[usec]  t_avg[usec]
            0            4         1000         1.00         2.00         1.50
            1            4         1000         1.30         2.30         1.80

            0            8         1000         1.00         2.00         1.50
""")
    done = arb("report", "a.log", "--csv", "-")
    columns = ("bytes", "ranks", "groups", "time_us", "min_us")
    assert [[row[c] for c in columns] for row in done.rows] == [["4", "2", "2 blocks", "1.8", "1"]]
    assert "skipped size 8" in done.err
