"""This module lets the ranks of torchrun, mpirun or srun find and authenticate the coordinator."""

import atexit
import contextlib
import hashlib
import json
import os
import secrets
import socket
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import NamedTuple

from allreduce_bench.bench.cluster import mpi, pmix
from allreduce_bench.bench.cluster.control.identity import (
    Identity,
    Munge,
    PrivateFile,
    SameHost,
    Secret,
)
from allreduce_bench.bench.cluster.interfaces import is_loopback
from allreduce_bench.bench.cluster.launchers import Launcher, first_host
from allreduce_bench.bench.cluster.torch_loading import load_torch
from allreduce_bench.errors import ArbError, InputError, one_line

_SECRETS = ("ARB_SECRET", "PMI_SHARED_SECRET")  # the user's, or Slurm's on Cray systems


class JobInvitation(NamedTuple):
    """An invitation holds the coordinator's address, and the token that identifies this job."""

    host: str
    port: int
    token: str


def listen(launcher: Launcher) -> tuple[socket.socket, JobInvitation]:
    """Open the coordinator's listening socket, and return it with its address and the job's token.

    Rank 0 calls this. The socket listens only on loopback if the whole job is on this host.
    """
    if launcher.is_mpi or launcher.has_store:
        host = "127.0.0.1" if launcher.one_host else os.environ.get("MASTER_ADDR")
        invitation = JobInvitation(host or socket.gethostname(), 0, secrets.token_hex(16))
    else:
        invitation = _agreed(launcher)
    address = (invitation.host if is_loopback(invitation.host) else "", invitation.port)
    try:
        listener = socket.create_server(address, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise InputError(
            f"cannot listen on port {invitation.port}: {error.strerror}; set another MASTER_PORT"
        ) from None
    return listener, invitation._replace(port=listener.getsockname()[1])


def _agreed(launcher: Launcher) -> JobInvitation:
    """Compute the coordinator's address and the job's token from Slurm's environment variables.

    Every task computes the same result. This is needed because srun gives rank 0 no way to send the
    address to the other tasks.
    """
    env = os.environ
    job = f"{env.get('SLURM_JOB_ID')} {env.get('SLURM_STEP_ID')} {env.get('SLURM_JOB_START_TIME')}"
    token = hashlib.sha256(job.encode()).hexdigest()
    host = env.get("MASTER_ADDR") or first_host(env.get("SLURM_STEP_NODELIST", "localhost"))
    port = env.get("MASTER_PORT", "")
    return JobInvitation(
        "127.0.0.1" if launcher.one_host else host,
        int(port) if port.isdecimal() else 20_000 + int(token, 16) % 10_000,
        token,
    )


def identify(launcher: Launcher, seconds: float) -> Callable[[str], Identity]:
    """Choose the best available way for the ranks to prove that they belong to the job's user.

    Return a function that takes the job's token and makes an `Identity` of the chosen kind. All
    ranks must call `identify`, because it may exchange a secret among them.
    """
    if launcher.is_mpi:  # only the job's ranks receive the token
        return Secret
    secret = next(filter(None, map(os.environ.get, _SECRETS)), None)
    if not secret and launcher.one_host and SameHost.works():
        return SameHost
    if not secret:
        with contextlib.suppress(OSError):
            Munge("")
            return Munge
        secret = pmix.secret(seconds) if launcher.starts_mpi and "PMIX_RANK" in os.environ else None
    return partial(_with_secret, secret) if secret else PrivateFile


def _with_secret(secret: str, token: str) -> Identity:
    return Secret(f"{token} {secret}")


def spread(
    launcher: Launcher, invitation: JobInvitation | None, threads: bool, seconds: float
) -> JobInvitation:
    """Give every rank the coordinator's address and the job's token, and return them.

    All ranks call this. Rank 0 passes its `invitation`, and the others pass None. Under mpirun the
    invitation is broadcast, under torchrun it goes through torch's store, and under srun each rank
    computes it.
    """
    if launcher.is_mpi:
        world = mpi.initialize(launcher.size, threads)
        found: JobInvitation = world.bcast(invitation)
        world.Barrier()  # a first message may leave only while its sender calls MPI
        return found
    if not launcher.has_store:
        return invitation or _agreed(launcher)
    env = os.environ
    if not {"MASTER_ADDR", "MASTER_PORT"} <= env.keys():
        raise InputError("RANK and WORLD_SIZE are set, so set MASTER_ADDR and MASTER_PORT as well")
    dist = load_torch()
    hosts = launcher.rank == 0 and env.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    key = f"arb/{env.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    try:
        address = (env["MASTER_ADDR"], int(env["MASTER_PORT"]))
        handle = None
        if hosts and invitation:
            own = "127.0.0.1" if is_loopback(invitation.host) else ""
            handle = socket.create_server((own, address[1]), backlog=socket.SOMAXCONN).detach()
        store = dist.TCPStore(
            *address,
            None,
            hosts,
            timedelta(seconds=seconds),
            wait_for_workers=False,
            master_listen_fd=handle,
            use_libuv=False,  # whose server takes no socket in torch 2.6
        )
        atexit.register(lambda: store)  # keeps it alive for the ranks that start late
        if invitation:
            store.set(key, json.dumps(invitation))
        return JobInvitation(*json.loads(store.get(key)))
    except (RuntimeError, OSError, ValueError) as error:
        raise ArbError(f"rank 0 did not join within {seconds:g} s: {one_line(error)}") from None
