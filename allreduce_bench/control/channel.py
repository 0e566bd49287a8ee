"""The control connection between the coordinator and one worker: a message per line."""

import socket
import threading

from allreduce_bench.control.messages import Message
from allreduce_bench.runtime import codec


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self._unread = bytearray()
        self._sending = threading.Lock()

    def send(self, message: Message) -> None:
        line = codec.encode(message) + b"\n"
        with self._sending:
            self.socket.sendall(line)

    def receive(self) -> list[Message]:
        """Read once, and return the messages that this completes. Raises EOFError at the end."""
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
