"""`--duration`"""

import csv
import os
import signal
import time
from types import SimpleNamespace

import numpy as np
import pytest
import real

from allreduce_bench.measure.coordinator import Timing
from allreduce_bench.measure.soak import STALLS, Soaked
from allreduce_bench.measure.worker import Worker
from allreduce_bench.results.details import moment

LINE = "--ranks 2 --sizes 4K --out out"


def table(path):
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def begin(line, folder, intervals=1):
    running = real.begin(f"{LINE} {line}", folder)
    real.until(lambda: len(table(folder / "out/soak.csv")) >= 2 * intervals)
    real.until(lambda: table(folder / "out/results.csv"))
    return running


def test_a_frozen_rank_is_named_with_the_clock(tmp_path, arb):
    running = begin("--duration 6s", tmp_path)
    worker = real.processes_in(tmp_path)[-1]
    os.kill(worker, signal.SIGSTOP)
    stopped = time.time()
    time.sleep(0.7)
    os.kill(worker, signal.SIGCONT)
    done = running.finish()
    assert done.code == 0 and "ring at 4K" in done.err, done.err
    assert all(words in done.out for words in ("drift", "p99", "Worst stalls"))
    worst = max(table(tmp_path / "out/stalls.csv"), key=lambda stall: float(stall["time_us"]))
    assert float(worst["time_us"]) > 0.5e6 and worst["late"] == "rank 1"
    assert abs(moment(worst["clock"]).timestamp() - stopped) < 0.5
    assert [row["status"] for row in table(tmp_path / "out/results.csv")] == ["ok"] * 2

    report = arb("report", "out", "--plot", "soak.svg")
    assert "rank 1" in report.out and "clock, from" in (tmp_path / "soak.svg").read_text()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_keeps_what_there_is_and_resume_adds_to_it(number, tmp_path, arb):
    running = begin("--duration 20s", tmp_path)
    os.kill(running.pid, number)
    assert running.finish().code == (-9 if number == signal.SIGKILL else 143)
    rows = arb("report", "out", "--csv", "-").rows
    assert [(row["algo"], row["status"]) for row in rows] == [("vendor", "ok"), ("ring", "ok")]
    assert all("the soak" in row["note"] and row["time_us"] for row in rows)
    assert {line["case"] for line in table(tmp_path / "out/samples.csv")} == {"0", "1"}
    real.until(lambda: not real.processes_in(tmp_path))

    again = real.run("--resume out --duration 1s", tmp_path)
    assert ["the soak" in row["note"] for row in again.rows] == [True, True, False, False]
    assert {line["case"] for line in table(tmp_path / "out/soak.csv")} == {*"0123"}
    assert len(real.run("--resume out", tmp_path).rows) == 4


def test_it_validates_throughout(tmp_path):
    def spoil_for_a_while():
        timed, began = Worker.time, []

        def spoiled(self, command):
            times = timed(self, command)
            began.append(began[0] if began else time.monotonic())
            if command.number and 0.5 < time.monotonic() - began[0] < 2:
                self.workspaces[0].result.zero()
            return times

        Worker.time = spoiled

    done = real.run(f"{LINE} --duration 5s --mode stream", tmp_path, before=spoil_for_a_while)
    assert [row["status"] for row in done.rows] == ["ok", "wrong"]


def test_it_goes_on_after_a_death(tmp_path):
    done = real.run(
        "--ranks 3 --sizes 4K --algo vendor --duration 3s --fault kill:rank=2 --out out", tmp_path
    )
    assert [(row["status"], row["survivors"]) for row in done.rows] == [("recovered", "2")], (
        done.err
    )
    stalls = table(tmp_path / "out/stalls.csv")
    assert ("recovery", "rank 2") in [(stall["during"], stall["late"]) for stall in stalls]


def test_thinning_keeps_the_stalls_and_the_median():
    """The first sample of each turn is slow, and so is the second half of the run."""
    random, every = np.random.default_rng(0), []
    series = Soaked(0, SimpleNamespace(), room=2000, random=random)
    for turn in range(1000):
        seconds = random.lognormal(0, 0.2, (256, 1)) * [1e-5, 0.9e-5] * (1 + turn // 500 * 0.5)
        seconds[0] *= 1.5
        if turn == 123:
            seconds[45] = 1e-5, 0.5
        series.add(Timing(seconds, 0.01, 0, False, (), ((0, 0), (0, 0))), [0, 1], 0.01, False)
        every += seconds.max(axis=1).tolist()
    assert 900 < len(series.recent) <= 2000 and len(series.stalls) <= STALLS
    assert np.median(series.recent.max(axis=1)) == pytest.approx(np.median(every), rel=0.03)
    assert len(series.whole) == len(every)
    assert series.whole.tail(3) == pytest.approx(np.quantile(every, 0.999) * 1e6, rel=0.005)
    stall, block = series.stalls[0]
    assert (stall.time_us, stall.late, block.numbers[0]) == (5e5, "rank 0", 123 * 256 + 45)


def test_samples_before_a_recovery_leave_room_for_those_after_it():
    series, timing = Soaked(0, None, room=200), Timing(np.ones((1, 1)), 1, 0, False, (), ((0, 0),))
    for turn in range(1000):
        series.add(timing, [0], 1, struck=turn % 200 == 199 and turn < 900)
    assert 50 < len(series.recent) <= 200 and len(series.blocks) <= 301


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--duration 20", "give a unit"),
        ("--duration 1h -n 5", "keep one"),
        ("--duration 99d", "limits"),
    ],
)
def test_refusals(line, words, arb):
    done = arb("run", *line.split())
    assert done.code == 2 and words in done.err
