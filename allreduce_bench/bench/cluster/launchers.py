"""This module recognises the launcher that started this process, from the environment."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from allreduce_bench.bench.cluster import pmix
from allreduce_bench.errors import InputError

# Each launcher's variables for the rank, size, local rank and local size. Launchers nest (torchrun
# inside srun), so the innermost comes first. A batch script has SLURM_PROCID even without srun, so
# srun is recognised by the variables of its job step.
_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_SRUN = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE")
_HYDRA = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
_PALS = ("PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE")
_VARIABLES = (
    ("torchrun", _TORCHRUN),
    ("mpirun", [f"OMPI_COMM_WORLD_{n}" for n in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]),
    ("mpiexec", _HYDRA),
    ("mpiexec", _PALS),
    ("srun", _SRUN),
    ("mpiexec", ("PMI_RANK", "PMI_SIZE", "", "")),  # any other with PMI
)
_INTERACTIVE_STEP = 0xFFFFFFF0  # salloc's shell is a step too, numbered above this


@dataclass(frozen=True)
class Launcher:
    """This describes the launcher that started arb, such as mpirun, srun or torchrun.

    It also holds the job's size and this process's rank in the job.
    """

    name: str
    rank: int
    size: int
    local_rank: int
    one_host: bool

    @property
    def is_mpi(self) -> bool:
        return self.name in ("mpirun", "mpiexec")

    @property
    def has_store(self) -> bool:
        """Return whether the launcher provides torch's store, where the ranks can meet."""
        return self.name == "torchrun"

    @property
    def starts_mpi(self) -> bool:
        return not self.has_store

    @property
    def outlives_ranks(self) -> bool:
        """Return whether, by default, the other ranks keep running when one rank dies."""
        return self.name == "srun"


def detect(env: Mapping[str, str] = os.environ) -> Launcher | None:
    """Return the launcher that started this process, or None if no launcher did."""
    for name, variables in _VARIABLES:
        rank, size, local_rank, local_size = variables
        needed = (rank, size, local_rank) if variables in (_HYDRA, _PALS) else (rank, size)
        if not env.keys() >= set(needed) or _echoes_srun(variables, env):
            continue
        try:
            numbers = int(env[rank]), int(env[size]), int(env.get(local_rank, 0))
            if variables is _SRUN and _is_in_a_shell(env):
                return None
        except ValueError:
            numbers = (0, 0, 0)
        if not 0 <= numbers[0] < numbers[1]:
            raise InputError(
                f"{rank}={env[rank]} and {size}={env[size]} name no rank of a {name} job; "
                "correct them, or unset them to let arb start its own ranks"
            )
        return Launcher(name, *numbers, one_host=env.get(local_size) == env[size])
    return _from_pmix(env["PMIX_RANK"]) if "PMIX_RANK" in env else None


def outside_any_job(env: Mapping[str, str]) -> dict[str, str]:
    """Return `env` without the variables that torchrun, MPI launchers, Slurm and PBS set.

    A child process that gets the result does not mistake itself for a rank of the current job.
    """
    of_a_job = re.compile(
        r"(RANK|WORLD_SIZE|MASTER_ADDR|MASTER_PORT)$|(OMPI_COMM_WORLD|PMIX?(?!_MCA)|SLURM|PBS)_"
    )
    return {name: value for name, value in env.items() if not of_a_job.match(name)}


def _echoes_srun(variables: object, env: Mapping[str, str]) -> bool:
    """Return whether a launcher's `variables` are set only because srun started this process.

    Enroot's hook for torch sets torchrun's variables, and Slurm's PMI plugins set the PMI
    variables. In both cases the real launcher is srun.
    """
    if variables is _TORCHRUN:
        same = [env[name] for name in _TORCHRUN[:2]] == [env.get(name) for name in _SRUN[:2]]
        return same and "TORCHELASTIC_RUN_ID" not in env
    return variables is _PALS and _SRUN[1] in env


def _is_in_a_shell(env: Mapping[str, str]) -> bool:
    """Return whether the user started arb from an interactive Slurm shell, and not with srun.

    A shell from `salloc` or `srun --pty bash` is itself a Slurm step, so its commands have the same
    variables as ranks do. SLURM_PTY_PORT does not settle the question, because real steps inherit
    it from such a shell. So this also compares process groups: an interactive shell gives each
    command a group of its own.
    """
    if int(env.get("SLURM_STEP_ID", 0)) > _INTERACTIVE_STEP:
        return True
    if "SLURM_PTY_PORT" not in env or env["SLURM_PROCID"] != "0":
        return False
    try:
        return env[_SRUN[1]] == "1" or os.getpgid(int(env["SLURM_TASK_PID"])) != os.getpgrp()
    except (KeyError, OSError):
        return True


def _from_pmix(rank: str) -> Launcher:
    """Ask the PMIx server about the job, for a launcher that sets only PMIX_RANK."""
    if not (rank.isdecimal() and (job := pmix.job_layout())):
        raise InputError(
            f"PMIX_RANK={rank} is set, but no PMIx server gives the job's size; load the "
            "launcher's MPI or PMIx library, or unset PMIX_RANK to let arb start its own ranks"
        )
    one_host = job.local_size == job.size
    return Launcher("mpiexec", int(rank), job.size, job.local_rank, one_host)


def first_host(nodelist: str) -> str:
    """Return the first host name in a Slurm node list such as 'gpu[03-08,11],cpu1'."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodelist).split(",")[0]
