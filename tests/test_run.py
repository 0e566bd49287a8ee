"""`arb run` on ranks that it starts itself."""

import csv
import itertools
import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest
from children import started
from real import begin, by_algo, need_mpi, need_open_mpi, processes_in, run, until

from allreduce_bench.bench.cluster.mpi import SEGMENT_FOLDER
from allreduce_bench.bench.measure.coordinator import Coordinator, Timing
from allreduce_bench.bench.measure.series import Series
from allreduce_bench.bench.results.row import COLUMNS
from allreduce_bench.errors import Unsupported
from allreduce_bench.runtime.binder import Binder
from allreduce_bench.runtime.communicator import Queued
from allreduce_bench.runtime.native import binding

AWKWARD = "0,4,12,16,20,24,508,516,40028"  # 0, 1, p-1, p, p+1, 127, 129 and 10,007 elements


def read(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def statuses(done):
    assert done.code == 0, done.err
    return {row["status"] for row in done.rows}


@pytest.mark.parametrize(
    "how",
    [
        "--backend gloo --ranks 5",
        "--backend mpi --ranks 7 --topo switch:radix=3 --no-emulate",
        "--backend gloo --transport shm --ranks 9 -d int32",
        "--backend mpi --transport shm --topo nvlink:gpus=3 --mode stream -d half",
    ],
)
@pytest.mark.slow
def test_all_algorithms_at_awkward_rank_counts_and_lengths(how, tmp_path):
    if "mpi" in how:
        need_mpi()
    done = run(f"--algo all {how} --sizes {AWKWARD},1100004 -n 1 -w 0", tmp_path)
    assert statuses(done) == {"ok", "unsupported"}
    refused = {row["algo"] for row in done.rows if row["status"] == "unsupported"}
    assert refused == {"rail", "switch", "collab"} - {
        "switch" * ("switch" in how),
        "collab" * ("nvlink" in how),
    }
    assert all(row["note"] for row in done.rows if row["status"] == "unsupported")


def test_every_type_and_operator_and_one_rank(tmp_path):
    done = run("--algo ring --ranks 1,2 -d all -o all --sizes 1000 -n 1 -w 0", tmp_path)
    assert statuses(done) == {"ok"} and len(done.rows) == 2 * 2 * 40


def test_a_type_that_the_library_lacks_is_a_row_and_the_sweep_goes_on(tmp_path):
    need_mpi()
    done = run("--algo ring --backend mpi -d bfloat16,int8 --sizes 64 -n 1", tmp_path)
    assert done.code == 0
    vendor, ring, *others = done.rows
    assert {row["status"] for row in (ring, *others)} == {"ok"}
    assert vendor["status"] == "ok" or "no sum of bfloat16" in vendor["note"]


def test_the_run_folder(tmp_path):
    (tmp_path / "job.toml").write_text('algo = "ring"\nsizes = "4,4K"\nranks = 4\niters = 7\n')
    env = {"GLOO_ANYTHING": "1", "MY_PASSWORD": "x"}
    done = run("--config job.toml --runs 2 --out out --label [b]=x", tmp_path, env=env)
    rows = read(tmp_path / "out/results.csv")
    assert rows == done.rows and tuple(rows[0]) == COLUMNS
    vendor, ring = rows[2:]
    assert (ring["launches"], ring["samples"], ring["baseline"]) == ("2", "14", "vendor")
    assert (ring["steps"], ring["sent_bytes"], ring["bound_us"]) == ("6", "6144", "")
    speedup = float(vendor["time_us"]) / float(ring["time_us"])
    assert float(ring["speedup"]) == pytest.approx(speedup, rel=1e-4)
    assert "empty" in rows[1]["plan"]  # fewer elements than ranks
    assert ring["oversubscribed"].lower() == str(len(os.sched_getaffinity(0)) < 4).lower()
    assert len(read(tmp_path / "out/samples.csv")) == 4 * 14 * 4
    info = json.loads((tmp_path / "out/run.json").read_text())
    assert info["environment"]["GLOO_ANYTHING"] == "1" and "MY_PASSWORD" not in info["environment"]
    assert len(info["ranks"]) == 4 and (tmp_path / "out/job.toml").exists()
    assert run("--sizes 4 -n 1 --out out", tmp_path).code == 0
    assert read(tmp_path / "out/results.csv") == rows


def test_an_algorithm_that_is_wrong_from_16_bytes_up(tmp_path):
    (tmp_path / "bad.py").write_text(
        "from allreduce_bench import add, algorithm\n"
        "@algorithm\n"
        "def bad(group, context):\n"
        "    if group.count < 4:\n"
        "        yield [add(group, to=group.shift(1))]\n"
    )
    done = run("--plugin bad.py --algo bad --ranks 2 --sizes 8,16 -n 2", tmp_path)
    assert done.code == 1
    assert [(r["status"], bool(r["speedup"])) for r in done.rows[1::2]] == [
        ("ok", True),
        ("wrong", False),
    ]


HOUR = 3600.0  # a made-up time, which no real call can reach within its timeout


def test_a_slow_first_call_and_chatter_reach_neither_median_nor_csv(tmp_path):
    def slow_at_first():
        timed, calls = Queued.time, itertools.count()

        def time(self, *arguments):
            seconds = timed(self, *arguments)
            if next(calls) == 0:
                print("chatter on stdout", flush=True)
                seconds[0] += HOUR
            return seconds

        Queued.time = time

    done = run("--ranks 2 --sizes 8 -w 0 -n 6 --out out", tmp_path, before=slow_at_first)
    assert "chatter" in done.err and list(by_algo(done)) == ["vendor", "ring"]
    assert [row["samples"] for row in done.rows] == ["6", "6"]
    assert max(float(row["time_us"]) for row in read(tmp_path / "out/samples.csv")) < HOUR * 1e6


def test_a_straggler_that_nobody_injected_is_blamed(tmp_path):
    def rank_0_waits_for_rank_1():
        timed = Coordinator.time

        def time(self, *arguments, **keywords):
            timing = timed(self, *arguments, **keywords)
            timing.seconds[:, 0] += HOUR
            return timing

        Coordinator.time = time

    done = run("--ranks 2 --sizes 8 -n 3 -w 0", tmp_path, before=rank_0_waits_for_rank_1)
    assert [row["culprit"] for row in done.rows] == ["rank 1"] * 2


def test_spawned_workers(tmp_path):
    done = run("--ranks 2 --sizes 1K -n 2", tmp_path, env={"ARB_START_METHOD": "spawn"})
    assert statuses(done) == {"ok"}


def test_without_the_c_core_gloo_runs_and_the_rest_is_refused(tmp_path):
    def unbuilt():
        binding.core.cache_clear()
        find = binding.importlib.util.find_spec
        binding.importlib.util.find_spec = lambda n: None if n.endswith("_core") else find(n)
        with pytest.raises(Unsupported):
            binding.core()

    assert statuses(run("--sizes 1K -n 2", tmp_path, before=unbuilt)) == {"ok"}
    done = run("--transport shm", tmp_path, before=unbuilt)
    assert done.code == 2 and "install a C compiler" in done.err


def under_way(line, tmp_path, env=()):
    """A sweep whose first size is on disk and whose second will not end soon."""
    job = begin(f"--ranks 3 --sizes 8,64M -n 200 --out out --timeout 1s {line}", tmp_path, env)
    until(
        lambda: (
            (tmp_path / "out/run.json").exists() and len(read(tmp_path / "out/results.csv")) == 2
        )
    )
    return job


@pytest.mark.parametrize("how", ["", "--backend mpi --transport shm"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_keeps_finished_rows_and_leaves_nothing(number, how, tmp_path):
    if how:
        need_mpi()
    job = under_way(how, tmp_path)
    maps = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in processes_in(tmp_path))
    segments = re.findall(r"/dev/shm/\S+", maps)  # the job's own: other programs use it too
    assert segments or not how
    (os.killpg if number == signal.SIGINT else os.kill)(job.pid, number)
    done = job.finish()
    until(lambda: not processes_in(tmp_path), 10)
    rows = read(tmp_path / "out/results.csv")
    assert [row["status"] for row in rows[:2]] == ["ok", "ok"]
    assert all(row["status"] == "failed" and "cut short" in row["note"] for row in rows[2:])
    assert not any(map(os.path.exists, segments))
    if number != signal.SIGKILL:
        assert done.code == 128 + number
        assert done.err.count("arb:") == 1 and "Traceback" not in done.err


@pytest.mark.parametrize("victim", ["arb", "mpiexec"])
def test_a_kill_leaves_none_of_mpiexecs_temporary_files(victim, tmp_path, monkeypatch):
    need_mpi()
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    env = {"TMPDIR": str(temporary), SEGMENT_FOLDER: str(tmp_path)}
    job = under_way("--backend mpi", tmp_path, env)
    assert any(temporary.iterdir())
    children = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
    (launcher,) = set(map(int, children)) & set(processes_in(tmp_path))
    os.kill(job.pid if victim == "arb" else launcher, signal.SIGKILL)
    assert job.finish().code == (-signal.SIGKILL if victim == "arb" else 1)
    until(lambda: not processes_in(tmp_path))
    until(lambda: not any(temporary.iterdir()), 10)


@pytest.mark.parametrize(
    ("number", "state"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "is frozen")]
)
def test_an_uninjected_death_or_freeze_ends_with_its_diagnosis(number, state, tmp_path):
    job = under_way("", tmp_path)
    os.kill(next(pid for pid in processes_in(tmp_path) if pid != job.pid), number)
    done = job.finish()
    assert done.code == 1 and not processes_in(tmp_path)
    assert done.err.count("arb:") == 1 and done.err.rstrip().endswith(state)
    assert "rank 0 (" in done.err


def test_resume_runs_only_what_is_missing(tmp_path):
    first = run("--algo ring,doubling --ranks 2 --sizes 8,16 -n 2 --out out", tmp_path)
    results = tmp_path / "out/results.csv"
    lines = results.read_text().splitlines(True)
    results.write_text("".join(lines[:-2]) + lines[-2][:30])
    done = run("--resume out", tmp_path)
    assert done.rows == read(results) and done.rows[:4] == first.rows[:4]
    assert [(r["algo"], r["bytes"], r["case"]) for r in done.rows[4:]] == [
        ("ring", "16", "4"),
        ("doubling", "16", "5"),
    ]
    assert done.rows[4]["speedup"] and run("--resume out", tmp_path).rows == done.rows


@pytest.mark.parametrize("how", ["", "--recover", "--runs 2"])
def test_sigterm_in_a_long_first_case_keeps_its_samples_and_resume_redoes_it(how, tmp_path):
    def signal_midway():
        add = Series.add

        def counting(self, *arguments):
            add(self, *arguments)
            if self.taken >= 20:
                os.kill(os.getpid(), signal.SIGTERM)

        Series.add = counting

    done = run(f"--ranks 2 --sizes 8 -n 200 --out out {how}", tmp_path, before=signal_midway)
    rows, samples = read(tmp_path / "out/results.csv"), read(tmp_path / "out/samples.csv")
    assert done.code == 143 and rows == done.rows and max(int(r["samples"]) for r in rows) >= 20
    for row in rows:
        assert row["status"] == "failed" and float(row["time_us"]) > 0
        assert f"cut short after {row['samples']} samples: stopped by SIGTERM" in row["note"]
    assert len(samples) == 2 * sum(int(row["samples"]) for row in rows)
    done = run("--resume out -n 3 --runs 1", tmp_path)
    assert [(r["status"], r["samples"]) for r in read(tmp_path / "out/results.csv")] == [
        ("ok", "3")
    ] * 2


def test_a_result_that_goes_wrong_after_the_first_validation_is_caught(tmp_path):
    def wear_out():
        call, calls = Queued.__call__, []

        def worn(self):
            call(self)
            calls.append(None)
            self.buffer.data[3] ^= 0x40 * (len(calls) > 4)

        Queued.__call__ = worn

    done = run("--ranks 2 --sizes 64 -n 8", tmp_path, before=wear_out)
    assert [(row["status"], bool(row["time_us"])) for row in done.rows] == [
        ("ok", True),
        ("wrong", False),
    ]


def test_wrong_outranks_the_other_launches(tmp_path):
    def one_of_each():
        statuses, judged = iter(["failed", "wrong", "ok"]), Series.result
        Series.result = lambda self, *rest: (
            setattr(self, "status", next(statuses)),
            judged(self, *rest),
        )[1]

    done = run("--algo vendor --ranks 2 --sizes 8 -n 2 --runs 3", tmp_path, before=one_of_each)
    assert (done.code, [row["status"] for row in done.rows]) == (1, ["wrong"])


def test_each_sample_is_gone_over_a_bounded_number_of_times(tmp_path):
    def count_reads():
        slowest, reads = Timing.slowest.fget, []

        def counted(self):
            reads.append(len(self.seconds))
            assert sum(reads) < 10 * 400
            return slowest(self)

        Timing.slowest = property(counted)

    for how in ("", "--recover"):
        done = run(f"--algo vendor --ranks 2 --sizes 8 -n 400 {how}", tmp_path, before=count_reads)
        assert [row["samples"] for row in done.rows] == ["400"], done.err


def test_another_program_on_the_cores_is_warned_of(tmp_path):
    core = [min(os.sched_getaffinity(0))]
    with started([sys.executable, "-c", "while True: pass"]) as other:
        os.sched_setaffinity(other.pid, core)
        done = run(
            "--ranks 2 --sizes 8 -n 6", tmp_path, before=lambda: os.sched_setaffinity(0, core)
        )
    assert [(row["status"], row["culprit"]) for row in done.rows] == [("ok", "")] * 2
    assert all(
        "other programs took CPU time" in row["note"] and "--runs" in row["note"]
        for row in done.rows
    )


def test_runs_that_differ_in_a_library_variable_stay_apart(arb, tmp_path):
    need_open_mpi()
    name = "OMPI_MCA_coll_tuned_allreduce_algorithm"
    (rules := tmp_path / "rules").write_text("0\n")
    for number in "34":
        env = {name: number, "OMPI_MCA_initial_wdir": number, "NCCL_ALGO": "ring"}
        env["OMPI_MCA_coll_tuned_dynamic_rules_filename"] = str(rules)
        line = f"--algo vendor --backend mpi --ranks 1 --sizes 8 -n 2 --out runs/{number}"
        (row,) = run(line, tmp_path, env=env).rows
        assert re.fullmatch(rf"{name}={number} \w+_rules_filename=sha256:\w+", row["tuning"])
    assert [row["launches"] for row in arb("report", "runs", "--csv", "-").rows] == ["1", "1"]
    assert f"{name}: 3, then 4" in arb("compare", "runs/3", "runs/4").err


def test_a_run_times_the_executor_that_the_api_gives(tmp_path):
    def tell():
        bind = Binder.bind
        Binder.bind = lambda *a: (c := bind(*a), print("executor", type(c).__name__, flush=True))[0]

    done = run("--ranks 2 --sizes 8 -n 1", tmp_path, before=tell)
    assert set(re.findall(r"executor (\w+)", done.err)) == {"Native"}
