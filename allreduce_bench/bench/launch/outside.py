"""This module runs arb in the processes that torchrun, mpirun or srun has started.

Every process becomes a worker. Rank 0 also forks the coordinator, which plans, writes the rows and
prints. As a separate process, the coordinator outlives a frozen or dead rank 0 and can report it.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NoReturn

from allreduce_bench.bench.cluster import gpus, mpi
from allreduce_bench.bench.cluster.control.admission import dial
from allreduce_bench.bench.cluster.control.identity import Identity, Unproved
from allreduce_bench.bench.cluster.control.messages import Beat, Launched
from allreduce_bench.bench.cluster.control.workers import JOIN_SECONDS, Workers
from allreduce_bench.bench.cluster.interfaces import interfaces, is_loopback
from allreduce_bench.bench.cluster.launchers import Launcher
from allreduce_bench.bench.launch import rendezvous
from allreduce_bench.bench.launch.allocation import Allocation, connected, interruptible
from allreduce_bench.bench.launch.local import allow_many_files
from allreduce_bench.bench.measure import worker
from allreduce_bench.bench.measure.coordinator import Coordinator, LaunchHistory
from allreduce_bench.bench.measure.setting import Process, Setting
from allreduce_bench.errors import ArbError, InputError, guard
from allreduce_bench.plan.plugins import Plugin
from allreduce_bench.runtime.hosts import hosts_of


@dataclass(frozen=True)
class JobRequest:
    """This is what one process has read from its own command line, before it joins the others."""

    fingerprint: Mapping[str, str] = field(default_factory=dict)  # flags that all ranks must share
    plugins: tuple[Plugin, ...] | None = ()  # None, with no fingerprint, to take rank 0's job
    threads: bool = False  # several threads will call the library
    timeout: float = 0.0
    refusal: str = ""  # what is wrong with the flags, if anything


def join_seconds() -> float:
    """Return how many seconds the ranks may take to join the job."""
    try:
        return float(os.environ.get("ARB_JOIN_SECONDS", JOIN_SECONDS))
    except ValueError:
        raise InputError("ARB_JOIN_SECONDS must be a number of seconds") from None


class Outside(Allocation):
    """This allocation uses the processes that torchrun, mpirun or srun has started."""

    def __init__(self, launcher: Launcher, workers: Workers) -> None:
        self.launcher, self._workers = launcher, workers
        self.orderly, self._history = True, LaunchHistory()
        launched = _launched(workers)
        groups = {g: n for n, g in enumerate(dict.fromkeys(e.group for e in launched.values()))}
        workers.number(
            sorted(launched, key=lambda r: (groups[launched[r].group], launched[r].local_rank))
        )
        hosts = hosts_of([hello.view for hello in workers.hellos.values()])
        self._processes = []
        for host, hello, each in zip(hosts, workers.hellos.values(), _launched(workers).values()):
            # Where the launcher has bound each rank to its own GPU, that is device 0.
            index = each.local_rank % len(each.gpus) if each.gpus else None
            gpu = None if index is None else each.gpus[index]
            self._processes.append(Process(host, groups[each.group], gpu, index, hello.rank))

    @property
    def gpus(self) -> int:
        return len({(process.host, process.gpu.uuid) for process in self._processes if process.gpu})

    def processes(self, count: int, device: str) -> tuple[Process, ...]:
        used = self._processes[:count]
        return tuple(p if device == "cuda" else replace(p, gpu=None, gpu_index=None) for p in used)

    @contextlib.contextmanager
    def launch(self, setting: Setting) -> Iterator[Coordinator]:
        """Form a new group of the existing processes, and yield its coordinator.

        No process is started. A worker that only imitated a crash in an earlier launch takes part
        again.
        """
        workers, self.orderly = self._workers, False
        workers.closed -= set(workers.connected)
        coordinator = connected(Coordinator(workers, setting, history=self._history))
        yield coordinator
        if not coordinator.intact:
            coordinator.abort()
        self.orderly = len(workers.connected) == len(self._processes) and not self._history.lost


def serve(launcher: Launcher, job: JobRequest, body: Callable[[Allocation], int]) -> NoReturn:
    """Make this process a worker. On rank 0, also fork the coordinator, which runs `body`."""
    allow_many_files()
    mpi.keep_revocable()
    invitation, coordinator, seconds = None, 0, join_seconds()
    identify = rendezvous.identify(launcher, seconds)
    if launcher.rank == 0:
        listener, invitation = rendezvous.listen(launcher)
        sys.stdout.flush()
        identity = identify(invitation.token)
        identity.create()
        if (coordinator := os.fork()) == 0:
            _coordinate(launcher, Workers(listener, identity, job.timeout), identity, seconds, body)
        listener.close()
    os.dup2(2, 1)
    # MPI's start waits for every rank, with no limit of its own.
    watchdog = threading.Timer(seconds + 5, os._exit, [1])
    watchdog.daemon = True
    watchdog.start()
    try:
        invitation = rendezvous.spread(launcher, invitation, job.threads, seconds)
        identity = identify(invitation.token)
        channel = dial(invitation[:2], identity, seconds)
    except ArbError as error:
        if coordinator:
            os.kill(coordinator, signal.SIGKILL)
            identity.remove()
        elif not _prints(launcher, error):
            time.sleep(1)  # another rank is printing it, and must not be ended first
            os._exit(error.exit_code)
        raise
    watchdog.cancel()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    group = f"{socket.gethostname()} {os.environ.get('GROUP_RANK', '')}"
    fingerprint = tuple(job.fingerprint.items())
    launched = Launched(launcher.local_rank, group, tuple(gpus.gpus()), fingerprint, job.refusal)
    networks = [] if is_loopback(invitation.host) else interfaces()
    beat = Beat(invitation.host, seconds, seconds, speaks=launcher.local_rank == 0)
    worker.serve(
        channel, launcher.rank, networks, launched=launched, plugins=job.plugins, beat=beat
    )


def _prints(launcher: Launcher, error: ArbError) -> bool:
    """Return whether this rank should print `error`, the reason why it could not join the job.

    Many ranks meet the same error, and it should not be printed by all of them. Rank 0 does not
    call this function, because it always prints its error.
    """
    if isinstance(error, Unproved):  # only its own host knows
        return launcher.local_rank == 0
    return launcher.rank == 1 and not isinstance(error, InputError)


def _launched(workers: Workers) -> dict[int, Launched]:
    return {rank: hello.launched for rank, hello in workers.hellos.items() if hello.launched}


def _coordinate(
    launcher: Launcher,
    workers: Workers,
    identity: Identity,
    seconds: float,
    body: Callable[[Allocation], int],
) -> NoReturn:
    """Be the coordinator: admit all workers, run `body`, and exit with its exit code."""
    allocations: list[Outside] = []
    parent = os.getppid()

    def check() -> None:
        if os.getppid() != parent:
            raise ArbError("rank 0 ended before the run began")

    def run() -> int:
        with interruptible():
            workers.keep_alive()
            try:
                workers.admit(launcher.size, seconds, check)
            finally:
                identity.remove()
            _require_one_job(_launched(workers))
            allocations.append(Outside(launcher, workers))
            return body(allocations[0])

    code = 1
    try:
        code = guard(run)
        sys.stdout.flush()
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        workers.dismiss(code, orderly=allocations[0].orderly if allocations else code == 2)
        os._exit(code)


def _require_one_job(jobs: Mapping[int, Launched]) -> None:
    """Raise InputError if any rank has invalid flags, or was given another job than rank 0."""
    for rank, each in jobs.items():
        if each.refusal:
            raise InputError(each.refusal if rank == 0 else f"on rank {rank}: {each.refusal}")
        for key, value in jobs[0].job:
            if each.job and (key, value) not in each.job:
                raise InputError(
                    f"ranks 0 and {rank} were given different jobs: they differ in {key}; "
                    "start every rank with the same flags, files and version of arb"
                )
