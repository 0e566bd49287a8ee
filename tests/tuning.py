"""Helpers for the tests of the libraries' own algorithms."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

from conftest import ROOT

from allreduce_bench.bench.cluster import mpi

WITNESS = ROOT / "tests/witness.py"


def witnessed(folder, kind="sum"):
    """By algorithm and size."""
    lines = map(json.loads, (folder / "witness.jsonl").read_text().splitlines())
    return {(name, size): value for each, name, size, value in lines if each == kind}


def checksums(ranks, sizes, before=":", python=sys.executable):
    """Of an unrelated program, by rank count and size, in a shell that first runs `before`."""
    prefix = Path(python).parent.parent
    lenient = "OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_btl=^tcp"
    lenient += " PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe I_MPI_FABRICS=shm"
    launcher = mpi.launcher() if python == sys.executable else prefix / "bin/mpiexec"
    words = [launcher, "-n", ranks, python, ROOT / "tests/checksums.py", *sizes]
    paths = f"PATH={prefix}/bin:$PATH LD_LIBRARY_PATH={prefix}/lib"
    line = f"{before} && {lenient} {paths} {shlex.join(map(str, words))}"
    out = subprocess.check_output(["bash", "-c", line], cwd="/", text=True, timeout=100)
    return {tuple(map(int, key.split())): value for key, value in json.loads(out).items()}
