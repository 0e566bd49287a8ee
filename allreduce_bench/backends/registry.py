"""Every backend by name."""

import re
from collections.abc import Mapping

_VARIABLES = {"gloo": r"(TORCH_)?GLOO_", "nccl": r"(TORCH_)?NCCL_", "mpi": r"OMPI_MCA_|I_MPI_"}


def tuning_variables(backend: str, environment: Mapping[str, str]) -> dict[str, str]:
    """Those of `environment` that change how the named backend behaves."""
    pattern = _VARIABLES.get(backend)
    return {name: v for name, v in environment.items() if pattern and re.match(pattern, name)}
