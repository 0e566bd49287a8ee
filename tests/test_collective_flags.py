"""All eight collectives, and `--root`, `--distance` and `--matrix`, through the commands."""

import json
import os
from dataclasses import replace
from pathlib import Path

import fake_cuda
import numpy as np
import pytest
from conftest import ROOT
from real import need_fabric, run
from test_gpu_runs import plan as plan_on_gpus
from test_launchers import srun

import allreduce_bench
from allreduce_bench.bench.backends.registry import BACKENDS
from allreduce_bench.bench.measure import soak, validation
from allreduce_bench.bench.measure.cases import Case
from allreduce_bench.bench.measure.coordinator import Timing
from allreduce_bench.bench.measure.inputs import Inputs
from allreduce_bench.bench.measure.setting import Process, Setting
from allreduce_bench.bench.measure.worker import Worker
from allreduce_bench.bench.results.row import Row
from allreduce_bench.collectives import COLLECTIVES
from allreduce_bench.collectives.alltoall import Alltoall
from allreduce_bench.collectives.sendrecv import HALF, Sendrecv
from allreduce_bench.errors import InputError
from allreduce_bench.plan.planner import Request
from allreduce_bench.plan.registry import Registry
from allreduce_bench.runtime.buffers import Buffer
from allreduce_bench.runtime.hosts import Host
from allreduce_bench.specs import Spec
from allreduce_bench.studies.options import load_options
from allreduce_bench.studies.run import launch_plan
from allreduce_bench.studies.tune.scope import by_collective
from allreduce_bench.topology.load import load_topology

EXPERTS = ROOT / "examples/experts.csv"
FIVE = "alltoall,broadcast,reduce,sendrecv,barrier"
QUICK = "--sizes 4K -n 4 -w 1 --timeout 1s"


def test_each_flag_sweeps_only_the_collectives_that_have_it(arb):
    line = f"--collective {FIVE} --ranks 4 --root 0..2 --distance 1,half --matrix {EXPERTS}"
    line += " --algo auto --sizes 4K --dtype int8,int32 --op max --out-of-place"
    rows = arb("sim", *line.split(), "--csv", "-").rows
    assert [(r["collective"], r["parameters"][:18]) for r in rows if r["dtype"] != "int8"] == [
        ("alltoall", "matrix=experts.csv"),
        *((name, root) for name in ("broadcast", "reduce") for root in ("", "root=1", "root=2")),
        ("sendrecv", ""),
        ("sendrecv", "distance=half"),
        ("barrier", ""),
    ]
    uneven, barrier = rows[0], rows[-1]
    assert {row["status"] for row in rows} == {"ok"}
    assert float(uneven["busbw_gbs"]) == pytest.approx(float(uneven["algbw_gbs"]) * 3 / 4, 1e-3)
    assert "rank 2 receives the most (1.85 times)" in uneven["note"]
    assert (barrier["bytes"], barrier["placement"]) == ("0", "in-place")
    assert not any(barrier[column] for column in ("dtype", "op", "algbw_gbs", "busbw_gbs"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sim --root 1", "--root is only for broadcast and reduce"),
        ("check --collective reduce --distance 2", "--distance is only for sendrecv"),
        (f"sim --collective broadcast --matrix {EXPERTS}", "--matrix is only for alltoall"),
        ("sim --collective reduce --root 8", "the run has 8 ranks; use 0 to 7"),
        ("sim --collective reduce --root 2 --groups blocks:size=2", "a group has 2 ranks"),
        ("sim --collective reduce --root=-1", "'-1' is not a rank"),
        ("sim --collective reduce --root", "requires an argument"),
        ("sim --collective sendrecv --distance 8", "the run has 8 ranks"),
        ("sim --collective sendrecv --distance 0", "outside the limits"),
        (f"check --collective alltoall --matrix {EXPERTS}", "the run has 8 ranks; give --ranks 4"),
        ("sim --collective alltoall --matrix none.csv", "none.csv is not a file"),
        ("tune --collective allreduce,alltoall", "`arb run --collective alltoall --algo vendor"),
    ],
)
def test_bad_input(arb, line, message):
    done = arb(*line.split())
    assert done.code == 2 and message in " ".join(done.err.split())


def test_check_gives_each_root_a_table(arb):
    shown = arb(
        "check", *["--collective", "reduce", "--root", "0,1", "--ranks", "2", "--algo", "oneshot"]
    ).out
    assert shown.count("2 ranks · reduce") == 2 and shown.count("root=1") == 1


def test_tune_leaves_the_others_out_of_all():
    tuned = by_collective(load_options({"collective": "all"}))
    assert [own.points[0].collective for own in tuned] == [*COLLECTIVES][:3]


def test_a_flag_overrides_a_configs_collective_and_its_root(tmp_path):
    (config := tmp_path / "c.toml").write_text('collective = "reduce"\nroot = 3\n')
    assert load_options({"config": config}).points[0].kind.root == 3
    assert load_options({"config": config, "collective": "allgather"}).points[0].parameters == ""


@pytest.mark.parametrize(
    ("distance", "dead", "left"), [(HALF, [], 3), (HALF, [1], 2), (2, [1], 2), (5, [1], 4)]
)
def test_a_distance_counts_the_live_ranks(distance, dead, left):
    topology = load_topology("full", 6).without(nodes=dead)
    assert Sendrecv(distance).on(topology).distance == left


def test_half_the_ranks_gives_the_bisection():
    line = {"collective": "sendrecv", "topo": "ring:link=10", "ranks": 16, "algo": "auto"}
    near, far = allreduce_bench.simulate(distance=[1, "half"], sizes="1G", **line).busbw_gbs
    assert near >= 9.9 and far * 8 <= 2 * 10  # two links join the halves


def test_ranks_agree_on_a_matrix_by_its_content(tmp_path):
    def fingerprint(folder, text):
        (tmp_path / folder).mkdir()
        (path := tmp_path / folder / "m.csv").write_text(text)
        return load_options({"collective": "alltoall", "matrix": path}).fingerprint

    first = fingerprint("a", "1,2\n3,4\n")
    assert first == fingerprint("b", "1;2\n3;4\n") != fingerprint("c", "1,2\n3,5\n")


def test_a_stored_config_finds_its_matrix_and_no_output_replaces_one(arb, tmp_path):
    (matrix := tmp_path / "m.csv").write_text("1,2\n3,4\n")
    (tmp_path / "c.toml").write_text(
        'collective = "alltoall"\nmatrix = "m.csv"\nranks = 2\nalgo = "auto"\nsizes = "4K"\n'
    )
    assert "is being read" in arb("sim", "--config", "c.toml", "--csv", "m.csv").err
    (first,) = arb("sim", "--config", "c.toml", "--out", "out", "--csv", "-").rows
    matrix.unlink()
    (again,) = arb("sim", "--config", "out/c.toml", "--csv", "-").rows
    assert again["parameters"] == first["parameters"] != ""


def test_a_notebook_may_give_the_table_itself():
    keys = {"collective": "alltoall", "ranks": 2, "algo": "oneshot", "sizes": 400}
    for table in ([[0, 1], [0, 0]], np.array([[np.nan, 7], [0, 0]])):
        assert allreduce_bench.simulate(matrix=table, **keys).sent_bytes.tolist() == [400]
    with pytest.raises(InputError, match="square table of numbers"):
        allreduce_bench.check(matrix=[[1, 2], [3]], **keys)


def test_the_memory_check_counts_what_a_popular_rank_receives():
    topology, size = load_topology("full", 4), 1 << 30
    gather = Alltoall(((1.0, 0.0, 0.0, 0.0),) * 4)
    shares = launch_plan._shares(Request(Spec("auto"), topology, size, "int8", collective=gather))
    host = Host("", "cpu", 1, memory=3 * size)
    processes = tuple(Process(replace(host, name=f"n{rank}"), rank) for rank in range(4))
    setting = Setting(topology, processes, BACKENDS["gloo"])
    launch_plan._require_memory(setting, size, 2)
    with pytest.raises(InputError, match=r"needs 8\.1 GiB on n0"):
        launch_plan._require_memory(setting, size, 2, shares=shares)


def test_the_memory_check_charges_each_rank_with_what_it_receives(monkeypatch):
    def plan(collective, sizes):
        fake_cuda.install(monkeypatch.setattr, gpu_memory=8 << 30)
        return plan_on_gpus(algo="oneshot", collective=collective, sizes=sizes, root="1")

    # Of four ranks, the root of a reduce receives three vectors, and a broadcast's ranks one each.
    plan("broadcast", "1700M")
    plan("reduce", "1400M")
    with pytest.raises(InputError, match=r"needs 8\.8 GiB on a GPU"):
        plan("reduce", "1700M")


def test_validation_names_the_element_of_the_output_and_its_sender():
    kind, inputs = Alltoall(((1.0, 3.0), (2.0, 2.0))), Inputs("exact", "int8", "max", 4, 2, 0)
    given = [Buffer.allocate(4), Buffer.allocate(4)]
    for rank in (0, 1):
        validation.fill_input(inputs, kind, [0, 1], rank, given[rank])
    result = Buffer(np.concatenate([given[0].data[1:], given[1].data[2:]]))
    assert not validation.inspect_result(inputs, kind, [0, 1], 1, result, True, 0).wrong
    result.data[4] ^= 1
    found = validation.inspect_result(inputs, kind, [0, 1], 1, result, True, 0)
    assert found.first.startswith("element 4 is") and found.first.endswith("rank 1 gave it")


@pytest.mark.parametrize("command", ["sim", "check"])
def test_the_model_and_the_checker_fail_a_call_that_lost_its_root(arb, command):
    line = "--collective broadcast --root 1,2 --ranks 4 --algo auto --sizes 4K --fault kill:rank=1"
    done = arb(command, *line.split(), "--csv", "-")
    assert [row["status"] for row in done.rows] == ["failed", "recovered"] and done.code == 1
    assert "has lost its root, rank 1" in done.rows[0]["note"]


def test_a_survival_curve_names_its_collective_and_counts_lost_roots(arb):
    line = "--collective reduce,sendrecv --root 1 --ranks 2 --algo oneshot --sizes 4K --trials 20"
    reduce, sendrecv = arb("check", *line.split(), "--fault=kill:rank=random", "--csv=-").rows
    assert (reduce["collective"], reduce["parameters"]) == ("reduce", "root=1")
    assert 0 < int(reduce["survived"]) < int(sendrecv["survived"]) == 20


def test_reports_keep_roots_apart_and_judge_no_barrier_by_a_bound(arb):
    line = "--collective broadcast,barrier --root 0,3 --ranks 4 --algo auto --sizes 64M"
    for out in ("a", "b"):
        assert arb("sim", *line.split(), "--out", out, "--within", "5").code == 0
    rows = arb("report", "a", "b", "--csv", "-").rows
    assert [(row["parameters"], row["launches"]) for row in rows] == [
        ("", "2"),
        ("root=3", "2"),
        ("", "2"),
    ]
    heading, *lines = arb("report", "a", "--versus", "parameters").out.splitlines()
    assert "broadcast" in heading and "root" not in heading and "auto (root=3)" in "".join(lines)
    compared = arb("compare", "a", "b").out
    assert "broadcast · root=3" in compared and "No regression in 3 cases" in compared


@pytest.mark.parametrize("command", ["run", "sim"])
def test_within_refuses_a_barrier_alone(arb, command):
    line = "--collective barrier --topo full:link=1 --ranks 2 --within 2"
    done = arb(command, *line.split())
    assert done.code == 2 and "a barrier moves no data, so it has no bound" in done.err
    assert not done.out


def test_a_barrier_has_no_rounding_to_warn_of(arb):
    line = "--collective allreduce,barrier --algo swing:form=latency --ranks 8 --sizes 8 --csv -"
    assert ["round" in row["plan"] for row in arb("sim", *line.split()).rows] == [True, False]


def test_a_report_gives_roots_and_matrices_the_bounds_of_a_run(arb):
    Path("net.txt").write_text("0 1 1\n1 2 4\n2 3 4\n3 0 2\n")
    line = f"--collective {FIVE} --root 2 --distance 3,half --matrix {EXPERTS} --topo net.txt"
    arb("sim", *line.split(), "--algo", "oneshot", "--sizes", "20,1M", "--out", "sim")
    stored = allreduce_bench.read_results("sim").query("collective != 'barrier'")
    stored.assign(bound_us=None).to_csv("sim/bare.csv", index=False)
    rows = arb("report", "sim/bare.csv", "--topo", "net.txt", "--csv", "-").rows
    found = {(r["collective"], r["parameters"], int(r["bytes"])): r["bound_us"] for r in rows}
    assert len(found) == 10
    for row in stored.itertuples():
        bound = float(found[row.collective, row.parameters, row.bytes])
        assert bound == pytest.approx(row.bound_us, 1e-3)
    tables = arb("report", "sim/bare.csv", "--topo", "net.txt").out
    assert tables.count("Against the lower bound") == 5 and "sendrecv · distance=half" in tables
    Path("sim/experts.csv").write_text("1,1,1,1\n" * 4)
    done = arb("report", "sim/bare.csv", "--topo", "net.txt", "--csv", "-")
    assert "the matrix experts.csv is not beside the results" in done.err
    assert sum(not row["bound_us"] for row in done.rows) == 2


@pytest.mark.parametrize(("name", "late"), [("allreduce", "rank 0"), ("broadcast", "")])
def test_a_soak_does_not_blame_a_root_for_being_quick(name, late):
    request = Request(
        Spec("auto"), load_topology("full", 3), 1, "int8", collective=COLLECTIVES[name]
    )
    series = soak.SoakSeries(0, Case(Registry.load(), request, Row()), room=100)
    seconds = np.array([[1e-3] * 3] * 9 + [[1e-3, 0.5, 0.5]])
    series.add(Timing(seconds, 1, 1, False, pauses=((0.0, 0.0),) * 3), [0, 1, 2], 1, False)
    assert [stall.late for stall, _ in series.stalls] == [late]


# Real ranks


def ours(done):
    assert done.rows, done.err
    return {row["collective"]: row for row in done.rows if row["algo"] != "vendor"}


@pytest.mark.slow
def test_one_command_runs_all_eight_and_every_output_shows_them(arb, tmp_path):
    (tmp_path / "m.csv").write_text(EXPERTS.read_text())
    line = "--collective all --ranks 4 --root 2 --matrix m.csv --sizes 64,4K -n 3 -w 0"
    done = run(f"{line} --out out --trace trace.json", tmp_path)
    assert {(row["collective"], row["algo"] == "vendor") for row in done.rows} == {
        (name, is_vendor) for name in COLLECTIVES for is_vendor in (True, False)
    }
    assert {row["status"] for row in done.rows} == {"ok"}
    trace = json.dumps(json.loads((tmp_path / "trace.json").read_text()))
    assert "broadcast root=2" in trace and "barrier" in trace

    (tmp_path / "m.csv").unlink()
    assert "0 cases" in run("--resume out", tmp_path).err
    files = {"--html": "a.html", "--latex": "a.tex"}
    shown = arb("report", "out", *(word for pair in files.items() for word in pair))
    assert (tmp_path / "a.html").read_text().count("<svg") >= len(COLLECTIVES)
    for text in (shown.out, *((tmp_path / name).read_text() for name in files.values())):
        assert all(word in text for word in ("barrier", "sendrecv", "root=2", "matrix=m.csv"))


@pytest.mark.slow
def test_survivors_go_on_with_new_numbers_unless_the_root_died(tmp_path):
    line = f"--collective alltoall,reduce --ranks 4 --root 1,2 --matrix {EXPERTS} {QUICK}"
    done = run(f"{line} --transport shm --fault kill:rank=1,at=1", tmp_path)
    assert {row["culprit"] for row in done.rows} == {"rank 1"} and done.code == 1
    for row in done.rows:
        is_lost = row["parameters"] == "root=1"
        assert row["status"] == ("failed" if is_lost else "recovered")
        assert ("has lost its root, rank 1" in row["note"]) == is_lost


@pytest.mark.slow
def test_under_a_launcher_a_dead_root_fails_only_the_cases_that_need_it(tmp_path):
    def rank_1_dies_in_its_first_broadcast():
        time = Worker.time

        def dying(self, command):
            if self.workspaces[0].work.collective.name == "broadcast":
                os._exit(9)
            return time(self, command)

        if os.environ["SLURM_PROCID"] == "1":
            Worker.time = dying

    line = f"--collective broadcast,alltoall --root 1,2 --algo oneshot --recover {QUICK}"
    first, *_ = srun([line] * 3, tmp_path, before=rank_1_dies_in_its_first_broadcast)
    assert [(row["status"], row["survivors"]) for row in first.rows] == [
        *[("failed", "2")] * 2,
        *[("ok", "2")] * 4,
    ], first.err
    assert all("has lost its root, rank 1" in row["note"] for row in first.rows[:2])
    assert first.code == 1


@pytest.mark.slow
def test_a_corruption_is_noticed_on_a_rank_with_no_result(tmp_path):
    line = f"--collective reduce,barrier --ranks 2 --op max {QUICK} --fault corrupt:rank=1,at=1"
    rows = ours(run(line, tmp_path))
    assert (rows["reduce"]["status"], rows["reduce"]["culprit"]) == ("wrong", "")
    assert "the only result is wrong; on rank 0, element" in rows["reduce"]["note"]
    assert rows["barrier"]["note"] == "a barrier has no data to corrupt"


@pytest.mark.slow
def test_a_late_rank_is_named_although_nobody_waits_for_it(tmp_path):
    line = f"--collective broadcast --algo oneshot --ranks 3 --transport shm {QUICK}"
    (row,) = ours(run(f"{line} --fault delay:rank=1,time=100ms,at=1", tmp_path)).values()
    assert (row["status"], row["culprit"]) == ("ok", "rank 1")


@pytest.mark.slow
def test_an_all_to_all_survives_a_cut_on_the_fabric(tmp_path):
    need_fabric()
    line = f"--collective alltoall --topo hypercube --ranks 4 --matrix {EXPERTS} {QUICK}"
    (row,) = ours(run(f"{line} --fault cut:link=0-2,at=1", tmp_path)).values()
    assert (row["status"], row["culprit"], row["injection"]) == ("recovered", "link 0-2", "real")


@pytest.mark.slow
@pytest.mark.parametrize("how", ["--transport tcp --mode stream", "--transport shm --size-classes"])
def test_the_five_run_in_groups(how, tmp_path):
    line = f"--collective {FIVE} --ranks 4 --groups strided:size=2 --root 1 {QUICK} {how}"
    rows = ours(run(line, tmp_path))
    assert {name: row["status"] for name, row in rows.items()} == dict.fromkeys(
        FIVE.split(","), "ok"
    )
