"""`arb sim`: its rows, its faults and its reliability curves."""

import csv
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT

from allreduce_bench.bench.faults.kinds.cut import Cut
from allreduce_bench.bench.faults.spec import resolve_faults
from allreduce_bench.bench.results.row import COLUMNS
from allreduce_bench.specs import parse_specs
from allreduce_bench.topology.load import load_topology


@pytest.fixture
def sim(arb):
    return lambda line: arb("sim", *line.split(), "--csv", "-")


def test_rows_are_simulated_and_compared_with_the_first_algorithm(sim):
    done = sim("--algo vendor,ring,hring --topo hypercube --ranks 8..16 --sizes 4M --out here")
    assert done.code == 0 and tuple(done.rows[0]) == COLUMNS
    assert [row["ranks"] for row in done.rows] == ["8"] * 3 + ["16"] * 3
    vendor, ring, hring = done.rows[:3]
    assert vendor["status"] == "unsupported" and not vendor["time_us"]
    assert (hring["source"], hring["baseline"], ring["speedup"]) == ("simulated", "ring", "1")
    assert float(hring["speedup"]) == pytest.approx(3, rel=0.05)
    assert Path("here/results.csv").read_text() == done.out


def test_flags_of_a_real_launch_are_accepted_and_change_nothing(sim):
    real = "--backend gloo,mpi --device cpu --transport shm -n 5 -w 1 --runs 2 --timeout 1s"
    plain, full = (sim(f"--algo ring --sizes 1K {extra}").rows for extra in ("", real))
    assert [row["time_us"] for row in full] == [plain[0]["time_us"]]


def test_emulate_predicts_the_emulated_run(sim):
    (row,) = sim("--algo ring --topo ring --ranks 4 --sizes 4M --emulate 100mbit").rows
    assert row["rate_mbit"] == "100"
    assert float(row["time_us"]) == pytest.approx(1.5 * (4 << 20) / 12.5, rel=0.05)


def test_all_gives_unsupported_rows_and_nothing_that_fits_is_exit_2(sim):
    done = sim("--algo all --sizes 0,8 --ranks 1,3")
    refused = {row["algo"] for row in done.rows if row["status"] == "unsupported"}
    assert (done.code, refused) == (0, {"collab", "rail", "switch"})
    done = sim("--algo rail --out nothing")
    assert (done.code, done.out) == (2, "") and "--topo rail" in done.err
    assert not Path("nothing").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--ranks 128K", "65,536"),
        ("--topo ring --ranks 64K --algo doubling --sizes 8", "8192 ranks or fewer"),
        ("--trials 5", "--fault cut:link=random"),
        ("--fault cut:link=0-3 --topo hypercube", "node 0 has 0-1, 0-2, 0-4"),
        ("--fault cut:link=0", "0-1"),
        ("--fault kill:rank=8", "0 to 7"),
        ("--fault kill:rank=1,count=2", "goes with random"),
        ("--fault kill:rank=random,count=8", "leave at least one"),
        ("--fault cut:link=random,count=13 --topo hypercube", "12 links"),
        ("--fault cut:link=random,count=3..1", "1..12"),
        ("--fault kill:rank=1 --fault hang:rank=1", "keep one"),
        ("--fault slow:link=0-1,factor=0", "above 1"),
        ("--fault corrupt:rank=1 --algo ring", "arb run"),
        ("--fault melt:rank=1", "choose from corrupt, cut"),
    ],
)
def test_bad_input_is_one_message(sim, line, message):
    done = sim(line)
    assert (done.code, done.out) == (2, "")
    assert message in done.err and done.err.count("\n") == 1


@pytest.mark.parametrize(
    ("line", "status", "survivors", "slowdown"),
    [
        ("--algo hring --fault cut:link=0-1", "recovered", "16", (1.02, 1.1)),
        ("--algo hring --fault kill:rank=0", "recovered", "15", (1.05, 3)),
        ("--algo hring:copies=2 --fault cut:link=0-1", "masked", "16", (0.9, 1.001)),
        ("--algo hring --fault slow:link=0-1,factor=4", "recovered", "16", (1.01, 2)),
        ("--algo hring --fault slow:link=0-1,factor=4 --no-replan", "ok", "16", (3, 4)),
        ("--algo hring --fault delay:rank=2,time=1s", "ok", "16", (100, 1000)),
    ],
)
def test_a_fault_gives_the_time_before_and_after(sim, line, status, survivors, slowdown):
    (row,) = sim(f"--topo hypercube:dim=4 --sizes 64M {line}").rows
    assert (row["status"], row["survivors"]) == (status, survivors)
    assert slowdown[0] < float(row["time_us"]) / float(row["healthy_us"]) < slowdown[1]


def test_a_cut_that_the_schedule_does_not_use_changes_nothing(sim):
    (row,) = sim("--algo ring --sizes 1M --fault cut:link=0-4").rows
    assert (row["status"], row["time_us"]) == ("ok", row["healthy_us"])
    assert "does not use link 0-4" in row["note"]


def test_a_partition_fails_and_names_its_parts(sim):
    done = sim("--algo ring --topo ring --ranks 4 --sizes 1M --fault cut:link=0-1,cut:link=2-3")
    (row,) = done.rows
    assert (done.code, row["status"], row["time_us"]) == (1, "failed", "")
    assert "{0, 3} and {1, 2}" in row["note"]


def test_a_reliability_curve(sim):
    """A ring survives one cut and never two."""
    line = "--algo tree --topo ring --ranks 5 --sizes 1G --fault cut:link=random,count=0..2"
    done = sim(f"{line} --trials 6 --out curve")
    assert (done.code, len(done.rows)) == (0, 18)
    assert done.rows[-1]["fault"] == "cut:link=random,count=2"
    assert len({row["culprit"] for row in done.rows[6:12]}) > 1
    points = list(csv.DictReader(Path("curve/reliability.csv").read_text().splitlines()))
    assert [(p["faults"], p["survival"]) for p in points] == [("0", "1"), ("1", "1"), ("2", "0")]
    assert float(points[1]["median_slowdown"]) > float(points[0]["median_slowdown"]) == 1


def test_random_faults_are_seeded_distinct_and_real():
    topology = load_topology("hypercube:dim=3")
    specs = parse_specs("cut:link=1-0,cut:link=random,count=11,kill:rank=random,at=2")
    faults = resolve_faults(specs, topology, seed=4)
    assert faults[0] == Cut(link=(0, 1))
    assert {fault.link for fault in faults[:12]} == set(map(tuple, topology.links.tolist()))
    assert faults == resolve_faults(specs, topology, 4) != resolve_faults(specs, topology, 5)
    assert faults == resolve_faults(parse_specs(",".join(map(str, faults))), topology, 0)


@pytest.mark.parametrize("paper", ["hring", "rail", "switch", "rmult", "collab"])
def test_each_paper_beats_its_baseline_in_its_config(arb, paper):
    done = arb("sim", "--config", ROOT / "configs" / "papers" / f"{paper}.toml", "--csv", "-")
    last = [row for row in done.rows if row["algo"] == paper][-1]
    assert done.code == 0 and float(last["speedup"]) > 1.15


def test_sim_needs_no_torch_pandas_or_mpi(tmp_path):
    program = (
        "import sys; from allreduce_bench.cli import invoke\n"
        "assert invoke(['sim', '--algo', 'auto', '--sizes', '8']) == 0\n"
        "assert not {'torch', 'pandas', 'mpi4py'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, capture_output=True)
