"""Find the emulated links that lose packets, by sending numbered datagrams over each link.

A link keeps datagrams in order, so a datagram counts as lost only if a later one has arrived. A
link that is slow, has a long delay or is dead therefore shows no loss.
"""

import contextlib
import itertools
import socket
import sys
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from allreduce_bench.bench.cluster.fabric.network import Fabric
from allreduce_bench.bench.faults.culprits import Diagnosis
from allreduce_bench.bench.faults.diagnosis import Count, lossy_links
from allreduce_bench.topology.graph import Link, Topology

_IN_ALL = 24_000  # datagrams to divide among all links
_FEWEST, _MOST = 400, 4000  # each way over one link
_BURST = 8
_QUIET = 0.03  # seconds beyond the delay, after which no more are expected
_PATIENCE = 1.0  # seconds of waiting for slow links
_TRIES = 3
_RXQ_OVFL = 40  # with SO_RXQ_OVFL, each datagram says how many the full socket has dropped


class Searchable(Protocol):
    """The properties of a `Coordinator` that `find_lossy_links` needs."""

    @property
    def fabric(self) -> Fabric | None: ...

    @property
    def topology(self) -> Topology: ...

    @property
    def ranks(self) -> Sequence[int]: ...


def find_lossy_links(launch: Searchable, among: Collection[Link] | None = None) -> Diagnosis:
    """Probe all live links, or those in `among`, and return the links that lose packets.

    A link that loses any datagram is probed a second time, and both counts are added. Without an
    emulated network, the diagnosis is empty.
    """
    if not (fabric := launch.fabric):
        return Diagnosis()
    counts = _count(fabric, _live_links(launch) if among is None else among)
    suspects = [link for link, count in counts.items() if count.lost]
    for link, more in _count(fabric, suspects).items():
        counts[link] = Count(counts[link].lost + more.lost, counts[link].sent + more.sent)
    return lossy_links(counts)


def _live_links(launch: Searchable) -> list[Link]:
    """Return the live links as pairs of nodes. On a crossbar, each pair of ranks is a link."""
    topology = launch.topology
    if topology.crossbar:
        return [p for p in itertools.combinations(launch.ranks, 2) if topology.has_link(*p)]
    return [(a, b) for a, b in topology.links[topology.live_links].tolist()]


@dataclass
class _ProbeSocket:
    """The socket at one end of a probed link, with its counts of datagrams."""

    handle: socket.socket
    peer: tuple[str, int]
    sent: int = 0
    received: int = 0
    reached: int = 0  # the highest datagram number that has arrived; numbers start at 1
    unread: int = 0  # earlier datagrams that were dropped because this socket was full

    def __post_init__(self) -> None:
        self.handle.setsockopt(socket.SOL_SOCKET, _RXQ_OVFL, 1)

    def send(self, most: int) -> bool:
        """Send a burst of datagrams, up to a total of `most`. Return whether any was sent."""
        before = self.sent
        with contextlib.suppress(OSError):  # the link is full, or there is no route
            while self.sent < min(most, before + _BURST):
                self.handle.sendto((self.sent + 1).to_bytes(2), self.peer)
                self.sent += 1
        return self.sent > before

    def receive(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                number, told, *_ = self.handle.recvmsg(2, socket.CMSG_SPACE(4))
                self.reached = max(self.reached, int.from_bytes(number))
                self.unread = int.from_bytes(told[0][2], sys.byteorder) if told else 0
                self.received += 1

    @property
    def lost(self) -> int:
        return max(0, self.reached - self.received - self.unread)


def _count(fabric: Fabric, links: Collection[Link]) -> dict[Link, Count]:
    """Probe `links`, and return how many datagrams each link was given and how many it lost.

    The emulated network's relay, the thread that delays and forwards frames, drops frames when it
    is overloaded. An attempt in which it did so says nothing about the links, and is repeated. If
    that happens in all `_TRIES` attempts, the result is empty.
    """
    if not links:
        return {}
    for _ in range(_TRIES):
        with contextlib.ExitStack() as stack:
            ends = {}
            for link in links:
                one, other = map(stack.enter_context, fabric.datagram_pair(link))
                ends[link] = (
                    _ProbeSocket(one, other.getsockname()),
                    _ProbeSocket(other, one.getsockname()),
                )
            before = fabric.lag()
            _exchange([end for pair in ends.values() for end in pair], fabric.delays.over(2))
            if not (fabric.lag() - before).spilled:
                return {
                    link: Count(a.lost + b.lost, a.reached + b.reached)
                    for link, (a, b) in ends.items()
                }
    return {}


def _exchange(ends: list[_ProbeSocket], delay: float) -> None:
    """Send and receive on all `ends` until every datagram has arrived or no more are expected."""
    each = min(_MOST, max(_FEWEST, _IN_ALL // len(ends)))
    waited, quiet_from = 0.0, time.monotonic()
    while waited < _PATIENCE + delay and time.monotonic() < quiet_from + delay + _QUIET:
        before = sum(end.received for end in ends)
        moved = sum(end.send(each) for end in ends)
        for end in ends:
            end.receive()
        if all(end.reached == each for end in ends):
            return
        if moved or sum(end.received for end in ends) > before:
            quiet_from = time.monotonic()
        if not moved:
            time.sleep(0.002)
            waited += 0.002
