"""Beacons are UDP datagrams that show which nodes can still reach each other, on which network."""

import contextlib
import socket
import time
from collections.abc import Collection, Mapping, Sequence

from allreduce_bench.bench.cluster.control.messages import Endpoint
from allreduce_bench.bench.cluster.interfaces import Interface

ROUNDS, INTERVAL = 5, 0.02
LISTEN = 0.25  # seconds to listen, unless all peers are heard sooner
_MOST_READ = 4096  # datagrams read in one round, so that a flood cannot block the exchange


class Beacon:
    """One node's UDP sockets for beacons, one on each network interface."""

    def __init__(self, interfaces: Sequence[Interface]) -> None:
        self._sockets: dict[socket.socket, Interface] = {}
        for interface in interfaces:
            handle = socket.socket(type=socket.SOCK_DGRAM)
            handle.bind((interface.address, 0))
            handle.setblocking(False)
            self._sockets[handle] = interface
        self.endpoints = tuple(Endpoint(i, s.getsockname()[1]) for s, i in self._sockets.items())

    def listen(
        self,
        node: int,
        peers: Mapping[int, Sequence[Endpoint]],
        token: str,
        wanted: Collection[str],
    ) -> set[tuple[int, str]]:
        """Exchange beacons with `peers`, and return the (peer, interface) pairs that were heard.

        The peers must call this method at the same time. A beacon counts only if it carries
        `token`. The exchange lasts `LISTEN` seconds, or ends after `ROUNDS` rounds if every peer
        has been heard on all `wanted` interfaces.
        """
        signs = {f"{token} {peer}".encode(): peer for peer in peers}
        calls = [(self._facing(end.interface), end) for ends in peers.values() for end in ends]
        expected = {(peer, name) for peer in peers for name in wanted}
        heard: set[tuple[int, str]] = set()
        began, rounds = time.monotonic(), 0
        while rounds < ROUNDS or (expected - heard and time.monotonic() < began + LISTEN):
            for handle, end in calls:
                with contextlib.suppress(OSError):  # with no route, the peer just hears nothing
                    handle.sendto(f"{token} {node}".encode(), (end.interface.address, end.port))
            rounds += 1
            for handle, interface in self._sockets.items():
                with contextlib.suppress(OSError):  # nothing more has come
                    for _ in range(_MOST_READ):
                        if (sign := handle.recv(64)) in signs:
                            heard.add((signs[sign], interface.name))
            time.sleep(INTERVAL)
        return heard

    def _facing(self, other: Interface) -> socket.socket:
        """Return the local socket from which to send to the remote interface `other`.

        A socket on the same subnet is preferred, and then a socket whose interface has the same
        name.
        """
        own = self._sockets
        return max(own, key=lambda s: (own[s].reaches(other.address), own[s].name == other.name))
