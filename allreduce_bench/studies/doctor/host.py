"""This module holds the checks of `arb doctor` that examine the machine and start no ranks."""

import os
import shutil
import socket

from allreduce_bench.errors import Unsupported
from allreduce_bench.runtime.native import binding
from allreduce_bench.studies.doctor.trials import CHILD, Checkup, Trials

ENOUGH_SHM = 1 << 30
_GLOO, _NCCL = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"


def core(_: Trials) -> Checkup:
    fix = "install a C compiler, then install arb again"
    try:
        binding.core()
    except Unsupported:
        return Checkup("absent", "arb's C core was not built; MPI and shm need it", fix)
    except (OSError, AttributeError) as error:
        return Checkup("failed", f"arb's C core does not load: {error}", fix)
    return Checkup("ok", "arb's C core loads")


def interface(_: Trials) -> Checkup:
    """Check that GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME name interfaces that exist.

    No data is sent over these interfaces, because `arb doctor` runs its ranks on loopback.
    """
    present = [name for _, name in socket.if_nameindex()]
    given = {key: os.environ[key] for key in (_GLOO, _NCCL) if os.environ.get(key)}
    wrong = []
    if unknown := [n for n in given.get(_GLOO, "").split(",") if n and n not in present]:
        wrong.append(f"{_GLOO} names {', '.join(unknown)}, which this host lacks")
    if _NCCL in given and not _nccl_picks(given[_NCCL], present):
        wrong.append(f"{_NCCL}={given[_NCCL]} matches no interface")
    if wrong:
        return Checkup("failed", "; ".join(wrong), f"unset it, or pick from {', '.join(present)}")
    chosen = " ".join(f"{key}={value}" for key, value in given.items())
    return Checkup("ok", chosen or "none is named, so the libraries choose")


def _nccl_picks(value: str, present: list[str]) -> list[str]:
    """Return the interfaces that a value of NCCL_SOCKET_IFNAME selects.

    The value lists prefixes. A leading ^ excludes them, and a leading = makes them whole names.
    """
    excluding, rest = value.startswith("^"), value.removeprefix("^")
    names = tuple(filter(None, rest.removeprefix("=").split(",")))
    exact = rest.startswith("=")
    return [n for n in present if (n in names if exact else n.startswith(names)) != excluding]


def hostname(trials: Trials) -> Checkup:
    """Check that this host's name resolves to an address that other hosts can reach."""
    name, ending = socket.gethostname(), trials.run([*CHILD, "hostname"])
    found = next(iter(ending.answers), {"address": ""})
    if found["address"] and not found["loopback"]:
        return Checkup("ok", f"{name} is {found['address']}")
    text = f"{name} resolves to {found['address'] or 'nothing'}"
    if os.environ.get(_GLOO):
        return Checkup("ok", f"{text}, but {_GLOO} takes its place")
    return Checkup(
        "warning",
        f"{text}, where Gloo on other hosts cannot reach it",
        f"for jobs across hosts, set {_GLOO} to the network's interface, or correct /etc/hosts",
    )


def shared_memory(_: Trials) -> Checkup:
    """Check that /dev/shm has room. MPI and NCCL use it, though arb's own transport does not."""
    fix = "in Docker add --shm-size=1g; elsewhere `mount -o remount,rw,size=1g /dev/shm`"
    if not os.path.isdir("/dev/shm"):
        return Checkup("absent", "this system has no /dev/shm")
    if not os.access("/dev/shm", os.W_OK):
        return Checkup("failed", "/dev/shm cannot be written to", fix)
    free = shutil.disk_usage("/dev/shm").free
    text = f"/dev/shm has {free >> 20:,} MiB free"
    if free < ENOUGH_SHM * 0.9:
        return Checkup("warning", f"{text}; MPI and NCCL can run out and die of SIGBUS", fix)
    return Checkup("ok", text)
