"""This module holds the coordinator's connections to all workers.

Each wait for a worker has a deadline, or ends when that worker stops responding.
"""

import contextlib
import itertools
import math
import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from allreduce_bench.bench.cluster.control.admission import Gate
from allreduce_bench.bench.cluster.control.channel import Channel
from allreduce_bench.bench.cluster.control.identity import Identity
from allreduce_bench.bench.cluster.control.messages import (
    Answer,
    Beat,
    Closed,
    Command,
    Do,
    Done,
    Failed,
    Get,
    Hello,
    Leave,
    Meet,
    Message,
    Numbered,
    Pulse,
    Put,
    R,
    Strike,
)
from allreduce_bench.bench.cluster.interfaces import is_loopback
from allreduce_bench.bench.cluster.watchdog import Watchdog
from allreduce_bench.errors import ArbError

JOIN_SECONDS = 120.0  # beyond --timeout; importing torch from a network file system is slow
_PULSE = 2.0
_TEARDOWN = 3.0
_BEAT = 1.0
_PATIENCE = 4.0  # beyond --timeout, for a process that shows no sign of life
_FROZEN = 3.0  # a worker counts as frozen if it ends after this many seconds without answering
_LOADING = 30.0  # more, while libraries load: they keep Python from running


class Trouble(Exception):
    """This error says that a command did not finish on every node.

    Its message describes the first symptom that the coordinator saw, which may not be the cause.
    """


class Workers:
    """The coordinator uses this to send commands to the workers and to collect their replies.

    At first, each worker is identified by the rank that its launcher gave it. The method `number`
    can then renumber the workers as the nodes of a topology.
    """

    def __init__(self, listener: socket.socket, identity: Identity, timeout: float) -> None:
        self._listener = listener
        self._identity = identity
        self._pulse = max(_PULSE, timeout)
        self._patience = timeout + _PATIENCE
        self._grace = 0.0  # extra seconds for the workers, while they load libraries
        self._own_grace = _LOADING  # this process loads libraries too, until the first group forms
        self._beating = False  # whether heartbeats are sent, which start the workers' watchdogs
        self._in_order = threading.Lock()
        self._public = ""  # the address at which other hosts have reached this one
        self._selector = selectors.DefaultSelector()
        self._serials = itertools.count(1)
        self._channels: dict[int, Channel] = {}
        self.hellos: dict[int, Hello] = {}
        self.closed: set[int] = set()
        # The closed nodes that had long stopped answering, and so were ended by their watchdogs.
        self.frozen: set[int] = set()
        self._unanswered_since: dict[int, float] = {}  # by node, for urgent commands only
        self.on_strike: Callable[[], None] = lambda: None

    @property
    def connected(self) -> list[int]:
        return sorted(self._channels)

    def admit(self, count: int, seconds: float, check: Callable[[], None] = lambda: None) -> None:
        """Accept connections until `count` workers have joined, for at most `seconds`.

        Raise ArbError if the time runs out. `check` is called repeatedly during the wait, and
        should raise an error if a worker has died.
        """
        deadline = time.monotonic() + seconds
        gate = Gate(self._listener, self._identity, self._selector)
        while missing := sorted(set(range(count)) - self.hellos.keys()):
            check()
            if time.monotonic() > deadline:
                raise ArbError(
                    f"{_ranks(missing)} of {count} did not join within {seconds:g} s; see whether "
                    "they started, and whether they can reach rank 0's host"
                )
            for key, _ in self._selector.select(0.1):
                if key.data is not gate:
                    self._greet(key.data, missing)
                elif connection := gate.attend(key.fileobj):
                    connection.settimeout(self._pulse)
                    self._selector.register(connection, selectors.EVENT_READ, Channel(connection))
        gate.close()
        self.number(range(count))

    def _greet(self, channel: Channel, missing: list[int]) -> None:
        """Read a new worker's `Hello`, and register the worker under its rank."""
        try:
            for hello in channel.receive():
                if not isinstance(hello, Hello):
                    raise EOFError
                missing.remove(hello.rank)
                if not is_loopback(called := channel.socket.getsockname()[0]):
                    self._public = called
                self.hellos[hello.rank], self._channels[hello.rank] = hello, channel
        except (EOFError, ValueError):  # an early death, or a rank that is taken
            self._selector.unregister(channel.socket)
            channel.socket.close()
            for rank in [rank for rank, known in self._channels.items() if known is channel]:
                del self._channels[rank]
                raise ArbError(f"rank {rank} ended before the run began") from None

    def keep_alive(self) -> None:
        """Start a thread that sends heartbeats to the workers.

        From now on, the workers end if this process falls silent, and a watchdog kills any process
        that freezes. This is for ranks that an outside launcher started, which are not children of
        this process.
        """

        def beat_on() -> None:
            watchdog = Watchdog()
            while True:
                watchdog.allow(self._patience + self._own_grace + _TEARDOWN)
                self._beat()
                time.sleep(_BEAT)

        self._beating = True
        threading.Thread(target=beat_on, daemon=True).start()

    def _beat(self) -> None:
        with self._in_order:
            if not self._beating:
                return
            patience = self._patience + self._own_grace
            stall = self._patience + self._grace
            hosts = set()
            for node, channel in list(self._channels.items()):
                host = launched.group if (launched := self.hellos[node].launched) else ""
                with contextlib.suppress(OSError, ValueError):  # it has just been closed
                    speaks = host not in hosts
                    channel.offer(Beat(socket.gethostname(), patience, stall, speaks))
                hosts.add(host)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Extend the workers' time limits during the `with` block, in which they load libraries.

        A worker cannot respond while it loads a library, and must not be taken for frozen.
        """
        self._grace = _LOADING
        self._beat()
        try:
            yield
        finally:
            self._grace = self._own_grace = 0.0
            self._beat()

    def address(self, node: int) -> str:
        """Return the address at which other hosts can reach the node.

        A node on this host may have connected through loopback, so it gets this host's public
        address.
        """
        own = self.hellos[node].address
        return self._public if self._public and is_loopback(own) else own

    def acknowledged(self) -> dict[int, int]:
        """Return how many bytes each node's host has acknowledged by TCP, where that is known."""
        return {node: n for node, each in self._channels.items() if (n := each.acknowledged)}

    def number(self, order: Sequence[int]) -> None:
        """Renumber the workers, so that the worker now numbered `order[i]` becomes node i."""
        self.hellos = {node: self.hellos[old] for node, old in enumerate(order)}
        self._channels = {node: self._channels[old] for node, old in enumerate(order)}
        self._selector.close()
        self._selector = selectors.DefaultSelector()
        for node, channel in self._channels.items():
            self._selector.register(channel.socket, selectors.EVENT_READ, node)

    def ask(self, commands: Mapping[int, Command[R]], seconds: float | None) -> dict[int, R]:
        """Have each node carry out its command, and return the results by node.

        Raise Trouble if a command fails, if a node is gone or stops responding, or if the commands
        take longer than `seconds`. With `seconds=None` there is no overall limit, which suits
        commands that do not wait for other nodes.
        """
        serial, began = self.send(commands), time.monotonic()
        deadline = began + (float("inf") if seconds is None else seconds)
        replies: dict[int, R] = {}
        requests = _RequestServer(self)
        pending, unanswered = set(commands), set[int]()
        # Under an outside launcher, a frozen worker must be noticed before its watchdog kills it.
        # Otherwise the launcher would see that death and end the whole job.
        between_pulses = _PULSE if self._beating else self._pulse
        pulse, next_pulse = 0, began + between_pulses
        patience = self._pulse + self._grace
        while pending:
            if gone := self.closed & commands.keys():
                raise Trouble(f"node {min(gone)} is gone")
            now = time.monotonic()
            if now > deadline or (now > next_pulse and unanswered):
                raise Trouble(f"nothing finished for {now - began:.3g} s")
            if now > next_pulse:
                pulse = self.send(dict.fromkeys(pending, Pulse()))
                unanswered, next_pulse = set(pending), now + patience
            for node, message in self.receive(min(deadline, next_pulse) - now):
                match message:
                    case Done(number) if number == pulse:
                        unanswered.discard(node)
                        if not unanswered:
                            next_pulse = time.monotonic() + between_pulses
                    case Failed(number, reason) if number == serial:
                        raise Trouble(reason)
                    case Done(number, value) if number == serial:
                        replies[node] = value
                        pending.discard(node)
                    case Numbered(number) if number == serial:
                        requests.serve(node, message)
        return {node: replies[node] for node in commands}

    def send(self, commands: Mapping[int, Command[Any]]) -> int:
        """Send each node its command without waiting, and return the commands' serial number."""
        serial = next(self._serials)
        for node, command in commands.items():
            if command.urgent and not self._grace:
                self._unanswered_since.setdefault(node, time.monotonic())
            self.tell(node, Do(serial, command))
        return serial

    def tell(self, node: int, message: Message) -> None:
        # Errors can be ignored: `receive` notices a dead worker, and `ask` notices a frozen one.
        with contextlib.suppress(OSError, KeyError):
            self._channels[node].send(message)

    def receive(self, seconds: float) -> Iterator[tuple[int, Message]]:
        """Wait up to `seconds` for messages, and return those that came, with their nodes."""
        arrived = []
        for key, _ in self._selector.select(max(0.0, seconds)):
            try:
                arrived += [(key.data, message) for message in self._channels[key.data].receive()]
                self._unanswered_since.pop(key.data, None)
            except EOFError:
                asked = self._unanswered_since.get(key.data, math.inf)
                if self._beating and time.monotonic() - asked > _FROZEN:
                    self.frozen.add(key.data)
                self.drop(key.data)
        self.closed |= {node for node, message in arrived if isinstance(message, Closed)}
        return iter(arrived)

    def drop(self, node: int) -> None:
        """Close a node's connection, and count the node as gone."""
        self.closed.add(node)
        if channel := self._channels.pop(node, None):
            self._selector.unregister(channel.socket)
            channel.socket.close()

    def dismiss(self, code: int, orderly: bool) -> None:
        """Tell the workers to exit with `code`, and close all connections.

        If `orderly` is true, the workers get a few seconds to shut their libraries down. Otherwise
        they exit at once.
        """
        for node in self._channels:
            self.tell(node, Leave(code, _TEARDOWN if orderly else 0.0))
        for channel in self._channels.values():
            channel.socket.close()
        self._channels.clear()
        self._selector.close()
        self._listener.close()


class _RequestServer:
    """This answers the requests that workers send to the coordinator during one command.

    A worker can put or get a value, wait at a barrier, or ask for faults to be injected.
    """

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._store: dict[str, Any] = {}
        self._readers: dict[str, list[tuple[int, Get]]] = {}  # by the key that each lacks
        self._met: list[int] = []

    def serve(self, node: int, message: Numbered) -> None:
        match message:
            case Put(_, key, value):
                self._store[key] = value
                for reader in self._readers.pop(key, []):
                    self.serve(*reader)
            case Get(_, keys) if lacking := [key for key in keys if key not in self._store]:
                self._readers.setdefault(lacking[0], []).append((node, message))
            case Get(serial, keys):
                self._workers.tell(node, Answer(serial, [self._store[key] for key in keys]))
            case Meet(serial, count):
                self._met.append(node)
                if len(self._met) == count:
                    for waiting in self._met:
                        self._workers.tell(waiting, Answer(serial))
                    self._met = []
            case Strike(serial):
                self._workers.on_strike()
                self._workers.tell(node, Answer(serial))


def _ranks(numbers: Sequence[int]) -> str:
    listed = ", ".join(map(str, numbers[:16]))
    if len(numbers) > 16:
        listed += ", …"
    return f"ranks {listed}" if len(numbers) > 1 else f"rank {listed}"
