"""The control connection between the coordinator and one worker: a JSON object per line."""

import base64
import json
import socket
import threading
from typing import Any

import numpy as np

from allreduce_bench.schedule.lowering import Transfer
from allreduce_bench.schedule.steps import Ints

Message = dict[str, Any]


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self._unread = bytearray()
        self._sending = threading.Lock()

    def send(self, **message: Any) -> None:
        with self._sending:
            self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[Message]:
        """Read once, and return the messages that this completes. Raises EOFError at the end."""
        try:
            data = self.socket.recv(1 << 18)
            self._unread += data
            if b"\n" in data:
                *lines, self._unread = self._unread.split(b"\n")
                return [dict(json.loads(line)) for line in lines]
        except (OSError, ValueError, TypeError):
            data = b""
        if not data:
            raise EOFError
        return []


def pack(table: Ints) -> str:
    return base64.b64encode(table.astype("<i8").tobytes()).decode()


def unpack(text: str) -> Ints:
    return np.frombuffer(base64.b64decode(text), dtype="<i8").reshape(-1, len(Transfer._fields))
