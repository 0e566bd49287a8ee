"""A channel is the TCP connection between the coordinator and one worker."""

import select
import socket
import sys
import threading

from allreduce_bench.bench.cluster.control.messages import Message
from allreduce_bench.runtime import codec

_BYTES_ACKED = slice(120, 128)  # in Linux's struct tcp_info


class Channel:
    """This sends and receives messages, one on each line. Any thread may send."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self._unread = bytearray()
        self._sending = threading.Lock()

    @property
    def acknowledged(self) -> int | None:
        """Return how many bytes the other host has acknowledged, or None if that is unknown.

        A host's kernel acknowledges bytes even if the receiving process is frozen.
        """
        if sys.platform != "linux":
            return None
        info = self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.stop)
        return int.from_bytes(info[_BYTES_ACKED], sys.byteorder) or None

    def send(self, message: Message) -> None:
        line = codec.encode(message) + b"\n"
        with self._sending:
            self.socket.sendall(line)

    def offer(self, message: Message) -> None:
        """Send a short message if that can be done without blocking, and otherwise drop it."""
        if self._sending.acquire(blocking=False):
            try:
                poller = select.poll()
                poller.register(self.socket, select.POLLOUT)
                if poller.poll(0):
                    self.socket.sendall(codec.encode(message) + b"\n")
            finally:
                self._sending.release()

    def receive(self) -> list[Message]:
        """Read from the socket once, and return the messages that have now arrived in full.

        Raise EOFError if the connection has ended or a message cannot be decoded.
        """
        try:
            data = self.socket.recv(1 << 18)
            self._unread += data
            if b"\n" in data:
                *lines, self._unread = self._unread.split(b"\n")
                return [codec.decode(line) for line in lines]
        except (OSError, ValueError, TypeError, KeyError, RecursionError):
            data = b""
        if not data:
            raise EOFError
        return []
