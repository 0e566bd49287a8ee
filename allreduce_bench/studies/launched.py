"""Starts a command that runs ranks, under arb's own launcher or an outside one such as mpirun."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from allreduce_bench.bench.cluster import launchers, mpi
from allreduce_bench.bench.launch import outside
from allreduce_bench.bench.launch.allocation import Allocation, interruptible
from allreduce_bench.bench.launch.local import Local
from allreduce_bench.bench.results.folder import INFO
from allreduce_bench.errors import ArbError, InputError, describe
from allreduce_bench.plan.registry import Registry
from allreduce_bench.studies.options import Options
from allreduce_bench.topology.load import load_topology


def start(
    read: Callable[[], Options],
    body: Callable[[Options, Allocation], int],
    resume: str | None = None,
) -> int:
    """Read the options with `read`, run `body` on them in one process, and return its exit code.

    Under a launcher such as mpirun, every rank calls this function and serves as a worker, and the
    function exits the process instead of returning. `resume` is the run folder of `--resume`, which
    holds the flags. That folder needs to exist only on rank 0's host.
    """
    launcher = launchers.detect()
    if launcher is None:
        with interruptible():
            return body(read(), Local())
    if resume and launcher.rank and not Path(resume, INFO).exists():
        outside.serve(
            launcher, outside.JobRequest(plugins=None, threads=mpi.tolerant()), lambda _: 0
        )
    try:
        options = read()
        registry = Registry.load(options.plugin)
        threads = launcher.is_mpi and (options.recovers or _has_copies(options, registry, launcher))
        job = outside.JobRequest(options.fingerprint, registry.plugins, threads, options.timeout)
    except (ArbError, OSError) as error:  # still join, so that one rank alone reports it
        message = describe(error) if isinstance(error, OSError) else str(error)
        outside.serve(launcher, outside.JobRequest(refusal=message), lambda _: InputError.exit_code)
    outside.serve(launcher, job, lambda allocation: body(options, allocation))


def refuse(message: str) -> int:
    """Report `message` as a usage error. Under a launcher, only one rank prints it."""

    def fail(*_: object) -> NoReturn:
        raise InputError(message) from None

    return start(fail, fail)


def _has_copies(options: Options, registry: Registry, launcher: launchers.Launcher) -> bool:
    """Guess whether any plan runs redundant schedules at once, which needs MPI_THREAD_MULTIPLE.

    It is only a guess, since MPI must start before any case is planned. If the guess is no and a
    case needs threads after all, that case is refused.
    """
    for text in {point.topo for point in options.points}:
        for spec in options.algo:
            with contextlib.suppress(ArbError):
                topology = load_topology(text, launcher.size)
                if len(registry.plan(spec, topology, 1 << 20, 4).schedules) > 1:
                    return True
    return False
