"""This module lists and runs the checks of `arb doctor`.

The checks try each backend, transport and launcher, and say how to fix what fails.
"""

import importlib.util
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from allreduce_bench.bench.cluster import gpus
from allreduce_bench.bench.launch.allocation import interruptible
from allreduce_bench.runtime import machine
from allreduce_bench.specs import choose
from allreduce_bench.studies.doctor import host, mpi, torch_backend
from allreduce_bench.studies.doctor.trials import ARB, BRIEF_RUN, CHILD, Checkup, Trials, judge

Check = Callable[[Trials], Checkup]

_OWN = [sys.executable, *ARB, *BRIEF_RUN]
_GLOO = ["--backend", "gloo"]
_TORCH = "see that `python -c 'import torch.distributed'` works; if not, install torch again"
_AT_ONCE = 4  # the most checks that run together; each holds a few copies of torch in memory


def _with_torch(check: Check) -> Check:
    def checked(trials: Trials) -> Checkup:
        if importlib.util.find_spec("torch") is None:
            return Checkup("absent", "torch is not installed", "`pip install torch`")
        return check(trials)

    return checked


def _gloo(trials: Trials) -> Checkup:
    ending = trials.run([*_OWN, *_GLOO, "--ranks", "2"])
    return judge(ending, "2 ranks of arb's own launcher", _TORCH)


def _shm(trials: Trials) -> Checkup:
    if host.core(trials).status != "ok":
        return Checkup("absent", "shared memory needs arb's C core", "see `arb doctor core`")
    ending = trials.run([*_OWN, *_GLOO, "--ranks", "2", "--transport", "shm"])
    return judge(ending, "2 ranks in shared memory", "fix gloo first; or use --transport p2p")


def _tcp(trials: Trials) -> Checkup:
    if host.core(trials).status != "ok":
        return Checkup("absent", "arb's own sockets need its C core", "see `arb doctor core`")
    ending = trials.run([*_OWN, *_GLOO, "--ranks", "2", "--transport", "tcp"])
    return judge(ending, "2 ranks on arb's own sockets", "fix gloo first; or use --transport p2p")


def _nccl(trials: Trials) -> Checkup:
    if not gpus.has_gpu_driver():
        fix = "if there is one, install its driver; in Docker add --gpus all"
        return Checkup("absent", "no GPU", fix)
    ending = trials.run([*CHILD, "gpus"])
    if not ending.answers:
        return Checkup("failed", ending.reason, _TORCH)
    found, install = ending.answers[0], "install a build of torch that suits the GPU's driver"
    if not found["built"]:
        return Checkup(
            "warning", f"there is a GPU, but torch {found['torch']} is for CPUs", install
        )
    if not found["count"] and "CUDA_VISIBLE_DEVICES" in os.environ:
        return Checkup("absent", "CUDA_VISIBLE_DEVICES leaves no GPU", "correct or unset it")
    if not found["count"]:
        return Checkup("failed", f"torch {found['torch']} cannot use the GPU's driver", install)
    ranks = min(2, found["count"])
    return judge(
        trials.run([*_OWN, "--backend", "nccl", "--ranks", str(ranks)]),
        f"{ranks} of {found['count']} GPUs",
        "NCCL_DEBUG=WARN with `arb run --backend nccl` says more; if it hangs, try "
        "NCCL_P2P_DISABLE=1, and see `arb doctor dev-shm`",
    )


def _torchrun(trials: Trials) -> Checkup:
    ending = trials.run([*CHILD, "torchrun", "--nproc-per-node=2", *ARB, *BRIEF_RUN, *_GLOO])
    return judge(ending, "2 ranks", f"check any PET_* and TORCHELASTIC_* variables; {_TORCH}")


def _srun(trials: Trials) -> Checkup:
    if not (path := shutil.which("srun")):
        return Checkup("absent", "no Slurm")
    if "SLURM_JOB_ID" not in os.environ:
        return Checkup("absent", "not tried outside an allocation", "`salloc arb doctor srun`")
    job = {k: v for k, v in os.environ.items() if k.startswith("SLURM_") and "STEP" not in k}
    step = [os.path.abspath(path), "--nodes=1", "--ntasks=2", "--overlap", "--overcommit"]
    # The step may land on another host, which sees this folder but not this host's /tmp.
    shared = os.getcwd() if os.access(".", os.W_OK) else None
    fix = "see that `srun --overlap -n 2 hostname` works, and that the nodes see this Python"
    return judge(trials.run([*step, *_OWN, *_GLOO], job, shared), "2 ranks on one node", fix)


def _fabric(trials: Trials) -> Checkup:
    for obstacle in trials.run([*CHILD, "fabric"]).answers:
        if obstacle["cause"]:
            return Checkup("absent", obstacle["cause"], obstacle["fix"])
    ending = trials.run([*_OWN, *_GLOO, "--topo", "ring", "--ranks", "2", "--emulate", "100mbit"])
    return judge(ending, "2 ranks on an emulated link", "fix gloo first; or use --no-emulate")


CHECKS: dict[str, Check] = {
    "core": host.core,
    "interface": host.interface,
    "hostname": host.hostname,
    "dev-shm": host.shared_memory,
    "gloo": _with_torch(_gloo),
    "mpi": mpi.backend,
    "nccl": _with_torch(_nccl),
    "shm": _with_torch(_shm),
    "tcp": _with_torch(_tcp),
    "torch-backend": _with_torch(torch_backend.build_and_try),
    "torchrun": _with_torch(_torchrun),
    "mpiexec": mpi.launcher,
    "srun": _with_torch(_srun),
    "fabric": _with_torch(_fabric),
}


@contextmanager
def examine(names: Sequence[str], seconds: float) -> Iterator[Iterator[tuple[str, Checkup]]]:
    """Start the checks in `names`, or all checks if `names` is empty.

    The `with` block gets an iterator of (name, verdict) pairs, in the order in which the checks
    were started. Several checks run at once, and each of their commands has `seconds` to finish.
    Leaving the block ends the checks that are still running.
    """
    chosen = {name.lower(): choose(name.lower(), CHECKS, "check") for name in names} or CHECKS
    trials = Trials(seconds, are_named=bool(names))
    with interruptible(), ThreadPoolExecutor(min(_AT_ONCE, machine.cores() + 1)) as pool:
        try:
            yield zip(chosen, pool.map(lambda check: check(trials), chosen.values()))
        finally:
            trials.cancelled.set()
            pool.shutdown(cancel_futures=True)
