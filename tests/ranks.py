"""Run a test module's scenarios on several ranks, in one launch, and collect what each returned.

A scenario is a function of the rank. As a script: `ranks.py MODULE LIST FOLDER [RANKS]`, where
without RANKS the processes come from mpiexec.
"""

import contextlib
import importlib
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from children import die_with, kill_group, started


def launch(module, scenarios, ranks, folder, mpi=False, timeout=200):
    """Return, for each scenario's name, every rank's traceback, or None where it passed.

    However the launch ends, no rank is left running.
    """
    from allreduce_bench.runtime.machine import loopback

    command = [sys.executable, __file__, module, scenarios, str(folder)]
    if mpi:
        from real import mpirun

        command = [*mpirun(ranks), *command]
    else:
        command.append(str(ranks))
    env = {"GLOO_SOCKET_IFNAME": loopback(), "OMP_NUM_THREADS": "1", "OMPI_MCA_btl": "^tcp"}
    with (
        tempfile.TemporaryFile("w+") as log,
        started(command, env=os.environ | env, stdout=log, stderr=log) as launcher,
    ):
        with contextlib.suppress(subprocess.TimeoutExpired):
            launcher.wait(timeout)
        kill_group(launcher.pid)  # which holds whatever the scenarios forked
        log.seek(0)
        assert launcher.returncode is not None, f"the ranks took over {timeout} s:\n{log.read()}"
        assert launcher.returncode == 0, log.read()
    found = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]
    return {name: [each[name] for each in found] for name in found[0]}


def world():
    """Return MPI's world communicator in a scenario under MPI, and otherwise None."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi.COMM_WORLD if mpi else None


def meet():
    """Wait for all ranks of the launch, in the library's own barrier."""
    world().Barrier() if world() else sys.modules["torch.distributed"].barrier()


def require_passed(outcomes):
    assert not any(outcomes), "\n".join(filter(None, outcomes))


@contextlib.contextmanager
def rank_0_first(rank, name):
    """Keep the other ranks out of the block until rank 0 has left it.

    So the calls that rank 0 starts in the block are still pending at its end. `name` must be new.
    """
    from real import until

    left = Path(f"rank 0 left {name}")
    if rank != 0:
        until(left.exists)
    try:
        yield
    finally:
        left.touch()


def _play(scenarios, rank, folder):
    outcomes = {}
    for scenario in scenarios:
        try:
            scenario(rank)
            outcomes[scenario.__name__] = None
        except BaseException:
            outcomes[scenario.__name__] = f"rank {rank}: {traceback.format_exc()}"
    Path(folder, f"{rank}.json").write_text(json.dumps(outcomes))


def _torch_rank(scenarios, rank, ranks, folder, connected):
    die_with(multiprocessing.parent_process().pid)
    import torch.distributed as dist

    backend = getattr(sys.modules[scenarios[0].__module__], "BACKEND", "gloo")
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=ranks)
    connected.wait(60)  # a scenario that ends the group would break a peer that still connects
    _play(scenarios, rank, folder)


def _main(module, name, folder, ranks=None):
    die_with(os.getppid())  # under mpiexec, a rank is not in the launcher's process group
    scenarios = getattr(importlib.import_module(module), name)
    os.chdir(folder)
    if ranks is None:
        from mpi4py import MPI

        return _play(scenarios, MPI.COMM_WORLD.rank, folder)
    import torch  # noqa: F401  (once, before the fork)

    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    connected = context.Barrier(int(ranks))
    processes = [
        context.Process(target=_torch_rank, args=(scenarios, rank, int(ranks), folder, connected))
        for rank in range(int(ranks))
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return int(any(process.exitcode != 0 for process in processes))


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
