"""Files in MSCCL's XML on real ranks."""

import json
import shutil
import sys

import pytest
from benchmarks.turns import torchrun
from conftest import ROOT, start

from allreduce_bench.algorithms.msccl.export import export_plan
from allreduce_bench.collectives import COLLECTIVES
from allreduce_bench.plan.registry import Registry
from allreduce_bench.topology.load import load_topology

pytestmark = pytest.mark.slow
TORCHRUN = [sys.executable, *torchrun(2)]


def export(path, algo, collective, ranks):
    topology, count = load_topology("full", ranks), 60 * ranks
    plan = Registry.load().plan(algo, topology, count, 4, None, COLLECTIVES[collective])
    path.write_bytes(export_plan(plan, topology, count).content)


def test_a_file_runs_beside_hring_at_odd_counts_and_in_tiles_and_resumes_from_its_copy(tmp_path):
    shutil.copy(ROOT / "examples/ring4.xml", tmp_path / "mine.xml")
    flags = "--algo hring,msccl:file=mine.xml --sizes 4,28,1200004 --transport shm --op avg -n 2"
    done = start("run", *flags.split(), "--out", "run", "--csv", "-", cwd=tmp_path)
    assert done.code == 0, done.err
    assert [(row["ranks"], row["status"]) for row in done.rows] == [("4", "ok")] * 9
    assert "(file " in done.rows[-1]["plan"] and "in tiles" in done.rows[-1]["plan"]
    (tmp_path / "mine.xml").unlink()
    again = start("run", "--resume", "run", "--csv", "-", cwd=tmp_path)
    assert again.code == 0 and again.rows == done.rows, again.err


def test_under_a_launcher_only_rank_0_needs_the_file(tmp_path):
    for rank in "01":
        (tmp_path / rank).mkdir()
    export(tmp_path / "0/rs.xml", "ring", "reduce_scatter", 2)
    arb = f"{sys.executable} -m allreduce_bench run --algo msccl:file=rs.xml --sizes 1000 -n 2"
    script = f"cd $RANK && exec {arb} --out-of-place --dtype int8 --op max --csv -"
    done = start("--no-python", "sh", "-c", script, cwd=tmp_path, before=TORCHRUN)
    assert done.code == 0, done.err
    outcomes = [(row["algo"], row["collective"], row["status"]) for row in done.rows]
    assert outcomes[-1] == ("msccl:file=rs.xml", "reduce_scatter", "ok")


PROGRAM = """
import json, os, numpy as np, torch.distributed as dist
from allreduce_bench import Allreduce, ArbError
dist.init_process_group("gloo")
allreduce = Allreduce(algo="msccl:file=good.xml")
if dist.get_rank() == 0:
    os.remove("good.xml")
sums = [allreduce(np.arange(n) * (1 + dist.get_rank())).tolist() for n in (1, 5)]
try:
    Allreduce(algo="msccl:file=bad.xml")(np.ones(4))
except ArbError as error:
    if dist.get_rank() == 0:
        print(json.dumps([sums, str(error)]))
dist.destroy_process_group()
"""


def test_allreduce_runs_a_right_file_and_refuses_a_wrong_one(tmp_path):
    export(tmp_path / "good.xml", "ring", "allreduce", 2)
    text = (tmp_path / "good.xml").read_text()
    (tmp_path / "bad.xml").write_text(text.replace('type="rrc"', 'type="r"', 1))
    (tmp_path / "program.py").write_text(PROGRAM)
    done = start("program.py", cwd=tmp_path, before=TORCHRUN)
    assert done.code == 0, done.err
    sums, error = json.loads(done.out)
    assert sums == [[0], [0, 3, 6, 9, 12]] and "thread block" in error
