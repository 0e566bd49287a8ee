"""Simulates a call on the emulated fabric event by event, from each node's instructions (tape).

The cost model of simulate.py serves each link in the order of the steps. A real link knows nothing
of steps. A rank that has nothing to receive runs ahead, and its message of a later step then takes
the link from a message that others are waiting for. Where all ranks send and receive in every step,
this does not happen, and both models agree.

The playback follows TCP on the fabric:

- A send is complete once the socket's buffer holds the rest of the message.
- A connection sends its messages in order, in segments, and queues only a few at a time.
- Every link serves segments in the order in which they reach it. Routing is cut-through.
- A Gloo message leaves only after the receiver's notice, which queues like any other message.
"""

import heapq
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from allreduce_bench.model.emulation import FRAME_PAYLOAD, FabricCosts
from allreduce_bench.model.notices import programs, tapes
from allreduce_bench.schedule.lowering import OWN, Fold
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.tape import Start, Tape, Wait
from allreduce_bench.topology.graph import Topology

_MOST_MESSAGES = 10_000  # a playback of more would take seconds
_SEGMENT = 2 * FRAME_PAYLOAD  # bytes that cross a link together
_MOST_SEGMENTS = 10_000  # a call with more bytes gets longer segments
_SOCKET_BUFFER = 1 << 20  # bytes
# Linux lets only a limited number of bytes of a connection wait for the first link. The first
# figure is fitted to runs on Gloo, and the second to runs on Open MPI.
_MOST_QUEUED_ON_GLOO, _MOST_QUEUED = 128 << 10, 32 << 10

_Action = Callable[[], None]


def is_worthwhile(messages: int, total_bytes: int) -> bool:
    """Return whether a call is worth simulating event by event.

    It must have at most 10,000 messages, and they must average more than one Ethernet frame.
    """
    return 0 < messages <= _MOST_MESSAGES and total_bytes > messages * FRAME_PAYLOAD


def play(plan: Plan, topology: Topology, itemsize: int) -> float:
    """Return the seconds until the last rank has finished the first schedule of `plan`."""
    own_tapes = tapes(programs(plan.schedules[0](), topology, plan.widens))
    finished = _Playback(own_tapes, topology, itemsize).run()
    return max(finished[rank] for rank in topology.live_ranks)


@dataclass
class _Event:
    """An event happens once, and at most one action waits for it."""

    has_happened: bool = False
    waiter: _Action | None = None

    def happen(self) -> None:
        self.has_happened = True
        if self.waiter:
            self.waiter()

    def then(self, action: _Action) -> None:
        if self.has_happened:
            action()
        else:
            self.waiter = action


@dataclass
class _MessageEvents:
    """These are the three events in the life of a message."""

    cleared: _Event = field(default_factory=_Event)  # the receiver has said that it is ready
    sent: _Event = field(default_factory=_Event)
    arrived: _Event = field(default_factory=_Event)


@dataclass
class _Connection:
    """A connection carries the bytes from one node to another, in order."""

    links: list[int]
    delay: float
    written: int = 0  # bytes so far
    handed: int = 0  # how many of those have been handed to the first link
    queued: int = 0  # how many of those are still waiting for that link, or on it
    # Each message's end among the bytes written, with the event that is due at that end.
    unsent: deque[tuple[int, _Event]] = field(default_factory=deque)
    unarrived: deque[tuple[int, _Event]] = field(default_factory=deque)


class _Playback:
    """This is a discrete-event simulation of one call."""

    def __init__(self, own_tapes: list[Tape], topology: Topology, itemsize: int) -> None:
        assert isinstance(topology.costs, FabricCosts)
        self._tapes, self._topology, self._itemsize = own_tapes, topology, itemsize
        self._costs = topology.costs
        elements = sum(e.room for tape in own_tapes for e in tape.envelopes if e.outgoing)
        self._segment = max(_SEGMENT, elements * itemsize // _MOST_SEGMENTS)
        most_queued = _MOST_QUEUED_ON_GLOO if self._costs.notices else _MOST_QUEUED
        self._most_queued = max(most_queued, 2 * self._segment)
        self._now = 0.0
        self._event_queue: list[tuple[float, int, _Action]] = []
        self._serial = itertools.count()
        self._rates: list[float] = topology.bandwidth.repeat(2).tolist()
        self._free = [0.0] * len(self._rates)  # when each directed link has emptied its queue
        self._connections: dict[tuple[int, int], _Connection] = {}
        self._messages: dict[tuple[int, int, int], _MessageEvents] = {}
        self._finished = [0.0] * len(own_tapes)

    def run(self) -> list[float]:
        late = dict(self._topology.late)
        for node in range(len(self._tapes)):
            self._at(late.get(node, 0.0), partial(self._resume, self._execute(node)))
        while self._event_queue:
            self._now, _, action = heapq.heappop(self._event_queue)
            action()
        return self._finished

    def _at(self, time: float, action: _Action) -> None:
        heapq.heappush(self._event_queue, (time, next(self._serial), action))

    def _resume(self, process: Iterator[float | _Event]) -> None:
        """Run a node until it next works for some seconds, or waits for an event."""
        for pause in process:
            if not isinstance(pause, _Event):
                return self._at(self._now + pause, partial(self._resume, process))
            if not pause.has_happened:
                return pause.then(partial(self._resume, process))

    def _execute(self, node: int) -> Iterator[float | _Event]:
        """Play one node's tape. Yield the seconds that it works, and the events that it awaits."""
        tape, costs = self._tapes[node], self._costs
        for each in tape.instructions:
            if isinstance(each, Fold):
                is_local_copy = each.sources == (OWN,)
                passes = 1 if is_local_copy else len(each.sources) - 1
                yield passes * (each.hi - each.lo) * self._itemsize / costs.reduce_rate
                continue
            assert isinstance(each, Start | Wait)
            envelope = tape.envelopes[each.envelope]
            src, dst = (node, envelope.peer) if envelope.outgoing else (envelope.peer, node)
            message = self._messages.setdefault((src, dst, envelope.tag), _MessageEvents())
            if isinstance(each, Wait):
                yield message.sent if envelope.outgoing else message.arrived
            elif envelope.outgoing:
                yield costs.overhead
                size = envelope.room * self._itemsize
                write = partial(self._write, src, dst, size, message.sent, message.arrived)
                if costs.notices:
                    message.cleared.then(write)
                else:
                    write()
            elif costs.notices:
                self._write(dst, src, 1, _Event(), message.cleared)
        self._finished[node] = self._now

    def _write(self, src: int, dst: int, size: int, sent: _Event, arrived: _Event) -> None:
        """Append a message of `size` bytes to the connection from `src` to `dst`."""
        if not (connection := self._connections.get((src, dst))):
            links = [int(link[0]) for _, link in self._topology.hops(src, dst)]
            delay = self._costs.latency + self._costs.hop_delay * (len(links) - 1)
            connection = self._connections[src, dst] = _Connection(links, delay)
        connection.written += size
        connection.unsent.append((connection.written, sent))
        connection.unarrived.append((connection.written, arrived))
        self._fill_queue(connection)

    def _fill_queue(self, connection: _Connection, freed: int = 0) -> None:
        """Queue as many of the connection's next segments on its first link as fit.

        `freed` is the number of bytes that have just left that queue.
        """
        connection.queued -= freed
        while connection.unarrived and connection.queued < self._most_queued:
            end, _ = connection.unarrived[0]
            size = min(self._segment, end - connection.handed)
            connection.handed += size
            connection.queued += size
            arrived = connection.unarrived.popleft()[1] if connection.handed == end else None
            self._cross(connection, 0, size, self._now, arrived)
            self._at(self._free[connection.links[0]], partial(self._fill_queue, connection, size))
        while connection.unsent and connection.unsent[0][0] - connection.handed <= _SOCKET_BUFFER:
            self._at(self._now, connection.unsent.popleft()[1].happen)

    def _cross(
        self, connection: _Connection, hop: int, size: int, tail: float, arrived: _Event | None
    ) -> None:
        """Queue a segment of `size` bytes on link number `hop` of the connection's route.

        `tail` is the time at which the segment's last byte leaves the previous link. `arrived` is
        given only for the last segment of a message.
        """
        link = connection.links[hop]
        head = max(self._now, self._free[link])
        self._free[link] = head + size / self._rates[link]
        tail = max(tail, self._free[link])
        if hop + 1 < len(connection.links):
            self._at(head, partial(self._cross, connection, hop + 1, size, tail, arrived))
        elif arrived:
            self._at(tail + connection.delay, arrived.happen)
