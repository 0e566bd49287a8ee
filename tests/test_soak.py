"""`--duration`"""

import csv
import os
import signal
import time
from types import SimpleNamespace

import numpy as np
import pytest
import real

from allreduce_bench.bench.measure.coordinator import Timing
from allreduce_bench.bench.measure.soak import STALLS, SoakSeries, Terms
from allreduce_bench.bench.measure.worker import Worker
from allreduce_bench.bench.results.details import moment
from allreduce_bench.bench.results.row import Row
from allreduce_bench.bench.results.tally import Histogram

LINE = "--ranks 2 --sizes 4K --out out"


def table(path):
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def begin(line, folder, before=lambda: None):
    """A soak that outlasts its test on any machine, once its first interval is on disk."""

    def patch():
        Terms.interval_of = lambda _: 0.5
        before()

    running = real.begin(f"{LINE} --duration 3m {line}", folder, before=patch)
    real.until(lambda: len(table(folder / "out/soak.csv")) >= 2)
    real.until(lambda: table(folder / "out/results.csv"))
    return running


def test_a_frozen_rank_is_named_with_the_clock(tmp_path, arb):
    def found():
        stalls = table(tmp_path / "out/stalls.csv")
        return [
            stall
            for stall in stalls
            if float(stall["time_us"]) > 0.8e6 and stall["late"] == "rank 1"
            if stopped - 1 < moment(stall["clock"]).timestamp() < resumed
        ]

    running = begin("", tmp_path)
    worker = real.processes_in(tmp_path)[-1]
    real.freeze(worker)
    stopped = time.time()
    time.sleep(1)  # how long the stall lasts, at least
    resumed = time.time()
    os.kill(worker, signal.SIGCONT)
    try:
        real.until(found)
        real.until(
            lambda: all(int(r["samples"]) >= 12 for r in table(tmp_path / "out/results.csv"))
        )
    finally:
        os.kill(running.pid, signal.SIGTERM)
        done = running.finish()
    assert "ring at 4K" in done.err, done.err
    assert all(words in done.out for words in ("drift", "worst", "Worst stalls")), done.out
    assert [row["status"] for row in table(tmp_path / "out/results.csv")] == ["ok"] * 2

    report = arb("report", "out", "--plot", "soak.svg")
    assert "rank 1" in report.out and "clock, from" in (tmp_path / "soak.svg").read_text()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_keeps_what_there_is_and_resume_adds_to_it(number, tmp_path, arb):
    running = begin("", tmp_path)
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
    def spoil_when_told():
        timed = Worker.time

        def spoiled(self, command):
            times = timed(self, command)
            if command.number and (tmp_path / "spoil").exists():
                self.workspaces[0].result.zero()
            return times

        Worker.time = spoiled

    def statuses():
        return [row["status"] for row in table(tmp_path / "out/results.csv")]

    running = begin("--mode stream", tmp_path, spoil_when_told)
    try:
        assert statuses() == ["ok", "ok"]
        (tmp_path / "spoil").touch()
        real.until(lambda: sorted(statuses()) == ["ok", "wrong"])
    finally:
        os.kill(running.pid, signal.SIGTERM)
        running.finish()


def test_a_soak_that_had_no_time_says_so(tmp_path):
    def slow_start():
        """Each case's validation and first turn outlast the soak on any machine."""
        timed = Worker.time
        Worker.time = lambda self, command: (time.sleep(0.3), timed(self, command))[1]

    done = real.run(f"{LINE} --duration 1s", tmp_path, before=slow_start)
    assert done.code == 0, done.err
    assert [row["samples"] for row in done.rows] == ["1", "1"]
    assert all("longer --duration" in row["note"] for row in done.rows)
    assert all("of 1 sample:" in row["note"] for row in done.rows)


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
    series = SoakSeries(0, SimpleNamespace(all_wait_for_all=True), room=2000, random=random)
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


@pytest.mark.parametrize(
    ("samples", "note"),
    [
        (298, "of 298 samples: worst 9.00 ms"),
        (299, "of 299 samples: p99 5.00 µs, worst 9.00 ms"),
        (2990, "of 2,990 samples: p99 5.00 µs, p99.9 5.00 µs, worst 9.00 ms"),
    ],
)
def test_the_note_has_the_tails_that_the_samples_can_bound(samples, note):
    tally = Histogram()
    tally.add(np.array([5.0] * (samples - 1) + [9000]))
    assert tally.onto(Row()).note == note


def test_samples_before_a_recovery_leave_room_for_those_after_it():
    series, timing = (
        SoakSeries(0, None, room=200),
        Timing(np.ones((1, 1)), 1, 0, False, (), ((0, 0),)),
    )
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
