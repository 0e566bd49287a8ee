"""What commit 9e26b0e released keeps working. Its own code made tests/data/9e26b0e."""

import csv
import json
import re
import shutil

import numpy as np
import pytest
from conftest import ROOT
from ranks import launch, require_passed
from real import run
from surface import surface

from allreduce_bench import Allreduce

RELEASED = ROOT / "tests/data/9e26b0e"
FOLDERS = ("plain", "fault", "simulated")


def read(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def assert_whole(old, new):
    assert len(old) == len(new)
    for before, after in zip(old, new):
        assert list(after.items())[: len(before)] == list(before.items())


def test_every_name_argument_flag_and_spec_is_still_there():
    now = surface()
    for name, then in json.loads((RELEASED / "surface.json").read_text()).items():
        assert name in now
        # What was required may have gained a default.
        kept = re.match(re.escape(then).replace("=required", "=[^;]*"), now[name])
        assert kept and not (then and "=required" in now[name][kept.end() :]), name


@pytest.mark.parametrize("name", FOLDERS)
def test_folders_open_whole(name, arb):
    done = arb("report", RELEASED / name, "--no-pool", "--csv", "-")
    assert (done.code, done.err) == (0, "")
    assert_whole(read(RELEASED / name / "results.csv"), done.rows)
    assert arb("report", RELEASED / name).code == 0
    assert arb("compare", RELEASED / name, RELEASED / name).code == 0


def test_samples_open(arb, tmp_path):
    assert arb("report", RELEASED / "plain", "--kind", "spread", "--plot", "s.svg").code == 0
    assert (tmp_path / "s.svg").stat().st_size


@pytest.mark.parametrize(("name", "status"), [("plain", "ok"), ("fault", "recovered")])
def test_runs_resume(name, status, tmp_path):
    folder = shutil.copytree(RELEASED / name, tmp_path / name)
    old, results = read(folder / "results.csv"), folder / "results.csv"
    kept = [s for s in read(folder / "samples.csv") if s["case"] != old[-1]["case"]]
    results.write_text("".join(results.read_text().splitlines(True)[:-1]))
    done = run(f"--resume {name}", tmp_path)
    assert done.code == 0, done.err
    *same, last = read(results)
    assert_whole(old[:-1], same)
    assert read(folder / "samples.csv")[: len(kept)] == kept
    for column in ("run", "case", "label", "algo", "plan", "topo", "bytes", "fault", "steps"):
        assert last[column] == old[-1][column]
    assert last["status"] == status


def test_the_simulation_repeats(arb):
    command = json.loads((RELEASED / "simulated/run.json").read_text())["command"]
    done = arb(*command[1:], "--csv", "-")
    old = read(RELEASED / "simulated/results.csv")
    assert_whole([row | {"run": done.rows[0]["run"]} for row in old], done.rows)
    assert read("simulated/reliability.csv") == read(RELEASED / "simulated/reliability.csv")


@pytest.mark.parametrize("command", ["check", "sim"])
def test_the_plugin_and_the_topology_file(command, arb):
    files = ("--plugin", RELEASED / "everything.py", "--topo", RELEASED / "square.toml")
    done = arb(command, *files, "--algo", "everything,borrowed", "--sizes", "4K", "--csv", "-")
    assert [row["status"] for row in done.rows] == ["ok", "ok"], done.err


def test_the_config(tmp_path):
    done = run(f"--config {RELEASED / 'job.toml'}", tmp_path)
    columns = ("label", "algo", "plan", "topo", "bytes", "status", "samples", "sent_bytes")
    assert [[row[c] for c in columns] for row in done.rows] == [
        [row[c] for c in columns] for row in read(RELEASED / "plain/results.csv")
    ]


def the_api_keeps_its_attributes(rank):
    how = {"topo": "full", "plugins": [RELEASED / "everything.py"], "timeout": 60, "cache": 4}
    for transport in ("p2p", "shm"):
        with Allreduce(group=None, algo="everything", transport=transport, **how) as allreduce:
            assert allreduce(data=np.full(9, rank, "int32"), op="max").tolist() == [1] * 9
            assert (allreduce.rank, allreduce.ranks, allreduce.transport) == (rank, 2, transport)
            ((key, plan),) = allreduce.plans.items()
            assert key == (9, "int32", "cpu", "max")
            assert plan.startswith("everything:chunks=2 (plugin ")


SCENARIOS = [the_api_keeps_its_attributes]


def test_the_api(tmp_path):
    require_passed(launch(__name__, "SCENARIOS", 2, tmp_path)["the_api_keeps_its_attributes"])
