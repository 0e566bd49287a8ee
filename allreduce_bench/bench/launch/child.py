"""This is the entry point of a worker that arb started itself, by fork, spawn or mpiexec."""

import json
import os
import signal
from dataclasses import dataclass
from typing import NoReturn

from allreduce_bench.bench.cluster import launchers
from allreduce_bench.bench.cluster.control.admission import dial
from allreduce_bench.bench.cluster.control.identity import Secret
from allreduce_bench.bench.cluster.fabric import namespaces, network
from allreduce_bench.bench.measure import worker
from allreduce_bench.runtime import machine

TICKET = "ARB_TICKET"


@dataclass(frozen=True)
class Ticket:
    """A ticket tells a new worker how to reach the coordinator and to set up its environment."""

    host: str
    port: int
    token: str
    networks: list[str]  # each node's namespace; empty without a fabric
    variables: dict[str, str]


def work(ticket: Ticket, node: int) -> NoReturn:
    """Set up this process as `node`, connect to the coordinator, and serve its commands."""
    os.dup2(2, 1)  # stdout is for rows; the libraries' chatter is not
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the coordinator ends us, with one message
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    # Die with the parent. A stopped process could not see its connection close, and would stay.
    machine.signal_at_parents_death(signal.SIGKILL)
    if ticket.networks:
        namespaces.enter(ticket.networks[node])
    os.environ.update(ticket.variables)
    os.environ["GLOO_SOCKET_IFNAME"] = network.DEVICE if ticket.networks else machine.loopback()
    os.environ["NCCL_SOCKET_IFNAME"] = machine.loopback()
    channel = dial((ticket.host, ticket.port), Secret(ticket.token), 30)
    address = network.address(node) if ticket.networks else None
    worker.serve(channel, node, address=address)


if __name__ == "__main__":
    started_by = launchers.detect()
    work(Ticket(**json.loads(os.environ[TICKET])), started_by.rank if started_by else 0)
