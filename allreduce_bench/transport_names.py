"""The values of `--transport`, which say how a schedule's messages travel."""

P2P = "p2p"  # through the library's own send and receive
SHM = "shm"  # through shared memory within a host, and the library between hosts
TCP = "tcp"  # through our own sockets
SHM_TCP = "shm+tcp"  # through shared memory within a host, and our own sockets between hosts
TRANSPORT_NAMES = (P2P, SHM, TCP, SHM_TCP)


def shares_memory(transport: str) -> bool:
    return transport in (SHM, SHM_TCP)


def uses_sockets(transport: str, hosts: int) -> bool:
    """Return whether `transport` uses arb's own TCP sockets in a job on `hosts` hosts."""
    return transport == TCP or (transport == SHM_TCP and hosts > 1)
