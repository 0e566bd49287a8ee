"""`--algo vendor:algo=…`: the library's own algorithms as cases."""

import os

import pytest
import real
from conftest import ARB, start
from tuning import WITNESS, witnessed

QUICK = f"--backend mpi -n 2 -w 0 --seed 2 --plugin {WITNESS}"
NAMES = ["basic_linear", "nonoverlapping", "recursive_doubling", "ring", "rabenseifner"]


@pytest.fixture(autouse=True)
def _open_mpi():
    real.need_open_mpi()


def test_each_row_ran_what_its_plan_says(tmp_path):
    real.need_fabric()
    size = 6 << 14
    algo = "vendor:algo=all,vendor:algo=segmented_ring,segment=4K"
    line = f"{QUICK} --ranks 6 --topo ring --emulate 1gbit --sizes 12,{size} --algo {algo}"
    done = real.run(line, tmp_path)
    assert {row["status"] for row in done.rows} == {"ok"}, done.err
    plans = {
        (row["algo"].removeprefix("vendor:algo="), row["bytes"]): row["plan"] for row in done.rows
    }
    sums, links = witnessed(tmp_path), witnessed(tmp_path, "links")

    assert len({sums[name, size] for name in ("basic_linear", "recursive_doubling", "ring")}) == 3
    loads = {tuple(round(4 * count / size) for count in links[name, size]) for name in NAMES}
    assert len(loads) == len(NAMES)
    for name, at, instead in [
        ("ring", 12, "recursive_doubling"),
        ("segmented_ring", 12, "recursive_doubling"),
        ("rabenseifner", 12, "basic_linear"),
        ("segmented_ring", size, "ring"),
    ]:
        assert plans[name, str(at)] == f"{instead} (fallen back from {name})"
        assert sums[name, at] == sums[instead, at]
    assert sums["recursive_doubling", 12] != sums["basic_linear", 12]
    assert (
        sum(links["segmented_ring,segment=4K", size]) > sum(links["ring", size]) + 4000
    )  # headers

    busy = [count for count in links["ring", size] if count > size / 2]
    assert busy == pytest.approx([2 * 5 / 6 * size] * 6, rel=0.1)
    assert max(links["basic_linear", size]) > 2 * size

    (tmp_path / "witness.jsonl").unlink()
    real.run(
        f"{QUICK} --ranks 6 --topo ring --emulate 1gbit --sizes {size} --algo vendor", tmp_path
    )
    assert witnessed(tmp_path)["default", size] == sums["default", size]


def test_one_that_crashes_hangs_or_is_wrong_costs_one_row(tmp_path):
    env = {"BREAK": "ring=crash,rabenseifner=hang,basic_linear=wrong"}
    line = f"{QUICK} --ranks 2 --sizes 4K,1K --algo vendor:algo=all,ring --timeout 1s"
    done = real.run(line, tmp_path, env=env)
    bad = {(r["algo"], r["bytes"]): r["status"] for r in done.rows if r["status"] != "ok"}
    assert (done.code, len(done.rows)) == (1, 16), done.err
    assert bad == {
        ("vendor:algo=ring", "4096"): "failed",
        ("vendor:algo=rabenseifner", "4096"): "failed",
        ("vendor:algo=basic_linear", "4096"): "wrong",
    }
    assert not real.processes_in(tmp_path)


def test_under_a_launcher_the_sweep_resumes_past_a_crash(tmp_path):
    how = {
        "cwd": tmp_path,
        "before": real.mpirun(2) + ARB,
        "env": os.environ | {"BREAK": "ring=crash"},
    }
    first = start(
        "run", *QUICK.split(), "--sizes", "4K", "--algo", "vendor:algo=all", "--out", "out", **how
    )
    assert first.code and "--resume out" in first.err, first.err
    done = start("run", "--resume", "out", "--csv", "-", **how)
    assert [row["algo"] for row in done.rows if row["status"] != "ok"] == ["vendor:algo=ring"]
    assert len(done.rows) == 7


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--backend mpi --algo vendor:algo=nope", "recursive_doubling"),
        ("--backend mpi --algo vendor:algo=ring,segment=1K", "segment"),
        ("--backend mpi --algo vendor:algo=segmented_ring,segment=4G", "segment"),
        ("--backend mpi --algo vendor:segment=1K", "names no algorithm"),
        ("--backend gloo --algo vendor:algo=ring", "only one algorithm"),
    ],
)
def test_refusals(line, words, arb):
    done = arb("run", "--ranks", 2, *line.split())
    assert done.code == 2 and words in done.err


def test_the_list_is_the_loaded_library_s(arb):
    out = arb("list", "--backend", "mpi").out
    assert "Open MPI" in out and all(name in out for name in NAMES)
