"""A backend, a fault and a collective are each added by one file."""

import os
import shutil

import pytest
from conftest import ROOT, start

TOYS = ROOT / "tests/data/toys"
MIRRORS = """
from allreduce_bench import algorithm, copy

@algorithm(collectives=["mirror"])
def across(group, context):
    yield [copy(group.input(0, group.count), to=group[::-1].output(0, group.count))]

@algorithm(collectives=["mirror"])
def stays(group, context):
    yield [copy(group.input(0, group.count), to=group.output(0, group.count))]
"""


@pytest.fixture
def arb(tmp_path):
    """A copy of the package with the three files dropped in."""
    package = shutil.copytree(ROOT / "allreduce_bench", tmp_path / "allreduce_bench")
    shutil.copy(TOYS / "mailbox.py", package / "bench/backends")
    shutil.copy(TOYS / "forget.py", package / "bench/faults/kinds")
    shutil.copy(TOYS / "mirror.py", package / "collectives")
    env = os.environ | {"PYTHONPATH": str(tmp_path), "MAILBOX_COLOUR": "red"}

    def run(line):
        shutil.rmtree(tmp_path / "mail", ignore_errors=True)
        (tmp_path / "mail").mkdir()
        return start(*line.split(), cwd=tmp_path, env=env)

    return run


def test_a_toy_backend_runs_schedules_on_both_transports(arb):
    line = "--backend mailbox --algo ring,tree --ranks 3 --sizes 1K -n 2 --transport p2p,shm"
    done = arb(f"run {line} --csv -")
    assert [row["status"] for row in done.rows] == ["unsupported", "ok", "ok"] * 2, done.err
    assert {(row["library"], row["tuning"]) for row in done.rows} == {
        ("Mailbox 1.0", "MAILBOX_COLOUR=red")
    }
    assert "mailbox" in arb("run --help").out
    assert "mailbox does not take --device cuda" in arb("run --backend mailbox --device cuda").err


def test_a_toy_backend_recovers(arb):
    done = arb("run --backend mailbox --ranks 3 --sizes 1K -n 3 --fault kill:rank=1 --csv -")
    assert [done.rows[1][c] for c in ("status", "culprit")] == ["recovered", "rank 1"], done.err


def test_a_toy_fault_is_listed_and_strikes(arb):
    assert "A rank forgets the start" in arb("list").out
    done = arb("run --ranks 3 --sizes 1K -n 3 --fault forget:rank=2,elements=5,at=1 --csv -")
    assert {(row["status"], row["culprit"], row["fault"]) for row in done.rows} == {
        ("wrong", "rank 2", "forget:rank=2,elements=5,at=1")
    }, done.err
    assert all("5 wrong in all" in row["note"] for row in done.rows)


def test_a_toy_collective_is_proved_simulated_run_and_validated(arb, tmp_path):
    (tmp_path / "mine.py").write_text(MIRRORS)
    line = "--collective mirror --plugin mine.py --algo across,stays --ranks 3 --sizes 1200"
    statuses = {}
    for command in ("sim", "run -n 2 --transport p2p,shm"):
        done = arb(f"{command} {line} --csv -")
        assert done.rows, done.err
        statuses |= {(row["algo"], row["transport"]): row["status"] for row in done.rows}
        across = [row for row in done.rows if row["algo"] == "across"]
        assert all(float(row["bound_us"] or 1) > 0 and row["busbw_gbs"] for row in across)
    assert {status for (algo, _), status in statuses.items() if algo == "across"} == {"ok"}
    assert {status for (algo, _), status in statuses.items() if algo == "stays"} == {"wrong"}
    assert ("across", "shm") in statuses and statuses["vendor", "p2p"] == "unsupported"
    spoiled = arb(f"run -n 2 {line.replace(',stays', '')} --fault corrupt:rank=0 --csv -")
    assert spoiled.rows[-1]["status"] == "wrong", spoiled.err
