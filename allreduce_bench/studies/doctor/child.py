"""This module holds the functions of `arb doctor` that run in a child process.

They need a child because they load libraries, or change the process that runs them. The first
argument of the child names the function, and the function's result is printed as JSON.
"""

import importlib
import ipaddress
import json
import os
import socket
import sys
import warnings
from pathlib import Path

from allreduce_bench.errors import guard, one_line


def mpi_library() -> object:
    """Return the name and file of the MPI library, or the reason why none loads."""
    from allreduce_bench.bench.cluster import mpi

    os.environ["MPI4PY_RC_INITIALIZE"] = "false"
    try:
        importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        return {"missing": one_line(error)}
    return {"name": mpi.library(), "file": mpi.library_file()}


def mpi_world() -> object:
    from mpi4py import MPI

    return {"size": MPI.COMM_WORLD.size}


def gpus() -> object:
    import torch

    built = bool(torch.version.cuda or torch.version.hip)
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return {"torch": torch.__version__, "built": built, "count": count}


def hostname() -> object:
    """Return the address that this host's name resolves to, and whether it is loopback.

    Gloo offers this address to other hosts by default. It is empty if the name does not resolve.
    """
    try:
        address = str(socket.getaddrinfo(socket.gethostname(), None)[0][4][0])
    except (OSError, UnicodeError):
        return {"address": "", "loopback": False}
    return {"address": address, "loopback": ipaddress.ip_address(address).is_loopback}


def fabric() -> object:
    from allreduce_bench.bench.cluster.fabric.network import obstacle

    return {"cause": obstacle().cause, "fix": obstacle().fix}


def private(*command: str) -> object:
    """Replace this process with `command`, in a new network namespace that has only loopback.

    If no namespace can be made, the command runs on the host's network.
    """
    from allreduce_bench.bench.launch.mpiexec import prefer_private_network

    prefer_private_network()
    os.execv(command[0], command)


def torchrun(*arguments: str) -> object:
    """Run torchrun with these arguments, but make its TCPStore listen on loopback only.

    The store that torchrun creates would listen on every interface. So this function creates a
    store first, and torchrun reuses it.
    """
    import torch.distributed as dist
    from torch.distributed import run

    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = dist.TCPStore(
        host,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )
    run.main([f"--master-addr={host}", f"--master-port={store.port}", *arguments])
    return {}


def build_torch_backend() -> object:
    """Build arb's backend for torch.distributed, unless it is cached, and return its path.

    If it cannot be built, return the cause and a fix instead.
    """
    import torch

    from allreduce_bench.runtime.api import torch_build

    try:
        torch_build.load()
    except torch_build.NoBuild as reason:
        return {"cause": reason.cause, "fix": reason.fix}
    return {"file": str(torch_build.cached_file()), "torch": torch.__version__}


def torch_allreduce() -> object:
    """Fork into two ranks, and run an allreduce through arb's backend for torch.distributed.

    Each of the two processes returns the sum that it got.
    """
    is_parent = os.fork() != 0
    import torch
    import torch.distributed as dist

    importlib.import_module("allreduce_bench.torch_backend")
    warnings.filterwarnings("error", "arb: ")  # Gloo must not stand in
    rank = 0 if is_parent else 1
    dist.init_process_group("arb", f"file://{Path('store').absolute()}", world_size=2, rank=rank)
    values = torch.tensor([1.0, 10.0]) * (rank + 1)
    dist.all_reduce(values)
    dist.destroy_process_group()
    if is_parent:
        os.wait()
    return {"sum": values.tolist()}


def _main(name: str, *arguments: str) -> int:
    of_torch = (gpus, torchrun, build_torch_backend, torch_allreduce)
    known = (mpi_library, mpi_world, hostname, fabric, private, *of_torch)
    answer = {function.__name__: function for function in known}[name](*arguments)
    sys.stdout.write(f"{json.dumps(answer)}\n")  # in one piece: ranks share the stream
    return 0


if __name__ == "__main__":
    sys.exit(guard(lambda: _main(*sys.argv[1:])))
