"""Several hosts on this machine: each is a network namespace with its own name and one rank.

A bridge joins the hosts. Unless a rate is given the links are not shaped, so the cores set their
speed. Rank r is pinned to core r, modulo the cores.
"""

import ctypes
import json
import os
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from allreduce_bench.bench.cluster.fabric import namespaces, network
from allreduce_bench.runtime import machine

from .harness import LIMIT, ROOT, Finished, Unavailable, finish, succeeded

DEVICE, BRIDGE = "data0", "switch"
_NEW_UTS = 0x04000000


def address(host: int) -> str:
    return f"10.9.0.{host + 1}"


def require_namespaces() -> None:
    if obstacle := network.obstacle():
        raise Unavailable(obstacle)


class Hosts:
    """Making the hosts moves this process, for good, into the namespace of their bridge."""

    def __init__(self, count: int, rate_mbit: float = 0) -> None:
        self._handles = []
        for _ in range(count):
            namespaces.isolate()
            # arb avoids BBR by itself. Under BBR the peers would be at a disadvantage.
            Path("/proc/sys/net/ipv4/tcp_congestion_control").write_text("reno")
            self._handles.append(namespaces.current())
        namespaces.isolate()
        self.networks = [namespaces.path(handle) for handle in self._handles]
        size = f"mtu {network.MTU}"
        commands = [f"link add {BRIDGE} up type bridge", f"address add 10.9.0.254/24 dev {BRIDGE}"]
        commands += [
            f"link add to{host} {size} up master {BRIDGE} type veth "
            f"peer name {DEVICE} {size} netns {path}"
            for host, path in enumerate(self.networks)
        ]
        network.run_batch("ip", commands)
        for host, handle in enumerate(self._handles):
            with namespaces.inside(handle):
                own = [f"address add {address(host)}/24 dev {DEVICE}", f"link set {DEVICE} up"]
                network.run_batch("ip", own)
                if rate_mbit:
                    network.run_batch("tc", [network.shaper(DEVICE, rate_mbit * 1e6)])
            if rate_mbit:
                network.run_batch("tc", [network.shaper(f"to{host}", rate_mbit * 1e6)])

    def darken(self, host: int) -> None:
        """Have the host's link drop everything, and tell neither end."""
        network.run_batch("ip", [f"link set to{host} nomaster"])


def become(host: int, networks: Sequence[str]) -> None:
    """Move this process to a host, and set the variables that torchrun would give its rank."""
    namespaces.enter(networks[host])
    if ctypes.CDLL(None, use_errno=True).unshare(_NEW_UTS):
        raise OSError(ctypes.get_errno(), "this process cannot have a host name of its own")
    socket.sethostname(f"host{host}")
    cores = machine.affinity()
    machine.confine([cores[host % len(cores)]])
    os.environ.update(
        RANK=str(host),
        WORLD_SIZE=str(len(networks)),
        LOCAL_RANK="0",
        LOCAL_WORLD_SIZE="1",
        MASTER_ADDR=address(0),
        MASTER_PORT="29500",
        GLOO_SOCKET_IFNAME=DEVICE,
        ARB_SOCKET_IFNAME=DEVICE,
    )


def run_on_hosts(
    command: Sequence[str], hosts: int = 2, rate_mbit: float = 0, **env: str
) -> Finished:
    """Run `command` once on each host. All of them must succeed."""
    require_namespaces()
    env |= {"PYTHONPATH": str(ROOT / "scripts"), "OMP_NUM_THREADS": "1"}
    launcher = [sys.executable, "-m", __name__, str(hosts), str(rate_mbit)]
    return succeeded(finish([*launcher, *command], LIMIT, **env))


def on_hosts(function: Callable[[], object], hosts: int = 2, rate_mbit: float = 0) -> Any:
    """Return what `function` returns on rank 0 of a job whose default group is Gloo's."""
    command = [sys.executable, "-m", f"{__package__}.turns", function.__module__, function.__name__]
    return json.loads(run_on_hosts(command, hosts, rate_mbit).out.splitlines()[-1])


def _launch(count: int, rate_mbit: float, command: Sequence[str]) -> int:
    """Return 1 as soon as a rank fails, and otherwise 0. No rank outlives this process."""
    networks = Hosts(count, rate_mbit).networks
    for host in range(count):
        if not os.fork():
            machine.signal_at_parents_death(signal.SIGKILL)
            become(host, networks)
            os.execvp(command[0], list(command))
    codes = (os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(count))
    return 1 if any(codes) else 0


if __name__ == "__main__":
    sys.exit(_launch(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3:]))
