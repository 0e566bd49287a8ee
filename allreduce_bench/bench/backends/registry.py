"""This registry finds the backends in this folder, and the environment variables they read."""

import re
from collections.abc import Mapping

from allreduce_bench.bench import backends
from allreduce_bench.bench.backends.base import Backend
from allreduce_bench.bench.cluster.launchers import Launcher
from allreduce_bench.specs import defined_in

BACKENDS: dict[str, type[Backend]] = dict(defined_in(backends, Backend))
# These change the memory that torch gives to a library, or how its kernels are launched.
_OF_A_GPU = (
    "PYTORCH_((CUDA_|HIP_)?ALLOC_CONF|NO_(CUDA|HIP)_MEMORY_CACHING)$|"
    "CUDA_(LAUNCH_BLOCKING|DEVICE_MAX_CONNECTIONS)$"
)
_PRIVATE = re.compile(r"(?<!p)key|token|secret|passw|precondition|_uri", re.IGNORECASE)


def default_backend(
    launcher: Launcher | None = None, gpu_each: bool = False, transport: str = "p2p"
) -> type[Backend]:
    """Return the most preferred backend that suits the launcher, the GPUs and the transport."""
    fitting = (
        backend
        for backend in BACKENDS.values()
        if backend.is_default(launcher, gpu_each) and transport in backend.transport_type.transports
    )
    return max(fitting, key=lambda backend: backend.preference)


def library_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the environment variables that configure Gloo, MPI, NCCL or the use of GPUs.

    A variable is left out if its name suggests a secret, such as a key or a token.
    """
    known = re.compile("|".join([_OF_A_GPU, *(each.variables for each in BACKENDS.values())]))
    return {n: v for n, v in environment.items() if known.match(n) and not _PRIVATE.search(n)}


def tuning_variables(
    name: str, environment: Mapping[str, str], on_gpu: bool = False
) -> dict[str, str]:
    """Return the variables that change how the named backend behaves."""
    backend = BACKENDS.get(name, Backend)
    counted = f"{backend.variables}|{_OF_A_GPU}" if on_gpu else backend.variables
    return {
        variable: value
        for variable, value in library_variables(environment).items()
        if re.match(counted, variable) and not re.search(backend.bookkeeping, variable)
    }
