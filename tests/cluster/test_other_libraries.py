"""MPICH and Intel MPI, each in an environment of its own."""

import os
from pathlib import Path

import conformance
import pytest
from benchmarks.peers import environment
from conftest import start
from test_backends import digests_on
from tuning import WITNESS

LIBRARIES = ["MPICH", "Intel MPI"]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return digests_on("gloo", tmp_path_factory.mktemp("gloo"))


@pytest.mark.parametrize("library", LIBRARIES)
def test_it_conforms_and_gives_the_same_bits_as_gloo(library, reference, cluster):
    path = f"PATH={environment(library)}/bin:$PATH I_MPI_FABRICS=shm"
    line = f"{path} mpiexec -n {conformance.RANKS} python {conformance.__file__} ."
    job = cluster.begin(line, "n1")
    assert job.wait(200) == 0, job.output
    assert conformance.FolderStore(cluster.work).get(["digests 0"]) == [reference]


@pytest.mark.parametrize("library", LIBRARIES)
def test_its_mpiexec_runs_a_sweep_across_hosts(library, cluster):
    prefix = environment(library)
    path = f"PATH={prefix}/bin:$PATH FI_PROVIDER_PATH={prefix}/lib/libfabric"
    cluster.run(
        f"{path} salloc -N2 mpiexec python -m allreduce_bench run --sizes 1K -n 3 --out out"
    )
    rows = cluster.rows()
    assert [(row["status"], row["hosts"]) for row in rows] == [("ok", "2")] * 2
    assert rows[0]["library"].startswith(library)


def test_mpich_leaves_no_file_when_a_rank_crashes(tmp_path):
    before, python = {*Path("/dev/shm").glob("mpich*")}, environment("MPICH") / "bin/python"
    line = f"run --backend mpi --ranks 2 --sizes 4K -n 1 --algo vendor:algo=ring --plugin {WITNESS}"
    how = {"before": [python, "-m", "allreduce_bench"], "env": os.environ | {"BREAK": "ring=crash"}}
    shown = start(*line.split(), cwd=tmp_path, **how).out
    assert "crashed or hung" in " ".join(shown.split())
    assert {*Path("/dev/shm").glob("mpich*")} <= before
