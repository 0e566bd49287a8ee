"""`arb run` as a rank of real torchrun and mpirun, and of srun's environment."""

import os
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest
from children import started
from conftest import ARB, ROOT, start
from real import TORCHRUN, begin, by_algo, free_port, mpirun, need_open_mpi, processes_in, until

from allreduce_bench.bench.cluster import gpus
from allreduce_bench.bench.cluster.control import workers
from allreduce_bench.bench.cluster.control.workers import Workers
from allreduce_bench.bench.cluster.mpi import SEGMENT_FOLDER
from allreduce_bench.bench.launch import rendezvous
from allreduce_bench.runtime import machine

QUICK = "run --sizes 1K -n 2 --csv -"


def torchrun(ranks, *options):
    port = [] if "--master-port" in options else ["--master-port", free_port()]
    return [*TORCHRUN, *port, "--nproc-per-node", ranks, *options, "-m", "allreduce_bench"]


def srun(lines, cwd, size=None, before=lambda: None, **env):
    """One task for each of `lines`, with the variables that srun sets."""
    size = str(size or len(lines))
    env |= {"SLURM_STEP_NUM_TASKS": size, "SLURM_STEP_TASKS_PER_NODE": size}
    env |= {"MASTER_PORT": str(free_port())}
    places = [{"SLURM_PROCID": str(n), "SLURM_LOCALID": str(n)} for n in range(len(lines))]
    tasks = [begin(f"{line} --csv -", cwd, env | at, before) for line, at in zip(lines, places)]
    return [task.finish() for task in tasks]


@pytest.mark.parametrize("shared", [True, False])
def test_hosts_without_munge_need_a_shared_home(shared, tmp_path):
    def no_munge():
        rendezvous.Munge = mock.Mock(side_effect=OSError)

    env = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    env |= {"GLOO_SOCKET_IFNAME": machine.loopback(), "ARB_SECRET": ""}
    homes = [tmp_path, tmp_path if shared else tmp_path / "other"]
    first, second = (
        begin("--sizes 8 -n 2 --csv -", tmp_path, env | own, no_munge)
        for own in ({"SLURM_PROCID": str(n), "HOME": str(home)} for n, home in enumerate(homes))
    )
    other = second.finish()
    if shared:
        assert [row["status"] for row in first.finish().rows] == ["ok", "ok"], other.err
    else:
        assert other.code == 2 and "export it as ARB_SECRET" in " ".join(other.err.split())
        os.killpg(first.pid, signal.SIGTERM)  # as the launcher does
        assert not first.finish().rows
    until(lambda: not list(tmp_path.glob(".arb-job-*")))


@pytest.mark.slow
def test_torchrun_as_two_nodes_with_shared_memory_inside_each(tmp_path):
    nodes = ["--master-port", free_port(), "--nnodes", 2, "--node-rank"]
    line = [*QUICK.split(), "--algo", "hring,ring", "--topo", "rail", "--transport", "shm"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": machine.loopback()}
    with started([*torchrun(2, *nodes, 1), *line], cwd=tmp_path, env=env) as second:
        done = start(*line, cwd=tmp_path, before=torchrun(2, *nodes, 0), env=env)
        assert (done.code, second.wait(30)) == (0, 0), done.err
    assert [(r["status"], r["hosts"], r["topo"]) for r in done.rows] == [
        ("ok", "2", "rail:servers=2,gpus=2")
    ] * 3


@pytest.mark.slow
def test_bad_input_under_torchrun_is_printed_once(tmp_path):
    done = start("run", "--alog", "ring", cwd=tmp_path, before=torchrun(2))
    assert done.code == 1 and done.err.count("arb: No such option") == 1


def test_killing_torchrun_leaves_no_rank(tmp_path):
    command = [*torchrun(2), "run", "--sizes", "16M", "-n", "9999", "--out", "out"]
    with started(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as launcher:
        until((tmp_path / "out").exists)
        launcher.send_signal(signal.SIGKILL)
        launcher.wait()
        until(lambda: not processes_in(tmp_path), 15)


def test_mpirun_whose_last_process_plays_the_switch(tmp_path):
    line = f"{QUICK} --algo switch --topo switch".split()
    done = start(*line, cwd=tmp_path, before=[*mpirun(4), *ARB])
    assert done.code == 0, done.err
    row = by_algo(done)["switch"]
    assert {pair.partition("=")[0] for pair in row["tuning"].split()} <= os.environ.keys()
    assert (row["status"], row["backend"], row["ranks"], row["source"]) == (
        "ok",
        "mpi",
        "3",
        "measured",
    )


def test_the_same_processes_play_each_rank_count_of_a_sweep(tmp_path):
    first, *_ = srun(["--topo switch --ranks 3,4 --sizes 4K -n 1"] * 4, tmp_path)
    assert [(r["ranks"], r["steps"]) for r in first.rows[1::2]] == [("3", "4"), ("4", "6")]
    (samples,) = tmp_path.glob("*/*/samples.csv")
    assert len(samples.read_text().splitlines()) == 1 + 2 * 3 + 2 * 4


def test_mpirun_survives_a_wrapped_fault_only_with_ulfm(tmp_path):
    need_open_mpi()
    line = "run --sizes 1K -n 4 --csv - --fault kill:rank=0,at=1".split()  # noqa: SIM905
    done = start(*line, cwd=tmp_path, before=[*mpirun(3), *ARB])
    assert done.code == 2 and done.err.count("--with-ft ulfm") == 1
    done = start(*line, cwd=tmp_path, before=[*mpirun(3, "--with-ft", "ulfm"), *ARB])
    assert [(r["status"], r["injection"], r["culprit"]) for r in done.rows] == [
        ("recovered", "wrapped", "rank 0")
    ] * 2, done.err


@pytest.mark.slow
def test_mpirun_regroups_after_each_of_several_wrapped_faults_case_after_case(tmp_path):
    need_open_mpi()
    faults = "--fault kill:rank=0,at=1 --fault hang:rank=3,at=3 --fault kill:rank=2,at=5"
    line = f"run --sizes 4K,64K -n 7 --timeout 1s --csv - {faults}".split()
    done = start(*line, cwd=tmp_path, before=[*mpirun(5, "--with-ft", "ulfm"), *ARB])
    assert [(r["status"], r["survivors"]) for r in done.rows] == [("recovered", "2")] * 4, done.err


def test_a_launcher_that_the_library_does_not_know(tmp_path, tmp_path_factory):
    need_open_mpi()
    env = os.environ | {
        "PMI_RANK": "0",
        "PMI_SIZE": "2",
        "MPI_LOCALRANKID": "0",
        "MPI_LOCALNRANKS": "2",
        SEGMENT_FOLDER: str(tmp_path_factory.mktemp("segments")),
    }
    done = start(*QUICK.split(), cwd=tmp_path, env=env)
    assert done.code == 2 and "started 2 ranks but Open MPI" in done.err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (
            ["--sizes 8", "--sizes 16"],
            "ranks 0 and 1 were given different jobs: they differ in --sizes",
        ),
        (["--sizes 8", "--sizes x"], "on rank 1: --sizes: 'x' is not a size"),
        (["--runs 2"] * 2, "for i in $(seq 2)"),
        (["--ranks 2 --topo switch --algo switch"] * 2, "launch 3"),
        (["--emulate 1gbit"] * 2, "run it without srun"),
    ],
)
def test_refusals_reach_the_user_once_and_every_rank_exits_2(lines, message, tmp_path):
    first, second = srun(lines, tmp_path)
    assert (first.code, second.code, second.err) == (2, 2, "")
    assert message in first.err and not list(tmp_path.iterdir())


def test_a_rank_leaves_a_coordinator_that_falls_silent_as_it_joins(tmp_path):
    def silence():
        Workers._beat = lambda self: None
        Workers._greet = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)

    try:
        (task,) = srun(["--sizes 8"], tmp_path, before=silence, ARB_JOIN_SECONDS="2")
    finally:
        for pid in processes_in(tmp_path):
            os.kill(pid, signal.SIGKILL)
    assert task.code == 1 and "rank 0's host, has not answered for 2 s" in task.err


def test_resuming_on_fewer_ranks_says_that_the_rows_do_not_pool(tmp_path):
    srun(["--sizes 8 -n 1 --out out"] * 3, tmp_path)
    same, *_ = srun(["--resume out"] * 3, tmp_path)
    assert len(same.rows) == 2 and "differs" not in same.err
    fewer, _ = srun(["--resume out"] * 2, tmp_path)
    assert [row["ranks"] for row in fewer.rows] == ["3", "3", "2", "2"]
    assert "This launch differs from the folder's rows in ranks;" in fewer.err


def test_ranks_that_never_join_are_named(tmp_path):
    def let_time_run_out_once_two_have_joined():
        admit = Workers.admit

        def admit_by_a_made_up_clock(self, *arguments):
            clock = mock.Mock(wraps=time)
            clock.monotonic = lambda: time.monotonic() + (1000 if len(self.hellos) == 2 else 0)
            with mock.patch.object(workers, "time", clock):
                admit(self, *arguments)

        Workers.admit = admit_by_a_made_up_clock

    before = let_time_run_out_once_two_have_joined
    first, _ = srun(["", ""], tmp_path, size=4, before=before, ARB_JOIN_SECONDS="100")
    assert first.code == 1 and "ranks 2, 3 of 4 did not join within 100 s" in first.err


@pytest.mark.parametrize(
    ("uuid", "message"), [("mine", "planned cuda:0 cuda:0"), ("same", "share 1")]
)
def test_each_rank_that_sees_one_gpu_uses_it_and_duplicates_are_found(uuid, message, tmp_path):
    def one_gpu():
        from allreduce_bench.errors import InputError
        from allreduce_bench.studies.run import job as run

        def stop(options, settings, stack):
            raise InputError("planned " + " ".join(s.device for s in settings[0].processes))

        name = uuid + os.environ["SLURM_PROCID"] * (uuid == "mine")
        gpus.gpus = lambda: [gpus.Gpu("made up", name, 1 << 34)]
        run.Record = stop

    first, _ = srun(["--backend nccl --sizes 8"] * 2, tmp_path, before=one_gpu)
    assert message in first.err


def test_three_wrapped_faults_and_recoveries_then_a_clean_case(tmp_path):
    (tmp_path / "job.toml").write_text(
        'fault = ["kill:rank=0,at=1", "hang:rank=2,at=1", "cut:link=1-2,at=1", []]\n'
        'sizes = "4K"\niters = 3\ntimeout = "1s"\n'
    )
    first, *others = srun(["--config job.toml"] * 4, tmp_path)
    assert [task.code for task in (first, *others)] == [0] * 4, first.err
    assert [(r["status"], r["culprit"]) for r in first.rows if r["algo"] == "ring"] == [
        ("recovered", "rank 0"),
        ("recovered", "rank 2"),
        ("recovered", "link 1-2"),
        ("ok", ""),
    ]
    assert [r["status"] for r in first.rows[::2]] == ["recovered", "recovered", "unsupported", "ok"]


@pytest.mark.slow
def test_copies_under_mpirun_get_threads_or_are_refused_with_the_fix(tmp_path):
    topo = ROOT / "tests/data/uneven_k5.toml"
    line = [*QUICK.split(), "--algo", "ring,hring:copies=2", "--topo", topo]
    done = start(*line, cwd=tmp_path, before=[*mpirun(5), *ARB])
    assert [row["status"] for row in done.rows] == ["ok"] * 3, done.err
    grudging = (
        "from allreduce_bench import cli; from allreduce_bench.bench.cluster import mpi\n"
        "start = mpi.initialize; mpi.initialize = lambda size, threads: start(size, False)\n"
        "cli.main()"
    )
    done = start(*line, cwd=tmp_path, before=[*mpirun(5), sys.executable, "-c", grudging])
    assert [row["status"] for row in done.rows] == ["ok", "ok", "unsupported"], done.err
    assert "granted single; set MPI4PY_RC_THREAD_LEVEL=multiple" in done.rows[2]["note"]


def test_only_rank_0_needs_the_topology_file_and_earlier_results(tmp_path):
    for folder in ("0", "1"):
        (tmp_path / folder).mkdir()
    (tmp_path / "0/pair.toml").write_text("format = 1\nranks = 2\nlinks = [[0, 1, 10]]\n")
    (tmp_path / "0/old.csv").write_text("algo,ranks,bytes,status,time_us\ntree,2,64,ok,1\n")
    line = "--topo pair.toml --algo auto:from=old.csv --sizes 64 -n 1"
    first, _ = srun([line] * 2, tmp_path, before=lambda: os.chdir(os.environ["SLURM_PROCID"]))
    assert [(row["status"], row["plan"][:4]) for row in first.rows[1:]] == [("ok", "tree")], (
        first.err
    )
