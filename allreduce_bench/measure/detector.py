"""Gather symptoms from the workers, and have them diagnosed."""

import itertools
import time

from allreduce_bench.control.messages import Done
from allreduce_bench.control.workers import Trouble
from allreduce_bench.faults.beacons import LISTEN
from allreduce_bench.faults.diagnosis import Diagnosis, Symptoms, diagnose
from allreduce_bench.measure.commands import Examine, State
from allreduce_bench.measure.coordinator import Coordinator
from allreduce_bench.topology.graph import Link

_SILENCE = LISTEN + 0.15  # seconds without a reply or a beacon that make a node frozen
_PATIENCE = 5.0  # for a node that others have heard, and that is only slow to reply
_ALL_PAIRS = 64  # above this many nodes, each calls only those a power of two away


class Detector:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._serials = itertools.count(time.monotonic_ns())
        self._blocked: set[Link] = set()
        if coordinator.setting.hosts > 1:  # a firewall that drops datagrams is no dead link
            self._blocked = set(self.symptoms().unheard)

    def diagnose(self) -> Diagnosis:
        return diagnose(self.symptoms(), self._coordinator.topology)

    def explain(self, trouble: Trouble) -> tuple[Diagnosis, str]:
        """The diagnosis for a first symptom, and the cause in words."""
        found, coordinator = self.diagnose(), self._coordinator
        cause = found.explain(coordinator.topology, coordinator.places)
        return found, cause or f"{trouble}, though every rank answers and hears every other"

    def symptoms(self) -> Symptoms:
        workers, nodes = self._coordinator.workers, self._coordinator.nodes
        list(workers.receive(0))
        alive = [node for node in nodes if node not in workers.closed]
        peers = {node: self._peers(node, alive) for node in alive}
        serial = next(self._serials)
        beacons = {node: workers.hellos[node].beacon for node in alive}
        replies = self._collect(
            {n: Examine(n, tuple((p, beacons[p]) for p in peers[n]), serial) for n in alive}
        )
        closed = workers.closed.intersection(nodes)
        replies = {node: reply for node, reply in replies.items() if node not in closed}
        pairs = {(peer, node) for node in replies for peer in peers[node] if peer in replies}
        heard = {(peer, node) for peer, node in pairs if peer in replies[node].heard}
        return Symptoms(
            closed=closed,
            silent=set(nodes) - closed - replies.keys(),
            unheard=pairs - heard - self._blocked,
            heard=heard,
            waiting={node: reply.awaited for node, reply in replies.items() if reply.busy},
        )

    def _peers(self, node: int, alive: list[int]) -> list[int]:
        routed = self._coordinator.topology.reachable(node, alive)
        peers = [peer for peer, live in zip(alive, routed) if live and peer != node]
        if len(alive) > _ALL_PAIRS:
            return [peer for peer in peers if abs(peer - node).bit_count() == 1]
        return peers

    def _collect(self, commands: dict[int, Examine]) -> dict[int, State]:
        workers = self._coordinator.workers
        serial, began = workers.send(commands), time.monotonic()
        replies: dict[int, State] = {}
        heard: set[int] = set()
        while pending := commands.keys() - replies.keys() - workers.closed:
            limit = _PATIENCE if pending & heard or not replies else _SILENCE
            if (left := began + limit - time.monotonic()) <= 0:
                break
            for node, message in workers.receive(left):
                if isinstance(message, Done) and message.serial == serial and message.value:
                    replies[node] = message.value
                    heard.update(replies[node].heard)
        return replies
