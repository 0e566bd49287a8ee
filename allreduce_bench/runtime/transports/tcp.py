"""The TCP transport: arb's own connections, on which the C core sends and receives.

Two ranks connect when a plan first needs them to. native/tcp.c describes the format of the
messages.
"""

import contextlib
import socket
import weakref
from collections.abc import Callable, Collection

from allreduce_bench.errors import Unsupported
from allreduce_bench.runtime.heartbeats import Heartbeats
from allreduce_bench.runtime.native import binding
from allreduce_bench.runtime.transports import dialing
from allreduce_bench.runtime.transports.base import Transport
from allreduce_bench.runtime.transports.dialing import ConnectionName


class Sockets:
    """This class holds one rank's TCP connections to its peers.

    The sockets are closed when this object is freed, so a plan that uses them keeps a reference to
    it.
    """

    def __init__(self, peers: int, address: str, heartbeats: Heartbeats | None = None) -> None:
        """Prepare for a group of `peers` nodes. This rank will listen on `address`.

        Each peer that `heartbeats` watches gets a second connection, for keep-alives.
        """
        self._address, self._heartbeats = address, heartbeats
        self._connections: dict[int, socket.socket] = {}
        # If set, this is called when connecting fails, and the library then carries the messages.
        self.on_fallback: Callable[[Unsupported], None] | None = None
        self._has_fallen_back = False
        self.native = binding.core().arb_tcp_new(peers)  # the address of the C core's structure
        if not self.native:
            raise MemoryError
        weakref.finalize(self, _free, self.native, self._connections).atexit = False

    def reach(self, transport: Transport, peers: Collection[int]) -> bool:
        """Connect to the `peers` that are not connected yet, and return whether the sockets work.

        All ranks must call this together. If any connection fails, every rank calls `on_fallback`
        and returns False, now and in later calls. If `on_fallback` is not set, every rank raises
        Unsupported instead.
        """
        if self._has_fallen_back:
            return False
        names = [ConnectionName(peer) for peer in peers if peer not in self._connections]
        if heartbeats := self._heartbeats:
            names += [
                ConnectionName(peer, is_heartbeat=True)
                for peer, _ in names
                if heartbeats.watches(peer)
            ]
        try:
            made = dialing.connect(transport, self._address, names)
        except Unsupported as reason:
            if not self.on_fallback:
                raise
            self._has_fallen_back = True
            self.on_fallback(reason)
            return False
        for (peer, is_heartbeat), connection in made.items():
            if heartbeats and is_heartbeat:
                heartbeats.add(peer, connection)
                continue
            self._connections[peer] = connection
            if binding.core().arb_tcp_attach(self.native, peer, connection.fileno()):
                raise MemoryError
        return True

    def hang_up(self) -> None:
        """Shut down all connections; data already sent still goes out. Any thread may call this."""
        for connection in list(self._connections.values()):
            with contextlib.suppress(OSError):  # it has ended already
                connection.shutdown(socket.SHUT_RDWR)


def _free(native: int, connections: dict[int, socket.socket]) -> None:
    binding.core().arb_tcp_free(native)
    for connection in connections.values():
        connection.close()
