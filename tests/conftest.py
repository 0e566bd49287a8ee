import csv
import io
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from children import end_unfinished, started
from hypothesis import HealthCheck, settings

from allreduce_bench.cli import invoke
from allreduce_bench.collectives import ALLGATHER, ALLREDUCE, REDUCE_SCATTER

os.environ["OMP_NUM_THREADS"] = "1"  # as `arb` sets it; tests fork this process

ROOT = Path(__file__).resolve().parent.parent
HALVES_AND_WHOLE = (ALLREDUCE, REDUCE_SCATTER, ALLGATHER)
THREE = "--collective allreduce,reduce_scatter,allgather"
ARB = [sys.executable, "-m", "allreduce_bench"]
CLOCKED = ("test_fabric", "test_faults", "test_latency", "test_lost", "test_probe", "test_run")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    starts_ranks = re.compile(r"^(from|import) (real|ranks|subprocess)\b|\bstart\(", re.MULTILINE)
    files = {
        path for path in {item.path for item in items} if starts_ranks.search(path.read_text())
    }
    for item in items:
        if item.path in files:
            item.add_marker("processes")
        if item.path.stem in CLOCKED and not item.get_closest_marker("slow"):
            item.add_marker("clocked")
        if item.path.parent.name == "cluster":
            item.add_marker("cluster")
            item.add_marker("slow")
        elif item.path.stem >= "test_s":
            item.add_marker("tail")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """The test cluster is asked for by name, so a test of it that cannot run has failed."""
    report = yield
    if report.skipped and item.path.parent.name == "cluster":
        report.outcome, report.longrepr = "failed", str(report.longrepr)
    return report


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def rows(self):
        """The rows that `--csv -` printed."""
        return list(csv.DictReader(io.StringIO(self.out)))


def start(*arguments, cwd, before=ARB, env=None, timeout=200):
    """Run `arb` as a process of its own, as commands that start ranks need."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with started([*before, *arguments], cwd=cwd, env=env, **pipes) as process:
        out, err = process.communicate(timeout=timeout)
    return Outcome(process.returncode, out, err)


@pytest.fixture(autouse=True)
def no_fork_outlives_its_test():
    yield
    end_unfinished()


@pytest.fixture
def arb(capsys, tmp_path, monkeypatch):
    """Run a command that starts no ranks, in this process and in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")

    def run(*arguments):
        code = invoke([str(argument) for argument in arguments])
        return Outcome(code, *capsys.readouterr())

    return run


@pytest.fixture
def cluster():
    from benchmarks.slurm import Cluster  # which only pytest has on its path

    with Cluster() as hosts:
        yield hosts


@pytest.fixture
def samples():
    """Other tools' real files. They belong to others, so they live outside the repository."""
    folder = ROOT.parent / "shared" / "samples"
    if not folder.is_dir():
        pytest.skip("the sample files are not beside this checkout")
    return folder
