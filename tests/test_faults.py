"""Faults on real ranks. Each test asserts that the fault struck and that it was noticed."""

import gc
import itertools
import os
import signal
import sys
import threading
import time

import pytest
from conftest import ROOT
from quiet_links import make_up_pair_timings
from real import by_algo, need_fabric, need_open_mpi, processes_in, run, until

from allreduce_bench.bench.measure import pairs
from allreduce_bench.bench.measure.recovery import Recovery
from allreduce_bench.bench.measure.redundant import _Copy
from allreduce_bench.bench.measure.worker import Worker

UNEVEN = ROOT / "tests/data/uneven_k5.toml"
COMMON = "--sizes 64K --timeout 1s -w 2"
CUBE = f"--topo hypercube --algo hring {COMMON}"


def outcomes(done, *columns):
    assert done.rows, done.err
    return {tuple(row[column] for column in ("status", *columns)) for row in done.rows}


@pytest.mark.parametrize(
    ("how", "fault", "culprit", "survivors"),
    [
        ("--ranks 4", "kill:rank=0,at=0", "rank 0", "3"),
        ("--ranks 4", "hang:rank=2,at=1", "rank 2", "3"),
        (
            "--ranks 4 --transport shm",
            "kill:rank=1,at=0 --fault hang:rank=3,at=2",
            "rank 1, rank 3",
            "2",
        ),
        ("--ranks 4 --backend mpi", "kill:rank=0,at=1", "rank 0", "3"),
        ("--ranks 3 --backend mpi --transport shm", "hang:rank=1,at=1", "rank 1", "2"),
        (CUBE, "cut:link=0-1,at=1", "link 0-1", "8"),
        (f"{CUBE} --ranks 4 --sizes 2M", "cut:link=0-1,at=0", "link 0-1", "4"),  # in mid-message
        (CUBE, "cut:link=4-6,at=1 --fault kill:rank=3,at=1", "rank 3, link 4-6", "7"),
        (f"{CUBE} --backend mpi --ranks 4", "cut:link=0-1,at=1", "link 0-1", "4"),
    ],
)
def test_real_faults_are_named_and_survived(how, fault, culprit, survivors, tmp_path):
    if "hypercube" in how:
        need_fabric()
    if "mpi" in how:
        need_open_mpi()
    done = run(f"{COMMON} {how} -n 5 --fault {fault}", tmp_path)
    assert outcomes(done, "injection", "culprit", "survivors") == {
        ("recovered", "real", culprit, survivors)
    }
    for column in ("detect_ms", "recover_ms", "healthy_us", "time_us"):
        assert all(float(row[column]) > 0 for row in done.rows)
    assert done.code == 0 and not processes_in(tmp_path)


def test_copies_mask_a_cut_with_no_timeout(tmp_path):
    need_fabric()
    line = "--topo hypercube:dim=4 --algo hring:copies=2 --sizes 16K -n 6 -w 0 --timeout 5s"
    row = by_algo(run(f"{line} --fault cut:link=0-1,at=1", tmp_path))["hring:copies=2"]
    assert (row["status"], row["culprit"], row["recover_ms"]) == ("masked", "link 0-1", "")


def test_a_machine_that_gets_busy_during_a_case_makes_no_link_slow(tmp_path):
    def wait_for_cores():
        waits = itertools.chain([0], itertools.repeat(0.006))

        def delayed(coordinator, planned, size, *arguments, **options):
            return dict.fromkeys(itertools.chain(*planned), 2 * size / 12.5e6 + next(waits))

        pairs.time_pairs = delayed

    need_fabric()
    done = run(f"{CUBE} --ranks 4 -n 3 --recover", tmp_path, before=wait_for_cores)
    assert outcomes(done, "culprit") == {("ok", "")}


def test_a_freeze_after_the_last_call_is_named_once_and_survived(tmp_path):
    def freeze_then_conclude():
        conclude = Recovery.conclude

        def patched(self, series, busy):
            if series.case.row.algo == "ring" and 1 in self.coordinator.nodes:
                os.kill(self.coordinator.pids[1], signal.SIGSTOP)
            conclude(self, series, busy)

        Recovery.conclude = patched

    done = run(f"{COMMON} --ranks 3 -n 3 --recover", tmp_path, before=freeze_then_conclude)
    row = by_algo(done)["ring"]
    assert (row["status"], row["culprit"], row["survivors"]) == ("recovered", "rank 1", "2")
    assert "is frozen" in row["note"] and "no new culprit" not in row["note"]


def test_a_slow_link_is_named(tmp_path):
    need_fabric()
    done = run(f"{CUBE} --ranks 4 -n 5 --fault slow:link=0-1,factor=20,at=1 --no-replan", tmp_path)
    assert outcomes(done, "culprit") == {("ok", "link 0-1")}
    assert all(float(row["time_us"]) > float(row["healthy_us"]) for row in done.rows)


@pytest.mark.parametrize(("factor", "culprit"), [(1.3, ""), (2, "link 0-1")])
def test_a_link_is_slow_from_one_and_a_half_times_its_healthy_time(factor, culprit, tmp_path):
    need_fabric()
    line = f"--algo vendor --topo ring --ranks 4 {COMMON} -n 2"
    fault = f"--fault slow:link=0-1,factor={factor},at=0"
    done = run(f"{line} {fault}", tmp_path, before=make_up_pair_timings)
    assert outcomes(done, "injection", "culprit") == {("ok", "real", culprit)}


def test_a_late_rank_is_blamed_though_the_others_show_the_long_times(tmp_path):
    done = run(f"{COMMON} --ranks 3 -n 9 --fault delay:rank=1,time=100ms,at=2", tmp_path)
    assert outcomes(done, "culprit", "injection") == {("ok", "rank 1", "wrapped")}
    assert all(float(row["time_us"]) > 50e3 for row in done.rows)


def test_corruption_is_wrong_and_the_note_says_where(tmp_path):
    done = run(f"{COMMON} --ranks 3 --fault corrupt:rank=1,at=1", tmp_path)
    assert done.code == 1 and outcomes(done, "culprit", "speedup") == {("wrong", "rank 1", "")}
    assert all("on rank 1, element" in row["note"] for row in done.rows)


def test_a_partition_fails_and_names_its_parts(tmp_path):
    cuts = "--fault cut:link=0-1,at=0 --fault cut:link=2-3,at=0"
    done = run(f"{COMMON} --topo ring --ranks 4 --no-emulate {cuts}", tmp_path)
    vendor, ring = done.rows
    assert done.code == 1 and vendor["status"] == "unsupported"
    assert (ring["status"], ring["injection"]) == ("failed", "wrapped")
    assert "partitioned: 0,3 | 1,2" in ring["note"]


def test_a_link_that_the_algorithm_does_not_use(tmp_path):
    row = by_algo(run(f"{COMMON} --ranks 4 -n 3 --fault cut:link=0-2,at=1", tmp_path))["ring"]
    assert row["status"] == "ok" and "ring does not use link 0-2" in row["note"]


def test_a_fault_that_never_strikes_is_a_failure(tmp_path):
    done = run(f"{COMMON} --ranks 2 -n 3 --fault kill:rank=1,at=3", tmp_path)
    assert done.code == 1 and outcomes(done, "survivors") == {("failed", "2")}
    assert "never applied" in done.rows[0]["note"]


def test_recover_survives_a_death_that_nobody_injected(tmp_path):
    def die_after_some_turns():
        turns, timed = itertools.count(), Worker.time

        def time_or_die(self, command):
            if self._backend.members.node == 2 and next(turns) == 8:
                os.kill(os.getpid(), signal.SIGKILL)
            return timed(self, command)

        Worker.time = time_or_die

    line = "--ranks 3 --algo vendor --sizes 4K -n 20 --recover"
    done = run(line, tmp_path, before=die_after_some_turns)
    assert outcomes(done, "culprit", "injection") == {("recovered", "rank 2", "")}


def test_a_rank_that_is_too_busy_to_answer_when_another_dies_is_not_called_frozen(tmp_path):
    busy = tmp_path / "busy"

    def one_computes_while_another_dies():
        turns, timed = itertools.count(), Worker.time

        def disturbed(self, command):
            node, is_due = self._backend.members.node, next(turns) == 8
            if is_due and node == 1:
                usual, end = sys.getswitchinterval(), time.monotonic() + 2
                sys.setswitchinterval(60)  # so the thread that answers cannot run
                busy.touch()
                while time.monotonic() < end:
                    pass
                sys.setswitchinterval(usual)
            elif is_due and node == 2:
                until(busy.exists)
                os.kill(os.getpid(), signal.SIGKILL)
            return timed(self, command)

        Worker.time = disturbed

    line = "--ranks 4 --algo vendor --sizes 4K -n 20 --recover"
    done = run(line, tmp_path, before=one_computes_while_another_dies)
    assert outcomes(done, "culprit", "survivors") == {("recovered", "rank 2", "3")}


def test_a_forked_ranks_garbage_collector_does_not_scan_its_parents_objects(tmp_path):
    """With many such objects, the ranks' scans outlast the timeout, and no rank answers."""

    def report_what_is_scanned():
        inherited, compiled = [], Worker.compile

        def reporting(self, command):
            own, scanned = [], set(map(id, gc.get_objects()))
            report = tmp_path / f"scanned{self._backend.members.node}"
            report.write_text(f"own {id(own) in scanned}, inherited {id(inherited) in scanned}")
            return compiled(self, command)

        Worker.compile = reporting

    run("--ranks 2 --algo vendor --sizes 4K -n 2", tmp_path, before=report_what_is_scanned)
    reports = [file.read_text() for file in tmp_path.glob("scanned?")]
    assert reports == ["own True, inherited False"] * 2


@pytest.mark.parametrize("how", ["", "--backend mpi"])
def test_a_corruption_whose_call_breaks_strikes_the_repeated_call(how, tmp_path):
    if how:
        need_open_mpi()
    faults = "--fault corrupt:rank=1 --fault kill:rank=2"
    done = run(f"--algo ring --ranks 4 --sizes 16K -n 10 {faults} {how}", tmp_path)
    assert done.code == 1 and len(done.rows) == 2
    assert outcomes(done, "culprit", "survivors") == {("wrong", "rank 1, rank 2", "3")}


def test_a_corruption_is_caught_where_ranks_may_round_differently(tmp_path):
    line = f"--algo hring:copies=2 --topo {UNEVEN} --no-emulate -d bfloat16 --sizes 1K -n 3"
    done = run(f"{line} --fault corrupt:rank=1,at=1", tmp_path)
    assert outcomes(done, "culprit") == {("wrong", "rank 1")}


def test_a_fault_whose_victim_is_dead_goes_unstruck_and_the_row_says_so(tmp_path):
    faults = "--fault kill:rank=1,at=0 --fault cut:link=0-1,at=2"
    done = run(f"{COMMON} --ranks 4 -n 4 {faults}", tmp_path)
    row = by_algo(done)["ring"]
    assert (done.code, row["status"], row["culprit"]) == (0, "recovered", "rank 1")
    assert "cut:link=0-1,at=2 was not injected, because its target was already dead" in row["note"]


@pytest.mark.parametrize(
    ("faults", "outcome"),
    [
        ("slow:link=0-1,factor=4 --fault delay:rank=2,time=200ms", ("ok", "rank 2, link 0-1")),
        ("slow:link=0-1,factor=4 --fault kill:rank=2", ("recovered", "rank 2, link 0-1")),
    ],
)
def test_faults_that_act_together_are_all_named(faults, outcome, tmp_path):
    need_fabric()
    line = f"--algo ring --topo ring --ranks 4 --sizes 64K -n 8 --no-replan --fault {faults}"
    done = run(line, tmp_path, before=make_up_pair_timings)
    assert outcomes(done, "culprit") == {outcome}


def test_a_link_between_two_helpers_is_struck_for_vendor_too(tmp_path):
    need_fabric()
    line = "--algo switch --topo switch:radix=2 --ranks 4 --sizes 16K -n 4 --no-replan"
    done = run(f"{line} --fault slow:link=4-6,factor=4", tmp_path, before=make_up_pair_timings)
    assert [(row["status"], row["culprit"]) for row in done.rows] == [("ok", "link 4-6")] * 2


def test_two_late_ranks_are_both_named(tmp_path):
    faults = "--fault delay:rank=1,time=200ms,at=1 --fault delay:rank=3,time=200ms,at=1"
    done = run(f"{COMMON} --algo vendor --ranks 5 -n 4 {faults}", tmp_path)
    assert outcomes(done, "culprit") == {("ok", "rank 1, rank 3")}


def test_a_healthy_run_blames_nothing(tmp_path):
    done = run("--algo ring,tree --ranks 4 --sizes 8,1K,64K -n 8 --recover", tmp_path)
    assert outcomes(done, "culprit", "healthy_us") == {("ok", "", "")}


def test_a_copy_that_is_dropped_is_in_the_note(tmp_path):
    def hold_up_second_copy():
        made, start = [], _Copy.__init__

        def slowly(self, collective, changed):
            start(self, collective, changed)
            made.append(self)
            if len(made) % 2 == 0:
                collective.buffer.copy_from = lambda _: threading.Event().wait()

        _Copy.__init__ = slowly

    line = f"--algo hring:copies=2 --topo {UNEVEN} --no-emulate --sizes 1K -n 6 --timeout 1s"
    row = by_algo(run(f"{line} --recover", tmp_path, before=hold_up_second_copy))["hring:copies=2"]
    assert row["status"] == "ok" and "a copy fell behind" in row["note"]
