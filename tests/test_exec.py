"""`arb exec`: unedited torch programs get arb, and the command behaves as if started directly."""

import csv
import fcntl
import json
import os
import pty
import re
import shlex
import signal
import subprocess
import sys
import termios
from functools import partial

import pytest
from benchmarks.peers import ACCELERATE, environment_with
from benchmarks.turns import torchrun
from children import die_with, started
from conftest import ARB, ROOT, start

from allreduce_bench.runtime.api import exec_reports
from allreduce_bench.runtime.api.exec_reports import Calls, NotReplaced, Replaced
from allreduce_bench.runtime.api.exec_summary import summary
from allreduce_bench.runtime.machine import loopback

UNEDITED = ROOT / "tests/data/unedited"
NONE_USED = "arb: no process used Gloo on this host"
# This prints each signal's name, and exits 7 at the end of its input.
LISTENER = """
import os, signal, sys
for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1"):
    signal.signal(getattr(signal, name), lambda *_, name=name: os.write(1, f"{name}\\n".encode()))
os.write(1, b"ready\\n")
sys.stdin.read()
sys.exit(7)
"""


def arb_exec(*command, cwd, **variables):
    env = os.environ | {"GLOO_SOCKET_IFNAME": loopback()} | variables
    return start("exec", "--", *command, cwd=cwd, env=env)


def runners(done):
    """For each rank of the unedited program, the names of the backends behind its groups."""
    assert done.code == 0, done.err
    found = [json.loads(line) for line in done.out.splitlines() if line.startswith("{")]
    for each in found:
        assert each["own"] == ["gloo"]  # what the program has built on Gloo's class itself
        assert each["cast"] == (each["runners"] == ["gloo"])
    return {each["rank"]: each["runners"] for each in found}


def calls_in(text, collective, runner):
    return int(re.search(rf"^  {collective} +(\d+) .* {runner}$", text, re.MULTILINE)[1])


def test_under_torchrun_a_program_that_names_no_backend_runs_on_arb(tmp_path):
    command = [sys.executable, *torchrun(2), UNEDITED / "gloo.py"]
    done = arb_exec(*command, cwd=tmp_path, ARB_STATS="calls.csv")
    assert runners(done) == {0: ["arb"], 1: ["arb"]}
    assert done.err.count("arb: replaced Gloo for 2 ranks on 1 host.\n") == 1
    assert calls_in(done.err, "allreduce", "arb, over shm") == 103
    with open(tmp_path / "calls.csv") as file:
        rows = [row for row in csv.DictReader(file) if row["collective"] == "broadcast"]
    assert (
        calls_in(done.err, "broadcast", "arb, over shm")
        == sum(int(row["calls"]) for row in rows)
        > 0
    )
    assert re.search(r"The command took \S+ s\.\n$", done.err)
    assert os.listdir(tmp_path) == ["calls.csv"]


@pytest.mark.slow
def test_spawned_ranks_run_on_arb_with_torchs_checks_on(tmp_path):
    command = [sys.executable, "-B", UNEDITED / "spawning.py"]
    done = arb_exec(*command, cwd=tmp_path, TORCH_DISTRIBUTED_DEBUG="DETAIL")
    assert runners(done) == {0: ["arb"], 1: ["arb"]}
    assert calls_in(done.err, "allreduce", "arb, over shm") == 103  # and none of the checks' own


@pytest.mark.slow
def test_a_rank_outside_arb_exec_keeps_all_ranks_on_gloo(tmp_path):
    code = (
        "import gloo, sys; gloo.main(init_method=sys.argv[1], rank=int(sys.argv[2]), world_size=2)"
    )
    rank = shlex.join([sys.executable, "-B", "-c", code, f"file://{tmp_path}/store"])
    line = f"PYTHONPATH={shlex.quote(str(UNEDITED))} {rank} 1 & {rank} 0 && wait $!"
    done = arb_exec("sh", "-c", line, cwd=tmp_path, PYTHONPATH=str(UNEDITED))
    assert runners(done) == {0: ["gloo"], 1: ["gloo"]}
    assert "not replaced in 1 process, because rank 1 did not load arb" in done.err


def test_forked_ranks_report_the_groups_that_they_never_destroy(tmp_path):
    """They end with os._exit. The second job cannot reach arb exec, as if on another host."""
    code = """
import multiprocessing, os, torch, torch.distributed as dist
def job(calls):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.barrier(destroyed := dist.new_group())
    dist.destroy_process_group(destroyed)
    for _ in range(calls):
        dist.all_reduce(torch.ones(4))
for calls in (3, 5):
    child = multiprocessing.get_context("fork").Process(target=job, args=[calls])
    child.start()
    child.join()
    os.environ["ARB_EXEC_REPORTS"] = ""
"""
    done = arb_exec(sys.executable, "-c", code, cwd=tmp_path, ARB_STATS="calls.csv")
    assert done.code == 0, done.err
    counts = re.findall(r"^  (allreduce|barrier) +(\d+) ", done.err, re.MULTILINE)
    assert sorted(counts) == [("allreduce", "3"), ("allreduce", "5"), *[("barrier", "1")] * 2]
    with open(tmp_path / "calls.csv") as file:
        rows = [(row["collective"], row["calls"]) for row in csv.DictReader(file)]
    assert rows == [("allreduce", "5"), ("barrier", "1")]


def test_a_bad_setting_raises_in_the_program_and_the_summary_says_so(tmp_path):
    code = """
import torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
"""
    done = arb_exec(sys.executable, "-c", code, cwd=tmp_path, ARB_ALGO="nonsense")
    assert done.code == 1 and "DistBackendError: arb: ARB_ALGO" in done.err
    assert "not replaced in 1 process, because making a process group raised" in done.err


@pytest.mark.slow
def test_an_unedited_accelerate_script(tmp_path):
    python = environment_with("accelerate", *ACCELERATE) / "bin/python"
    done = arb_exec(python, *torchrun(2), UNEDITED / "accelerated.py", cwd=tmp_path)
    assert done.code == 0, done.err
    assert done.out.splitlines()[-1] == "gloo [[2.0, -3.0], [2.0, -3.0]]"
    assert calls_in(done.err, "allreduce", "arb, over shm") >= 30


def test_python_starts_as_it_would_without_arb_exec(tmp_path):
    """It has the same path, modules and variables, and the user's own sitecustomize."""
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/sitecustomize.py").write_text("WHOSE = 'mine'")
    code = """
import os, sys
modules = sorted(set(sys.modules) - {"sitecustomize"})
whose = getattr(sys.modules.get("sitecustomize"), "WHOSE", None)
variables = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "ARB_EXEC_REPORTS")}
print(whose, sys.path, modules, sorted(variables.items()))
"""
    for path, whose in [(str(tmp_path / "mine"), "mine"), ("", "None")]:
        env = {"PATH": os.environ["PATH"], "LC_ALL": "C.UTF-8", "PYTHONPATH": path}
        plain = start("-c", code, cwd=tmp_path, before=[sys.executable], env=env)
        done = start("exec", sys.executable, "-c", code, cwd=tmp_path, env=env)
        assert done.out == plain.out and done.out.startswith(whose)
        assert done.code == 0 and done.err.startswith(NONE_USED) and done.err.count("\n") == 1


def test_a_python_without_arb_keeps_gloo_and_is_named(tmp_path):
    (tmp_path / "torch/distributed").mkdir(parents=True)
    (tmp_path / "torch/distributed/distributed_c10d.py").write_text("ProcessGroupGloo = 'own'")
    code = """
import sys
sys.modules["allreduce_bench"] = None
from torch.distributed.distributed_c10d import ProcessGroupGloo
print(ProcessGroupGloo)
"""
    (tmp_path / "torch/__init__.py").touch()
    done = arb_exec(sys.executable, "-c", code, cwd=tmp_path)
    assert (done.code, done.out) == (0, "own\n")
    assert f"not replaced in 1 process, because {sys.executable} cannot load arb" in done.err


@pytest.mark.parametrize(
    ("command", "code", "text"),
    [
        (["sh", "-c", "exit 42", "--help"], 42, NONE_USED),
        (["sh", "-c", "kill -KILL $$"], 137, NONE_USED),
        (["true", "srun"], 0, "on other hosts used Gloo, rank 0 prints the summary"),
        (["A=1", "true"], 127, "cannot run 'A=1': No such file or directory; put variables before"),
        (["./train.py"], 126, "Permission denied; put python or torchrun before it"),
        (["python --n=2 train.py"], 127, "do not put the whole command in quotes"),
        (["./crlf"], 127, "the file exists, so check the interpreter on its #! line"),
        (["./bare"], 126, "give it a #! line or put sh before it"),
        ([], 2, "name a command"),
    ],
)
def test_the_exit_code_and_the_one_line(command, code, text, tmp_path):
    (tmp_path / "train.py").touch()
    for name, script in [("crlf", b"#!/bin/sh\r\ntrue\r\n"), ("bare", b"true\n")]:
        (tmp_path / name).write_bytes(script)
        (tmp_path / name).chmod(0o755)
    done = arb_exec(*command, cwd=tmp_path, TMPDIR=str(tmp_path))
    assert (done.code, done.out, done.err.count("\n")) == (code, "", 1) and text in done.err
    assert sorted(os.listdir(tmp_path)) == ["bare", "crlf", "train.py"]


def test_a_launchers_later_task_prints_nothing_and_passes_its_files_on(tmp_path):
    """MPICH's launcher gives each task an open file, which the command must get."""
    line = f"{shlex.join(ARB)} exec -- sh -c 'echo passed >&5' 5>&1"
    env = os.environ | {"PMI_RANK": "1", "PMI_SIZE": "2"}
    done = start("-c", line, cwd=tmp_path, before=["sh"], env=env)
    assert (done.code, done.out, done.err) == (0, "passed\n", "")


def test_each_signal_reaches_the_command_once():
    def take_terminal(parent):
        die_with(parent)
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    keyboard, terminal = pty.openpty()
    with subprocess.Popen(
        [*ARB, "exec", "--", sys.executable, "-c", LISTENER],
        stdin=terminal,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=partial(take_terminal, os.getpid()),
    ) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            # While arb is stopped, the command takes Ctrl-C. A copy from arb would then show.
            process.send_signal(signal.SIGSTOP)
            os.waitpid(process.pid, os.WUNTRACED)
            os.write(keyboard, b"\x03")
            assert process.stdout.readline() == "SIGINT\n"
            process.send_signal(signal.SIGCONT)
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
                process.send_signal(number)
                assert process.stdout.readline() == f"{number.name}\n"
        finally:
            process.send_signal(signal.SIGCONT)
            os.write(keyboard, b"\x04")
        assert (process.stdout.read(), process.wait()) == ("", 7)
    os.close(keyboard)
    os.close(terminal)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a child of its parent's end")
def test_killing_arb_tells_the_command_and_leaves_no_file(tmp_path):
    command = [*ARB, "exec", "--", sys.executable, "-c", LISTENER]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with started(command, env=os.environ | {"TMPDIR": str(tmp_path)}, **pipes) as process:
        assert process.stdout.readline() == "ready\n"
        process.kill()
        assert process.stdout.readline() == "SIGTERM\n"
    assert not os.listdir(tmp_path)


def test_reports_reach_only_their_own_inbox(monkeypatch, tmp_path):
    reports = [Replaced(7, 0, 2, 1), Calls("barrier", "shm", 1, 0, 0.5)]
    with exec_reports.open_inbox() as inbox:
        word, _, path = inbox.address.partition(":")
        (tmp_path / "other").touch()
        for address in ("", f"{word}:{tmp_path}/other", f"{word}:{tmp_path}/{word}", f"xyz:{path}"):
            monkeypatch.setenv(exec_reports.VARIABLE, address)
            assert not exec_reports.send(*reports)
        monkeypatch.setenv(exec_reports.VARIABLE, inbox.address)
        assert exec_reports.send(*reports)
        with open(path, "a") as file:
            file.write('["Calls", {"collec')
        assert inbox.read() == reports
    assert [file.read_text() for file in tmp_path.iterdir()] == [""]


def test_the_summary_adds_up_groups_and_jobs():
    reports = [Replaced(1, 0, 8, 2), Replaced(1, 0, 4, 1), Replaced(2, 1, 8, 2)]
    reports += [Calls("broadcast", "", 2, 24, 0.25), Calls("barrier", "shm", 1, 0, 2e-5)]
    reports += [Calls("allreduce", "shm+tcp", 600, 3 << 19, 0.5)] * 2
    assert summary(reports) == [
        "arb: replaced Gloo for 8 ranks on 2 hosts.",
        "The collectives of rank 0 took 1.25 s, with its waits for other ranks:",
        "  collective  calls     data     time  ran on",
        "  allreduce   1,200  3.0 MiB   1.00 s  arb, over shm+tcp",
        "  broadcast       2     24 B   250 ms  Gloo",
        "  barrier         1           20.0 µs  arb, over shm",
    ]
    assert summary([Replaced(1, 0, 8, 2), Replaced(5, 0, 2, 1), NotReplaced(6, "it rains")]) == [
        "arb: Gloo was not replaced in 1 process, because it rains",
        "arb: replaced Gloo in 2 jobs, of which the largest had 8 ranks on 2 hosts.",
        "Rank 0 finished no collective, or it ended before it could count them.",
    ]
    assert summary([Replaced(2, 4, 8, 2), Replaced(2, 4, 4, 1), Replaced(3, 5, 8, 2)]) == [
        "arb: replaced Gloo in 2 processes on this host. Only rank 0 counts its calls."
    ]
