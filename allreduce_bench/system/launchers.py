"""Recognise the launcher that started this process, from its environment."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from allreduce_bench.errors import InputError

# Launchers nest (torchrun inside srun), so the innermost comes first. A batch script has
# SLURM_PROCID without srun, which is why Slurm is known by its step variable.
_VARIABLES = {
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "mpirun": tuple(f"OMPI_COMM_WORLD_{n}" for n in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    "mpiexec": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
}
_INTERACTIVE_STEP = 0xFFFFFFF0  # salloc's shell is a step too, numbered above this


@dataclass(frozen=True)
class Launcher:
    name: str
    rank: int
    size: int
    local_rank: int
    one_host: bool

    @property
    def is_mpi(self) -> bool:
        return self.name in ("mpirun", "mpiexec")

    @property
    def starts_mpi(self) -> bool:
        return self.name != "torchrun"

    @property
    def outlives_ranks(self) -> bool:
        """Whether the others go on, by default, when one rank dies."""
        return self.name == "srun"


def detect(env: Mapping[str, str] = os.environ) -> Launcher | None:
    for name, (rank, size, local_rank, local_size) in _VARIABLES.items():
        if rank not in env or size not in env:
            continue
        if name == "mpiexec" and local_rank not in env and "SLURM_STEP_NUM_TASKS" in env:
            continue  # srun --mpi=pmi2 sets Hydra's first two variables
        try:
            numbers = int(env[rank]), int(env[size]), int(env.get(local_rank, 0))
            shell = "SLURM_PTY_PORT" in env and numbers[1] == 1
            if name == "srun" and (shell or int(env.get("SLURM_STEP_ID", 0)) > _INTERACTIVE_STEP):
                return None
        except ValueError:
            numbers = (0, 0, 0)
        if not 0 <= numbers[0] < numbers[1]:
            raise InputError(
                f"{rank}={env[rank]} and {size}={env[size]} name no rank of a {name} job; "
                "correct them, or unset them to let arb start its own ranks"
            )
        return Launcher(name, *numbers, one_host=env.get(local_size) == env[size])
    return None


def first_host(nodelist: str) -> str:
    """The first name of a Slurm list such as 'gpu[03-08,11],cpu1'."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodelist).split(",")[0]
