"""Open TCP connections between ranks.

A rank listens only while `connect` runs. It sends the other ranks its port and two random secrets,
through the library (Gloo or MPI). A connecting rank sends the first secret, and the listener
answers with the second. Any other connection is dropped, and cannot block a thread.
"""

import contextlib
import os
import secrets
import selectors
import socket
import struct
import sys
import threading
import time
import weakref
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple, Self

from allreduce_bench.errors import Unsupported
from allreduce_bench.runtime.addresses import listen_on
from allreduce_bench.runtime.transports.base import Transport

_SECRET = 16  # bytes
_GREETING = struct.Struct(f"!{_SECRET}sI?")  # the secret, and the caller's ConnectionName
_LONGEST_DIALING = 10.0  # seconds in which a rank must have reached all its peers
_MOST_STRANGERS = 64  # connections that have not greeted yet, beyond those that are expected
_LEAST_RTT = struct.Struct("148xI")  # Linux's tcp_info, up to its field tcpi_min_rtt
_NEARBY = 2000  # a peer is nearby if a round trip takes fewer microseconds than this

_all_connections = weakref.WeakSet[socket.socket]()


def _close_in_child() -> None:
    """Close a forked child's copies of the connections, so that peers notice if the parent dies."""
    for connection in list(_all_connections):
        connection.close()


os.register_at_fork(after_in_child=_close_in_child)


class ConnectionName(NamedTuple):
    """This identifies one TCP connection of a rank: its peer, and whether it is a heartbeat."""

    peer: int  # as the library's group numbers it
    is_heartbeat: bool = False


@dataclass(frozen=True)
class Invitation:
    """An invitation holds the address, port and secrets needed to connect to a listening rank."""

    address: str
    port: int
    password: bytes
    answer: bytes


def connect(
    transport: Transport, address: str, names: Collection[ConnectionName]
) -> dict[ConnectionName, socket.socket]:
    """Open the TCP connections that `names` lists, and return the socket of each.

    All ranks must call this together, and both ends of a connection must list it. The lower rank
    connects to the higher rank, which listens on its `address`. If any connection fails, all ranks
    raise Unsupported.
    """
    me = transport.members.index[transport.members.node]
    made: dict[ConnectionName, socket.socket] = {}
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(_close_all, made)
        with contextlib.ExitStack() as round_:
            invitation, problem = None, ""
            if callers := {name for name in names if name.peer < me}:
                try:
                    invitation = round_.enter_context(Listener(address, callers, made)).invitation
                except OSError as error:
                    problem = f"rank {me} cannot listen on {address}: {_cause(error)}"
            invitations, problems = zip(*transport.gather((invitation, problem)))
            _raise_first_of(problems)
            if any(invitations):
                deadline = time.monotonic() + min(_LONGEST_DIALING, transport.timeout / 2)
                try:
                    for name in sorted(name for name in names if name.peer > me):
                        own = ConnectionName(me, name.is_heartbeat)
                        made[name] = dial(invitations[name.peer], own, deadline)
                except OSError as error:
                    where = invitations[name.peer].address
                    problem = f"rank {me} cannot reach rank {name.peer} at {where}: {_cause(error)}"
                _raise_first_of(transport.gather(problem))
        on_failure.pop_all()
    for connection in made.values():
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _avoid_pacing(connection)
    _all_connections.update(made.values())
    return made


def _close_all(connections: dict[ConnectionName, socket.socket]) -> None:
    for connection in connections.values():
        connection.close()


def _avoid_pacing(connection: socket.socket) -> None:
    """Switch a connection to a nearby peer from BBR congestion control to Reno.

    BBR is made for long paths. It spreads out each burst with timers, which halves a collective's
    bandwidth on a short path. Any other congestion control, such as a data centre's DCTCP, is left
    unchanged.
    """
    if sys.platform != "linux":
        return
    option = (socket.IPPROTO_TCP, socket.TCP_CONGESTION)
    with contextlib.suppress(OSError):  # a sandbox may refuse these options
        if connection.getsockopt(*option, 16).startswith(b"bbr"):
            facts = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LEAST_RTT.size)
            if _LEAST_RTT.unpack(facts)[0] < _NEARBY:
                connection.setsockopt(*option, b"reno")  # the only one that needs no privilege


def _cause(error: OSError) -> str:
    return os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)


def _raise_first_of(problems: Collection[str]) -> None:
    if problem := next(filter(None, problems), None):
        raise Unsupported(f"arb's own sockets cannot connect: {problem}")


def dial(invitation: Invitation, own: ConnectionName, deadline: float) -> socket.socket:
    """Connect to the rank that sent `invitation`, exchange the secrets, and return the socket.

    `own` tells the listener which rank is connecting, and whether the connection is for
    keep-alives. Raise OSError on failure.
    """
    seconds = max(deadline - time.monotonic(), 0.001)
    connection = socket.create_connection((invitation.address, invitation.port), seconds)
    try:
        connection.sendall(_GREETING.pack(invitation.password, *own))
        answer = b""
        while len(answer) < _SECRET and (part := connection.recv(_SECRET - len(answer))):
            answer += part
        if not secrets.compare_digest(answer, invitation.answer):
            raise OSError("another program answered")
    except BaseException:
        connection.close()
        raise
    return connection


class Listener:
    """A listener accepts the `expected` connections on a background thread, in its `with` block."""

    def __init__(
        self,
        address: str,
        expected: Collection[ConnectionName],
        accepted: dict[ConnectionName, socket.socket],
    ) -> None:
        """Listen on a free port of `address`. Each accepted socket will be added to `accepted`."""
        self._expected, self._accepted = set(expected), accepted
        self._server = listen_on(address)
        self._server.setblocking(False)
        password, answer = secrets.token_bytes(_SECRET), secrets.token_bytes(_SECRET)
        self.invitation = Invitation(address, self._server.getsockname()[1], password, answer)
        self._greetings: dict[socket.socket, bytes] = {}  # bytes received so far; oldest first
        self._selector = selectors.DefaultSelector()
        self._stop_signal, self._stopper = socket.socketpair()
        self._thread = threading.Thread(target=self._serve, name="arb", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._stopper, contextlib.suppress(OSError):  # the thread may have ended already
            self._stopper.send(b"!")
        self._thread.join()

    def _serve(self) -> None:
        with self._server, self._stop_signal, self._selector as selector:
            selector.register(self._server, selectors.EVENT_READ)
            selector.register(self._stop_signal, selectors.EVENT_READ)
            while self._expected:
                ready = {key.fileobj for key, _ in selector.select()}
                if self._stop_signal in ready:
                    break
                for connection in ready & self._greetings.keys():
                    self._read_greeting(connection)  # type: ignore[arg-type]
                if self._server in ready:
                    self._accept()
            for stranger in self._greetings:
                stranger.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):  # the caller has hung up already
            connection, _ = self._server.accept()
            connection.setblocking(False)
            self._greetings[connection] = b""
            self._selector.register(connection, selectors.EVENT_READ)
        if len(self._greetings) > len(self._expected) + _MOST_STRANGERS:
            self._forget(next(iter(self._greetings))).close()

    def _forget(self, connection: socket.socket) -> socket.socket:
        self._selector.unregister(connection)
        del self._greetings[connection]
        return connection

    def _read_greeting(self, connection: socket.socket) -> None:
        try:
            part = connection.recv(_GREETING.size - len(self._greetings[connection]))
        except BlockingIOError:
            return
        except OSError:
            part = b""
        greeting = self._greetings[connection] = self._greetings[connection] + part
        if part and len(greeting) < _GREETING.size:
            return
        self._forget(connection)
        if not (part and self._admit(connection, greeting)):
            connection.close()

    def _admit(self, connection: socket.socket, greeting: bytes) -> bool:
        password, *fields = _GREETING.unpack(greeting)
        name = ConnectionName(*fields)
        is_invited = secrets.compare_digest(password, self.invitation.password)
        if not (is_invited and name in self._expected):
            return False
        try:
            connection.sendall(self.invitation.answer)
        except OSError:
            return False
        self._expected.remove(name)
        self._accepted[name] = connection
        return True
