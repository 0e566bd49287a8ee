"""Helpers for tests that start real ranks."""

import contextlib
import gc
import importlib
import os
import secrets
import signal
import socket
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pytest
from children import UNFINISHED, die_with
from conftest import Outcome

from allreduce_bench.bench.cluster import mpi
from allreduce_bench.bench.cluster.fabric import network
from allreduce_bench.cli import invoke
from allreduce_bench.errors import Unsupported

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]
TORCHRUN += ["--log-dir", os.devnull]  # otherwise torchrun leaves a folder in /tmp


def need_fabric():
    if network.obstacle():
        pytest.skip(network.obstacle())


def need_open_mpi():
    need_mpi()
    if not mpi.installed().is_open_mpi:
        pytest.skip(f"this needs Open MPI, not {mpi.installed().library}")


def need_mpi():
    try:
        mpi.launcher(), mpi.installed()
    except Unsupported as reason:
        pytest.skip(str(reason))


def mpirun(ranks, *options):
    need_mpi()
    lenient = ["--allow-run-as-root", "--oversubscribe"] if mpi.installed().is_open_mpi else []
    return [mpi.launcher(), *lenient, *options, "-n", str(ranks)]


def free_port():
    """Below those that the kernel or arb hands out, so that it is still free when it is used."""
    while True:
        port = 10_000 + secrets.randbelow(10_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


class Forked:
    """Runs `function` in a fork of this process, which spares each test the import of torch.

    A fork that the test does not wait for with `finish` is killed when the test ends.
    """

    def __init__(self, function, cwd, env=()):
        importlib.import_module("torch.distributed")
        self._files = [tempfile.TemporaryFile("w+") for _ in range(2)]  # noqa: SIM115
        parent = os.getpid()
        self.pid = os.fork()
        if self.pid:
            UNFINISHED.add(self.pid)
            return
        code = 70
        try:
            die_with(parent)
            gc.freeze()  # one scan of pytest's objects would stall this process for half a second
            os.setsid()
            os.chdir(cwd)
            os.environ.update(env, COLUMNS="80")
            for number, file in enumerate(self._files, 1):
                os.dup2(file.fileno(), number)
            sys.stdout, sys.stderr = (open(n, "w", closefd=False) for n in (1, 2))  # noqa: SIM115
            code = function() or 0
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(code)

    def finish(self):
        code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        UNFINISHED.remove(self.pid)
        texts = []
        for file in self._files:
            with file:
                file.seek(0)
                texts.append(file.read())
        return Outcome(code, *texts)


def begin(line, cwd, env=(), before=lambda: None):
    """Start `arb run LINE`; `before` may patch the child."""

    def run():
        before()
        return invoke(["run", *line.split()])

    return Forked(run, cwd, env)


def run(line, cwd, **how):
    return begin(f"{line} --csv -", cwd, **how).finish()


def by_algo(outcome):
    return {row["algo"]: row for row in outcome.rows}


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def freeze(pid):
    """Stop a process, and return once every one of its threads stands still."""

    def states():
        files = Path(f"/proc/{pid}/task").glob("*/stat")
        return {file.read_text().rpartition(")")[2].split()[0] for file in files}

    os.kill(pid, signal.SIGSTOP)
    until(lambda: states() == {"T"})


def processes_in(folder):
    """The other live processes whose working directory is `folder`, oldest first."""
    if not Path("/proc/self").is_dir():
        pytest.skip("this reads /proc")
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            if (entry / "cwd").readlink() == folder.resolve() and int(entry.name) != os.getpid():
                began = int((entry / "stat").read_text().rpartition(")")[2].split()[19])
                found.append((began, int(entry.name)))
        except OSError:
            continue
    return [pid for _, pid in sorted(found)]
