"""This module authenticates each connection between a worker and the coordinator.

A connection starts with a handshake of three lines, in which both ends prove that they belong to
the same job and user. No message is decoded before the handshake has succeeded, and the coordinator
never blocks while it waits for a caller.
"""

import contextlib
import secrets
import selectors
import socket
import time
from dataclasses import dataclass, field

from allreduce_bench.bench.cluster.control.channel import Channel
from allreduce_bench.bench.cluster.control.identity import Identity
from allreduce_bench.bench.cluster.control.messages import Address
from allreduce_bench.errors import ArbError

_LONGEST = 2048  # bytes in a line
_MOST_CALLERS = 512  # handshakes in progress; beyond this, the oldest caller must call again
_REMEDY = "export the same ARB_SECRET on every rank"


def _nonce() -> bytes:
    return secrets.token_hex(16).encode()


@dataclass
class _Caller:
    challenge: bytes = field(default_factory=_nonce)
    said: bytes = b""


class Gate:
    """This accepts connections for the coordinator, and authenticates each with a handshake.

    It registers its sockets in `selector`, with this object as the `data` of their keys. The owner
    of the selector passes each such socket to `attend` when it is readable.
    """

    def __init__(
        self, listener: socket.socket, identity: Identity, selector: selectors.BaseSelector
    ) -> None:
        self._listener, self._identity, self._selector = listener, identity, selector
        self._callers: dict[socket.socket, _Caller] = {}
        listener.setblocking(False)
        selector.register(listener, selectors.EVENT_READ, self)

    def attend(self, ready: object) -> socket.socket | None:
        """Accept a new connection or continue a handshake, on the readable socket `ready`.

        Return the connection if its handshake has now succeeded, and otherwise None. A connection
        whose handshake fails is closed.
        """
        if ready is self._listener:
            self._accept()
        elif isinstance(ready, socket.socket) and ready in self._callers:
            with contextlib.suppress(OSError, ValueError):
                caller, data = self._callers[ready], ready.recv(_LONGEST)
                caller.said += data
                if caller.said.endswith(b"\n"):
                    return self._judge(ready, caller)
                if data and len(caller.said) < _LONGEST:
                    return None
            self._release(ready).close()
        return None

    def close(self) -> None:
        for connection in list(self._callers):
            self._release(connection).close()
        self._selector.unregister(self._listener)
        self._listener.close()

    def _accept(self) -> None:
        if len(self._callers) >= _MOST_CALLERS:
            self._release(next(iter(self._callers))).close()
        with contextlib.suppress(OSError):  # if it has hung up already, that is read next
            connection, caller = self._listener.accept()[0], _Caller()
            connection.setblocking(False)
            self._callers[connection] = caller
            self._selector.register(connection, selectors.EVENT_READ, self)
            connection.send(b"%b %b\n" % (caller.challenge, self._identity.name.encode()))

    def _judge(self, connection: socket.socket, caller: _Caller) -> socket.socket:
        """Finish a handshake: check the caller's proof of identity, and send the coordinator's.

        Return the connection. Raise ValueError if the caller's proof is wrong.
        """
        challenge, proof = caller.said.split()
        if not self._identity.accepts(proof, b"worker " + caller.challenge, connection):
            connection.send(b"refused\n")
            raise ValueError
        connection.send(self._identity.prove(b"coordinator " + challenge) + b"\n")
        return self._release(connection)

    def _release(self, connection: socket.socket) -> socket.socket:
        del self._callers[connection]
        self._selector.unregister(connection)
        return connection


def dial(address: Address, identity: Identity, seconds: float) -> Channel:
    """Connect a worker to the coordinator, authenticate both ends, and return the channel.

    If the coordinator does not answer, keep trying for `seconds`, and then raise ArbError.
    """
    deadline, where = time.monotonic() + seconds, "{}:{}".format(*address)
    while True:
        try:
            with contextlib.ExitStack() as stack:
                left = max(1.0, deadline - time.monotonic())
                connection = stack.enter_context(socket.create_connection(address, left))
                _enter(connection, identity, where)
                stack.pop_all()
            connection.settimeout(None)
            return Channel(connection)
        except OSError as error:
            if time.monotonic() > deadline:
                raise ArbError(
                    f"rank 0 did not answer at {where} within {seconds:g} s "
                    f"({error.strerror or error}); set MASTER_ADDR to an address of its host"
                ) from None
            time.sleep(0.1)


def _enter(connection: socket.socket, identity: Identity, where: str) -> None:
    """Carry out the worker's side of the handshake."""

    def line() -> bytes:
        said = connection.makefile("rb", buffering=0).readline(_LONGEST)
        if not said.endswith(b"\n"):
            raise ConnectionError("it hung up")
        return said.strip()

    (challenge, _, name), own = line().partition(b" "), _nonce()
    if name != identity.name.encode():
        raise ArbError(
            f"the process that listens at {where} proves its user by {name.decode('latin-1')!a}, "
            f"but {socket.gethostname()} uses '{identity.name}'; {_REMEDY}"
        )
    connection.sendall(b"%b %b\n" % (own, identity.prove(b"worker " + challenge)))
    if not identity.accepts(line(), b"coordinator " + own, connection):
        raise ArbError(
            f"the process that listens at {where} belongs to another job or user (checked by "
            f"{identity.name}); set another MASTER_PORT, or {_REMEDY}"
        )
