"""Logs of all-to-all, broadcast, reduce, sendrecv and barrier, and of their look-alikes."""

import json
from pathlib import Path

import pytest

from allreduce_bench.bench.results.importers.detect import import_log
from allreduce_bench.bench.results.importers.log import Hints, Log
from allreduce_bench.collectives import COLLECTIVES

NEW = "size count type redop root" + " time algbw busbw #wrong" * 2
OLD = " time algbw busbw error" * 2


def read(text, *collectives, **hints):
    said = []
    wanted = tuple(COLLECTIVES[name] for name in collectives)
    rows = import_log(Log(Path("a.log"), text, Hints(collectives=wanted, **hints), said.append))
    return rows, "\n".join(said)


def nccl(left, factor, checks="0 0", header=NEW, program="", ranks=4):
    """Return a log with one row of 4,000,000 bytes: 2000 µs out of place, and 1000 µs in place."""
    first, second = checks.split()
    apart, in_place = f"2000.0 2.00 {2 * factor:.2f}", f"1000.0 4.00 {4 * factor:.2f}"
    lines = [
        program and f"# Collective test starting: {program}_perf",
        *(f"# Rank {n} Group 0 Pid 1 on h device {n} [0x11] GPU" for n in range(ranks)),
        header and f"# {header}",
        f"4000000 {left} {apart} {first} {in_place} {second}",
        "# Out of bounds values : 0 OK",
    ]
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize("is_named", [True, False])
@pytest.mark.parametrize(
    ("name", "left", "factor", "checks", "header", "op", "parameters"),
    [
        ("alltoall", "250000 float none -1", 0.75, "0 N/A", NEW, "", ""),
        ("sendrecv", "1000000 float sum -1", 1, "0 N/A", NEW, "", ""),
        ("broadcast", "1000000 float none 0", 1, "0 0", NEW, "", ""),
        ("reduce", "1000000 float max 3", 1, "0 0", NEW, "max", "root=3"),
        ("alltoall", "250000 float", 0.75, "0e+00 1e+00", f"size count type redop{OLD}", "", ""),
        ("sendrecv", "1000000 float", 1, "0e+00 1e+00", f"size count type{OLD}", "", ""),
        (
            "broadcast",
            "1000000 float 2",
            1,
            "0e+00 0e+00",
            f"size count type root{OLD}",
            "",
            "root=2",
        ),
        ("reduce", "1000000 float sum 0", 1, "2e-07 1e-07", "", "sum", ""),
    ],
)
def test_nccl_tests_old_and_new(name, left, factor, checks, header, op, parameters, is_named):
    (row,), _ = read(nccl(left, factor, checks, header, name if is_named else ""))
    assert (row.collective, row.op, row.parameters, row.status) == (name, op, parameters, "ok")
    assert (row.bytes, row.ranks, row.time_us, row.busbw_gbs) == (4000000, 4, 2000, 2 * factor)
    assert row.at(2000).busbw_gbs == row.busbw_gbs and "not validated" not in row.note


def test_an_alltoall_in_place_is_not_a_result():
    (row,), said = read(nccl("250000 float none -1", 0.75, "0 N/A"), in_place=True)
    assert (row.time_us, row.placement) == (2000, "out-of-place") and "cannot work in place" in said
    (row,), _ = read(nccl("1000000 float none 0", 1), in_place=True)
    assert (row.time_us, row.placement) == (1000, "in-place")
    assert read(nccl("250000 float none -1", 0.75, "7 N/A"))[0][0].status == "wrong"


def test_each_root_has_its_own_row(arb):
    Path("a.log").write_text("".join(nccl(f"1000000 float none {root}", 1) for root in (0, 1, 2)))
    rows = arb("report", "a.log", "--csv", "-").rows
    assert [row["parameters"] for row in rows] == ["", "root=1", "root=2"]


@pytest.mark.parametrize(
    ("text", "usual", "other"),
    [
        (nccl("250000 float none -1", 0.75, "N/A N/A"), "allgather", "alltoall"),
        (nccl("1000000 float sum -1", 1, "N/A N/A", ranks=2), "allreduce", "sendrecv"),
    ],
)
def test_the_flag_settles_a_table_that_fits_two_collectives(text, usual, other):
    (row,), said = read(text)
    assert row.collective == usual and f"if that is wrong, give --collective {other}" in said
    assert read(text, other)[0][0].collective == other
    rows, said = read(text, *COLLECTIVES)
    assert not rows and "names no program" in said
    assert f"give either --collective {usual} or --collective {other}" in said


def test_busbw_tells_an_unchecked_sendrecv_on_more_than_two_ranks():
    assert read(nccl("1000000 float sum -1", 1, "N/A N/A"))[0][0].collective == "sendrecv"


@pytest.mark.parametrize(
    "text",
    [
        nccl("250000 float none 0", 0.75),  # a gather or a scatter
        nccl("250000 float none 0", 0.75, program="scatter"),
        nccl("250000 float none -1", 0.75, "0 N/A", program="alltoallv"),
        nccl("250000 float -1", 1),  # a hypercube
        nccl("1000000 float none 1e+05", 1),
    ],
)
def test_programs_that_arb_lacks_are_skipped(text):
    rows, said = read(text)
    assert rows == [] and "skipped" in said


@pytest.mark.parametrize(
    ("name", "count", "root", "busbw", "parameters"),
    [("alltoall", 250000, "    -1", 1.5, ""), ("broadcast", 1000000, "     2", 2.0, "root=2")],
)
def test_json(name, count, root, busbw, parameters):
    timing = {"time": 2000.0, "alg_bw": 2.0, "bus_bw": busbw, "nwrong": 0}
    result = {"size": 4000000, "count": count, "type": "float", "redop": "none", "root": root}
    result |= {"out_of_place": timing, "in_place": timing | {"nwrong": None}}
    document = {"args": [f"build/{name}_perf"], "devices": [{}] * 4, "results": [result]}
    (row,), _ = read(json.dumps(document))
    assert (row.collective, row.ranks, row.status, row.parameters) == (name, 4, "ok", parameters)


def osu(title, table="# Size Avg Latency(us)\n1024 2.00"):
    return f"# OSU {title} Latency Test v7.4\n{table}\n"


def imb(
    name, table="#bytes #repetitions t_min[usec] t_max[usec] t_avg[usec]\n1024 9 1.00 3.00 2.00"
):
    return f"# Benchmarking {name}\n# #processes = 4\n{table}\n"


OSU_FULL = "# Avg Latency(us) Min Latency(us) Max Latency(us) Iterations\n2.00 1.00 3.00 9"
OSU_OVERLAP = "Overall(us) Compute(us) Pure Comm.(us) Overlap(%)\n8.00 5.00 2.00 0.00"
IMB_BARRIER = "#repetitions t_min[usec] t_max[usec] t_avg[usec]\n1000 1.00 3.00 2.00"
IMB_GROUPS = """# ( 2 groups of 4 processes each running simultaneous )
Group #repetitions t_min[usec] t_max[usec] t_avg[usec]
0 1000 1.00 1.50 1.25
1 1000 1.00 3.00 2.00"""
IMB_RATE = """#bytes #repetitions t_min[usec] t_max[usec] t_avg[usec] Mbytes/sec
1024 9 1.00 3.00 2.00 682.67"""


@pytest.mark.parametrize("prefix", ["", "[1,0]<stdout>:", " 0: "])
@pytest.mark.parametrize(
    ("text", "name", "size", "op", "busbw"),
    [
        (osu("MPI All-to-All Personalized Exchange"), "alltoall", 4096, "", 1.536),
        (osu("NCCL Broadcast"), "broadcast", 1024, "", 0.512),
        (osu("MPI-CUDA Reduce"), "reduce", 1024, "sum", 0.512),
        (osu("MPI Reduce-Scatter"), "reduce_scatter", 1024, "sum", 0.384),
        (osu("MPI All-Reduce"), "allreduce", 1024, "sum", 0.768),
        (osu("MPI Barrier", "# Avg Latency(us)\n  2.00\n0.52user"), "barrier", 0, "", None),
        (osu("MPI Barrier", OSU_FULL), "barrier", 0, "", None),
        (osu("MPI Non-blocking Barrier", OSU_OVERLAP), "barrier", 0, "", None),
        (imb("Alltoall"), "alltoall", 4096, "", 1.536),
        (imb("Bcast"), "broadcast", 1024, "", 0.512),
        (imb("Reduce"), "reduce", 1024, "sum", 0.512),
        (imb("Sendrecv", IMB_RATE), "sendrecv", 1024, "", 0.512),
        (imb("Barrier", IMB_BARRIER), "barrier", 0, "", None),
        (imb("Multi-Barrier", IMB_GROUPS), "barrier", 0, "", None),
    ],
)
def test_osu_and_imb_give_the_size_of_the_vector(text, name, size, op, busbw, prefix):
    (row,), said = read("".join(prefix + line for line in text.splitlines(True)), ranks=4)
    assert (row.collective, row.bytes, row.op, row.time_us) == (name, size, op, 2)
    assert row.busbw_gbs == pytest.approx(busbw) and "skipped" not in said


def test_benchmarks_with_similar_names_are_skipped():
    titles = ["MPI All-to-Allv Personalized Exchange", "MPI Neighborhood All-to-All", "MPI"]
    titles += ["MPI Gather", "MPI Reduce_local", "OpenSHMEM Reduce"]
    names = ["Alltoallv", "Reduce_local", "PingPong", "Exchange", "SendRecv_Replace", "Scatter"]
    rows, said = read("".join([*map(osu, titles), *map(imb, names)]), ranks=4)
    assert rows == [] and said.count("skipped 6 tables") == 2 and "--collective" not in said


def test_the_flag_reads_what_the_default_leaves_out():
    text = "# IMB-MPI1 -root_shift on\n" + imb("Allgather") + imb("Bcast") + imb("Reduce")
    rows, said = read(text)
    assert [row.collective for row in rows] == ["allgather"]
    assert "give --collective broadcast,reduce" in said
    rows, _ = read(text, *COLLECTIVES)
    assert ["next rank as its root" in row.note for row in rows] == [False, True, True]


def test_a_log_that_needs_the_rank_count_does_not_hide_its_neighbours(arb):
    Path("logs").mkdir()
    Path("logs/a.log").write_text(osu("MPI Allreduce"))
    Path("logs/b.log").write_text(osu("MPI All-to-All Personalized Exchange"))
    done = arb("report", "logs", "--csv", "-")
    assert len(done.rows) == 1 and "skipped logs/b.log, line 3" in done.err
    assert arb("report", "logs/b.log").code == 2


def test_a_real_broadcast_and_reduce(arb, samples):
    log = samples / "nccl-tests/04_five_collectives_one_log.log"
    rows = arb("report", log, "--collective", "broadcast,reduce", "--csv", "-").rows
    largest = {r["collective"]: r["time_us"] for r in rows if r["bytes"] == "8589934592"}
    assert largest == {"broadcast": "70321", "reduce": "69989"} and len(rows) == 62
