"""This module is arb's own launcher, which runs every node as a process on this machine."""

import contextlib
import functools
import json
import multiprocessing
import os
import resource
import secrets
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping

from allreduce_bench.bench.cluster import gpus
from allreduce_bench.bench.cluster.control.identity import Secret
from allreduce_bench.bench.cluster.control.workers import JOIN_SECONDS, Workers
from allreduce_bench.bench.cluster.fabric import network
from allreduce_bench.bench.launch import child, mpiexec
from allreduce_bench.bench.launch.allocation import Allocation, connected
from allreduce_bench.bench.measure.coordinator import Coordinator
from allreduce_bench.bench.measure.setting import Process, Setting
from allreduce_bench.errors import ArbError
from allreduce_bench.runtime.hosts import Host, HostView, hosts_of

MAX_PROCESSES = 256


class Local(Allocation):
    """This allocation starts new worker processes on this machine for every launch."""

    @functools.cached_property
    def host(self) -> Host:
        return hosts_of([HostView.here()])[0]

    @functools.cached_property
    def _gpus(self) -> list[gpus.Gpu]:
        """Return this machine's GPUs.

        A child process lists them. CUDA starts threads, and with threads this process could no
        longer enter the namespaces of the emulated network.
        """
        if not gpus.has_gpu_driver():
            return []
        code = f"import json, {gpus.__name__} as m; print(json.dumps(list(map(vars, m.gpus()))))"
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        found = [] if done.returncode else json.loads(done.stdout.splitlines()[-1])
        return [gpus.Gpu(**gpu) for gpu in found]

    @property
    def gpus(self) -> int:
        return len(self._gpus)

    def processes(self, count: int, device: str) -> tuple[Process, ...]:
        gpus = self._gpus if device == "cuda" else []
        if gpus:
            return tuple(
                Process(self.host, 0, gpus[n % len(gpus)], n % len(gpus)) for n in range(count)
            )
        return (Process(self.host),) * count

    def variables(self, setting: Setting) -> Mapping[str, str]:
        if setting.backend.mpi_job:
            return mpiexec.variables(setting)
        return os.environ | dict(setting.variables)

    @contextlib.contextmanager
    def launch(self, setting: Setting) -> Iterator[Coordinator]:
        count = len(setting.processes)
        allow_many_files()
        with contextlib.ExitStack() as stack:
            fabric, host, networks = None, "127.0.0.1", []
            if setting.rate_mbit:
                fabric, host = network.Fabric(setting.topology, setting.rate_mbit), network.HUB
                stack.callback(fabric.close)
                networks = [fabric.namespace(node) for node in range(count)]
            elif setting.backend.mpi_job and setting.device == "cpu":
                mpiexec.prefer_private_network()
            listener = stack.enter_context(socket.create_server((host, 0), backlog=count))
            port, token = listener.getsockname()[1], secrets.token_hex(16)
            ticket = child.Ticket(host, port, token, networks, dict(setting.variables))
            start_ranks = mpiexec.workers if setting.backend.mpi_job else _Children
            ranks = start_ranks(setting, ticket)
            workers, orderly = Workers(listener, Secret(ticket.token), setting.timeout), False
            try:
                workers.admit(count, JOIN_SECONDS + setting.timeout, ranks.check)
                pids = {node: hello.pid for node, hello in workers.hellos.items()}
                coordinator = connected(Coordinator(workers, setting, fabric, pids))
                yield coordinator
                orderly = coordinator.intact
            finally:
                if not orderly:
                    for node in workers.connected:
                        with contextlib.suppress(ProcessLookupError):
                            os.kill(workers.hellos[node].pid, signal.SIGKILL)
                workers.dismiss(0, orderly)
                ranks.end(orderly)


def allow_many_files() -> None:
    """Raise the limit on open files.

    Gloo holds a socket for every peer, and the coordinator holds one for every node.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))


class _Children:
    """This starts and ends the worker processes of Gloo and NCCL, which need no mpiexec.

    On Linux, CPU workers are forked, so that they share one import of torch, which takes seconds.
    Other workers are spawned.
    """

    def __init__(self, setting: Setting, ticket: child.Ticket) -> None:
        forks = sys.platform == "linux" and setting.device == "cpu"
        method = os.environ.get("ARB_START_METHOD", "fork" if forks else "spawn")
        if method == "fork":
            setting.backend.preload()
        sys.stdout.flush()
        make = multiprocessing.get_context(method).Process  # type: ignore[attr-defined]
        nodes = range(len(setting.processes))
        self._processes = [make(target=child.work, args=(ticket, n), daemon=True) for n in nodes]
        for process in self._processes:
            process.start()

    def check(self) -> None:
        """Raise ArbError if a worker has ended before it joined."""
        for node, process in enumerate(self._processes):
            if process.exitcode is not None:
                raise ArbError(f"rank {node} ended with status {process.exitcode} before it joined")

    def end(self, orderly: bool) -> None:
        """Kill the workers. After an `orderly` run, first give each some seconds to exit."""
        for process in self._processes:
            process.join(4 if orderly else 0)
            process.kill()
        for process in self._processes:
            process.join()
