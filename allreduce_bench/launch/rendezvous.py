"""How the processes of an outside launcher learn where the coordinator listens."""

import atexit
import hashlib
import ipaddress
import json
import os
import secrets
import socket
from datetime import timedelta
from typing import NamedTuple

from allreduce_bench.errors import ArbError, InputError
from allreduce_bench.system import mpi
from allreduce_bench.system.launchers import Launcher, first_host


class Invitation(NamedTuple):
    host: str
    port: int
    token: str


def listen(launcher: Launcher) -> tuple[socket.socket, Invitation]:
    """On rank 0: open the coordinator's port, on loopback if the whole job is on this host."""
    if launcher.name == "srun":
        invitation = _agreed(launcher)
    else:
        host = "127.0.0.1" if launcher.one_host else os.environ.get("MASTER_ADDR")
        invitation = Invitation(host or socket.gethostname(), 0, secrets.token_hex(16))
    try:
        local = invitation.host == "localhost" or ipaddress.ip_address(invitation.host).is_loopback
    except ValueError:
        local = False
    address = (invitation.host if local else "", invitation.port)
    try:
        listener = socket.create_server(address, backlog=launcher.size)
    except OSError as error:
        raise InputError(
            f"cannot listen on port {invitation.port}: {error.strerror}; set another MASTER_PORT"
        ) from None
    return listener, invitation._replace(port=listener.getsockname()[1])


def _agreed(launcher: Launcher) -> Invitation:
    """srun offers no channel between tasks, so all derive the same address from the job."""
    env = os.environ
    job = f"{env.get('SLURM_JOB_ID')} {env.get('SLURM_STEP_ID')} {env.get('SLURM_JOB_START_TIME')}"
    token = hashlib.sha256(job.encode()).hexdigest()
    host = env.get("MASTER_ADDR") or first_host(env.get("SLURM_STEP_NODELIST", "localhost"))
    port = env.get("MASTER_PORT", "")
    return Invitation(
        "127.0.0.1" if launcher.one_host else host,
        int(port) if port.isdecimal() else 20_000 + int(token, 16) % 10_000,
        token,
    )


def spread(
    launcher: Launcher, invitation: Invitation | None, threads: bool, seconds: float
) -> Invitation:
    """Pass rank 0's invitation to every rank."""
    if launcher.name == "srun":
        return invitation or _agreed(launcher)
    if launcher.is_mpi:
        return mpi.initialize(launcher.size, threads).bcast(invitation)
    import torch.distributed as dist

    env = os.environ
    if not {"MASTER_ADDR", "MASTER_PORT"} <= env.keys():
        raise InputError("RANK and WORLD_SIZE are set, so set MASTER_ADDR and MASTER_PORT as well")
    hosts = launcher.rank == 0 and env.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    key = f"arb/{env.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    try:
        address = (env["MASTER_ADDR"], int(env["MASTER_PORT"]))
        handle = None
        if hosts:
            everywhere = invitation is None or invitation.host not in ("127.0.0.1", "localhost")
            handle = socket.create_server(("" if everywhere else "127.0.0.1", address[1])).detach()
        limit = timedelta(seconds=seconds)
        store = dist.TCPStore(
            *address, None, hosts, limit, wait_for_workers=False, master_listen_fd=handle
        )
        atexit.register(lambda: store)  # keeps it alive for the ranks that start late
        if invitation:
            store.set(key, json.dumps(invitation))
        return Invitation(*json.loads(store.get(key)))
    except (RuntimeError, OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise ArbError(f"rank 0 did not join within {seconds:g} s: {reason}") from None
