"""Detect that a peer on another host has ended, or that its link is dark (drops everything).

Beside each data connection to another host there is an idle connection. The two kernels exchange a
TCP keep-alive on it every second, whatever the processes are doing. So a rank that computes for a
long time, or is stopped, is not mistaken for dead. Keep-alives on the data connection would not
work: while the receiver is not reading, the kernel probes that connection only every few minutes.
"""

import os
import selectors
import socket
import threading
from collections.abc import Collection

from allreduce_bench.errors import InputError

VARIABLE = "ARB_LINK_TIMEOUT"
_DEFAULT_SECONDS, _LEAST_SECONDS, _MOST_SECONDS = 10, 2, 120
_IDLE = getattr(socket, "TCP_KEEPIDLE", None) or socket.TCP_KEEPALIVE  # type: ignore[attr-defined]


def link_timeout() -> int:
    """Return `ARB_LINK_TIMEOUT`: the seconds of silence after which a link counts as dead."""
    text = os.environ.get(VARIABLE, "").strip() or str(_DEFAULT_SECONDS)
    if not (text.isdecimal() and _LEAST_SECONDS <= int(text) <= _MOST_SECONDS):
        raise InputError(
            f"{VARIABLE}={text}: give whole seconds, from {_LEAST_SECONDS} to {_MOST_SECONDS}"
        )
    return int(text)


class Heartbeats:
    """This class holds one rank's idle keep-alive connections to peers on other hosts.

    It records which peers have ended, and which have stopped answering. Any thread may use it.
    """

    def __init__(self, remote_peers: Collection[int], seconds: int) -> None:
        self._remote_peers, self.seconds = remote_peers, seconds
        self._connections: dict[int, socket.socket] = {}
        self._lock = threading.RLock()
        self.ended: frozenset[int] = frozenset()  # peers whose process or group has ended
        self.dark: frozenset[int] = frozenset()  # peers whose host has stopped answering

    def watches(self, peer: int) -> bool:
        return peer in self._remote_peers

    def add(self, peer: int, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, _IDLE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, self.seconds - 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        with self._lock:
            self._connections[peer] = connection

    def look(self, seconds: float = 0.0) -> None:
        """Wait up to `seconds` for a connection to close or fail, and update `ended` and `dark`."""
        with selectors.PollSelector() as selector:
            with self._lock:
                for peer, connection in self._connections.items():
                    selector.register(connection, selectors.EVENT_READ, peer)
            ready = selector.select(seconds)
        with self._lock:
            for key, _ in ready:
                if key.data in self._connections:  # or else another thread was quicker
                    self._read(key.data)

    def _read(self, peer: int) -> None:
        try:
            if self._connections[peer].recv(1):
                return
            self.ended |= {peer}
        except BlockingIOError:
            return
        except OSError:
            # The error is a timeout, a "host unreachable" or a reset. A process that ends closes
            # this connection cleanly, so a reset means that the peer's kernel timed out first.
            self.dark |= {peer}
        self._connections.pop(peer).close()

    def close(self) -> None:
        with self._lock:
            while self._connections:
                self._connections.popitem()[1].close()
