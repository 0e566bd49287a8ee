"""Find the links of the fabric that lose packets, by sending numbered datagrams over each.

A link keeps their order, so one is lost only if a later one has come. A link that is slow, long or
dead therefore shows no loss.
"""

import contextlib
import itertools
import socket
import struct
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from allreduce_bench.fabric.network import Fabric
from allreduce_bench.faults.diagnosis import Count
from allreduce_bench.measure.coordinator import Coordinator
from allreduce_bench.topology.graph import Link

_IN_ALL = 24_000  # datagrams that the links share
_FEWEST, _MOST = 400, 4000  # each way over one link
_BURST = 8
_QUIET = 0.03  # seconds beyond the delay, after which no more are expected
_PATIENCE = 1.0  # seconds of waiting for slow links
_TRIES = 3
_MEMINFO = 55  # a socket's figures, of which the ninth counts what it had no room for


def count_losses(coordinator: Coordinator, links: Iterable[Link]) -> dict[Link, Count]:
    """Those of `links` that lost any are tried again, at length."""
    if not (fabric := coordinator.fabric):
        return {}
    first = _count(fabric, list(links))
    suspects = [link for link, count in first.items() if count.lost]
    for link, count in _count(fabric, suspects).items():
        first[link] = Count(first[link].lost + count.lost, first[link].sent + count.sent)
    return first


def live_links(coordinator: Coordinator) -> list[Link]:
    """In the terms that faults use: on a crossbar, the pairs of ranks."""
    topology = coordinator.topology
    if topology.crossbar:
        return [p for p in itertools.combinations(coordinator.ranks, 2) if topology.has_link(*p)]
    return [(a, b) for a, b in topology.links[topology.live_links].tolist()]


@dataclass
class _End:
    handle: socket.socket
    peer: tuple[str, int]
    sent: int = 0
    received: int = 0
    reached: int = 0  # the highest number that has come, from 1

    def send(self, most: int) -> bool:
        before = self.sent
        with contextlib.suppress(OSError):  # the link is full, or there is no route
            while self.sent < min(most, before + _BURST):
                self.handle.sendto((self.sent + 1).to_bytes(2), self.peer)
                self.sent += 1
        return self.sent > before

    def receive(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self.reached = max(self.reached, int.from_bytes(self.handle.recv(2)))
                self.received += 1

    @property
    def lost(self) -> int:
        unread = struct.unpack("9I", self.handle.getsockopt(socket.SOL_SOCKET, _MEMINFO, 36))[8]
        return max(0, self.reached - self.received - unread)


def _count(fabric: Fabric, links: Collection[Link]) -> dict[Link, Count]:
    """A try during which the fabric itself ran out of room says nothing about any link."""
    for _ in range(_TRIES if links else 0):
        with contextlib.ExitStack() as stack:
            ends = {}
            for link in links:
                one, other = map(stack.enter_context, fabric.datagram_pair(link))
                ends[link] = _End(one, other.getsockname()), _End(other, one.getsockname())
            before = fabric.lag()
            _exchange([end for pair in ends.values() for end in pair], fabric.delays.over(2))
            if not (fabric.lag() - before).spilled:
                return {
                    link: Count(a.lost + b.lost, a.reached + b.reached)
                    for link, (a, b) in ends.items()
                }
    return {}


def _exchange(ends: list[_End], delay: float) -> None:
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
