"""Datagrams between nodes, on each of their networks: who can still be heard, and where?"""

import contextlib
import socket
import time
from collections.abc import Collection, Mapping, Sequence

from allreduce_bench.bench.cluster.control.messages import Endpoint
from allreduce_bench.bench.cluster.interfaces import Interface

ROUNDS, INTERVAL = 5, 0.02
LISTEN = 0.25  # seconds, unless all are heard sooner
_MOST_READ = 4096  # datagrams at a time, so that a flood holds nothing up


class Beacon:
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
        serial: int,
        wanted: Collection[str],
    ) -> set[tuple[int, str]]:
        """Call all `peers`, who are doing the same, and give who was heard on which interface.

        It ends early once all have been heard on the `wanted` ones.
        """
        signs = {f"{serial} {peer}".encode(): peer for peer in peers}
        calls = [(self._facing(end.interface), end) for ends in peers.values() for end in ends]
        expected = {(peer, name) for peer in peers for name in wanted}
        heard: set[tuple[int, str]] = set()
        began, rounds = time.monotonic(), 0
        while rounds < ROUNDS or (expected - heard and time.monotonic() < began + LISTEN):
            for handle, end in calls:
                with contextlib.suppress(OSError):  # no route is an answer too
                    handle.sendto(f"{serial} {node}".encode(), (end.interface.address, end.port))
            rounds += 1
            for handle, interface in self._sockets.items():
                with contextlib.suppress(OSError):  # nothing more has come
                    for _ in range(_MOST_READ):
                        if (sign := handle.recv(64)) in signs:
                            heard.add((signs[sign], interface.name))
            time.sleep(INTERVAL)
        return heard

    def _facing(self, other: Interface) -> socket.socket:
        """The socket on the same subnet, or else on the interface of the same name."""
        own = self._sockets
        return max(own, key=lambda s: (own[s].reaches(other.address), own[s].name == other.name))
