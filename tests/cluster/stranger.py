"""Another user on a task's host, who has read the job's Slurm variables. It tries to join, and
then holds connections open that say nothing, or nonsense."""

import contextlib
import os
import socket
import time

from allreduce_bench.bench.cluster import launchers
from allreduce_bench.bench.cluster.control.identity import Identity, Munge
from allreduce_bench.bench.launch import rendezvous

*address, token = rendezvous.spread(launchers.detect(), None, False, 0)
"".encode("idna")  # loads the codec while Python's files can be read
os.setuid(65534)


def call():
    while True:
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection(tuple(address))
        time.sleep(0.1)


def joins(identity):
    with call() as connection, connection.makefile("rb") as lines:
        challenge = lines.readline().split()[0]
        connection.sendall(b"00 %b\n" % identity.prove(b"worker " + challenge))
        return lines.readline() != b"refused\n"


identities = [Identity(token)]
with contextlib.suppress(OSError):
    identities.append(Munge(token))
print(f"the stranger {'joined' if any(map(joins, identities)) else 'was refused'}", flush=True)
held = [call() for _ in range(3)]
held[0].sendall(b"half a li")
held[1].sendall(b"\xff" * 5000)
if not os.fork():
    os.closerange(0, 3)
    with contextlib.suppress(OSError):
        while held[2].recv(1000):  # until the coordinator hangs up
            pass
