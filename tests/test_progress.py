"""MPI moves a message only while its sender calls MPI, so no other wait may starve it.

A call can return while the library still owes a peer its last packet. Here a large message that
nobody waits for stands in for that.
"""

import sys

import pytest
import real
from conftest import start

NO_SINGLE_COPY = {
    "OMPI_MCA_smsc": "^cma,knem,xpmem",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
}
OWE = """
from allreduce_bench.bench.cluster.mpi import load

message = bytearray(128 << 10)

def owe():
    world = load().COMM_WORLD
    world.Recv(message, 0) if world.rank else world.Isend(message, 1).Free()
"""
PLUGIN = """
from allreduce_bench import algorithm
from allreduce_bench.bench.measure.worker import Worker

@algorithm
def unused(group, context):
    yield from ()

def timed(self, command, time=Worker.time):
    times = time(self, command)
    owe()
    {then}
    return times

Worker.time = timed
"""
PROGRAM = """
import time
from mpi4py import MPI
import numpy as np
from allreduce_bench import Allreduce

allreduce = Allreduce(MPI.COMM_WORLD, "oneshot", transport="shm", timeout=20)
data = allreduce(np.ones(4))
{between}
assert allreduce(data).tolist() == [4] * 4
"""
# Rank 0 then waits for rank 1 for longer than the 10 ms after which a wait would call MPI.
FINALIZE = """
import pathlib
MPI.Finalize()
calling = pathlib.Path("rank 0 is calling")
if allreduce.rank == 0:
    calling.touch()
else:
    while not calling.exists():
        time.sleep(0.01)
    time.sleep(0.3)
"""


@pytest.fixture(autouse=True)
def _the_sender_must_push(monkeypatch):
    real.need_open_mpi()
    for name, value in NO_SINGLE_COPY.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("then", ["", "self._agent.meet(2)"], ids=["command", "answer"])
def test_a_rank_that_waits_for_the_coordinator(then, tmp_path):
    (tmp_path / "owing.py").write_text(OWE + PLUGIN.format(then=then))
    line = "run --backend mpi --ranks 2 --algo vendor --sizes 1K -n 1 -w 0 --plugin owing.py"
    done = start(*line.split(), "--csv", "-", cwd=tmp_path)
    assert [row["status"] for row in done.rows] == ["ok"], done.err


@pytest.mark.parametrize("between", ["owe()", FINALIZE], ids=["owes", "has finalized"])
def test_a_rank_that_waits_on_shared_memory_calls_mpi_while_it_may(between, tmp_path):
    before = [*real.mpirun(2, "--mca", "btl", "^tcp"), sys.executable]
    done = start("-c", OWE + PROGRAM.format(between=between), cwd=tmp_path, before=before)
    assert done.code == 0, done.err
