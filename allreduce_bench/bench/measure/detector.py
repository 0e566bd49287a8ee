"""Gather symptoms from the workers, and pass them to the diagnosis.

The symptoms come from a roll call: every node is asked which peer it waits for, and whose beacons
(small UDP packets) it receives.
"""

import secrets
import time
from collections import defaultdict
from dataclasses import replace

from allreduce_bench.bench.cluster.control.messages import Done, Pulse
from allreduce_bench.bench.cluster.control.workers import Trouble
from allreduce_bench.bench.faults.beacons import LISTEN
from allreduce_bench.bench.faults.culprits import Diagnosis, NamedHost
from allreduce_bench.bench.faults.diagnosis import Symptoms, diagnose
from allreduce_bench.bench.faults.losses import find_lossy_links
from allreduce_bench.bench.measure.commands import Examine, State
from allreduce_bench.bench.measure.coordinator import Coordinator
from allreduce_bench.bench.results.row import grouped
from allreduce_bench.runtime import machine

_REPLY_GAP = 0.15  # seconds by which one healthy node's reply may trail another's
_SILENCE = LISTEN + _REPLY_GAP  # seconds with no reply or beacon that make a node frozen
_PATIENCE = 5.0  # seconds to wait for the reply of a node that is more likely slow than frozen
_POLL_INTERVAL = 0.02  # seconds between two looks at whether a silent node is still working
_ALL_PAIRS = 64  # with more nodes, beacons go only to peers whose numbers differ by a power of two


class Detector:
    """Finds failed nodes, links and hosts. It never knows which faults were injected."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator

    def diagnose(self, doubting: bool = False, silence: float = _SILENCE) -> Diagnosis:
        """Ask every node for its state, and return the nodes, links and hosts to blame.

        See `symptoms` for the meaning of `doubting` and `silence`.
        """
        coordinator, symptoms = self._coordinator, self.symptoms(doubting, silence)
        # A lossy link may look dead, or may pass the beacons and still hold up a call.
        if found := diagnose(replace(symptoms, waiting={}), coordinator.topology):
            return found | find_lossy_links(coordinator, found.links)
        if symptoms.waiting and (found := find_lossy_links(coordinator)):
            return found
        return diagnose(symptoms, coordinator.topology)

    def confirmed(self) -> Diagnosis:
        """Diagnose twice, and return only the culprits that both diagnoses find.

        Use this when no call has broken, because a busy machine can delay beacons and replies,
        and so cause a false alarm. The second diagnosis waits much longer for a silent node.
        """
        found = self.diagnose()
        return found and found & self.diagnose(silence=_PATIENCE)

    def explain(self, trouble: Trouble) -> tuple[Diagnosis, str]:
        """Return the diagnosis of `trouble`, and its cause in words."""
        found, coordinator = self.diagnose(), self._coordinator
        cause = found.explain(coordinator.topology, coordinator.setting.places)
        return found, cause or f"{trouble}, though every rank answers and hears every other"

    def symptoms(self, doubting: bool = False, silence: float = _SILENCE) -> Symptoms:
        """Ask every node for its state, and return the symptoms.

        The nodes exchange beacons, which are small UDP packets. Between hosts a firewall may drop
        them all, so there a beacon counts as missing only if an earlier beacon on the same path has
        arrived. With `doubting`, it is enough that an interface of the same name has carried a
        beacon between any two hosts. A node counts as silent if neither its reply nor any of its
        beacons has come within `silence` seconds. That time starts only after the wait for busy
        nodes, and is extended while other nodes' replies keep coming.
        """
        coordinator = self._coordinator
        workers = coordinator.workers
        nodes = coordinator.nodes
        backend = coordinator.setting.backend
        call_has_resumed = self._await_busy_nodes() > _SILENCE
        list(workers.receive(0))
        alive = [node for node in nodes if node not in workers.closed]
        peers = {node: self._peers(node, alive) for node in alive}
        token, before = secrets.token_hex(8), workers.acknowledged()
        commands = {}
        for node in alive:
            called = tuple((peer, workers.hellos[peer].beacons) for peer in peers[node])
            commands[node] = Examine(node, called, token, backend.name, workers.address(node))
        replies = self._collect_delayed(commands, silence)
        closed = workers.closed.intersection(nodes) - workers.frozen
        replies = {node: reply for node, reply in replies.items() if node not in workers.closed}
        silent = set(nodes) - closed - replies.keys()

        came = {(peer, node, on) for node, reply in replies.items() for peer, on in reply.heard}
        coordinator.history.heard |= came
        due = {
            (peer, node, on)
            for node, reply in replies.items()
            for peer in replies.keys() & peers[node]
            for on in reply.carriers
        }
        if hosts := self._hosts():
            known, processes = coordinator.history.heard, coordinator.setting.processes
            across = {on for a, b, on in known if processes[a].group != processes[b].group}
            due = {each for each in due if each in known or (doubting and each[2] in across)}
        unheard, deaf = {each[:2] for each in due - came}, defaultdict(set)
        if hosts:
            for _, node, on in due - came:
                deaf[node].add(on)
        waiting = {node: reply.awaited for node, reply in replies.items() if reply.busy}
        if call_has_resumed:  # the nodes are moving again, so their waits show no culprit
            waiting = {}
        return Symptoms(
            closed=closed,
            silent=silent,
            unheard=unheard,
            heard={each[:2] for each in due} - unheard,
            waiting=waiting,
            hosts=hosts,
            vanished=silent & {node for node, _ in before.items() & workers.acknowledged().items()},
            deaf=deaf,
        )

    def _await_busy_nodes(self) -> float:
        """Wait for the nodes on this machine that are working but do not answer yet.

        A node may be waiting for a core, or be in a long computation that holds Python's
        interpreter lock. A roll call at that moment would find it frozen, or its links dead.
        Return the seconds waited, which are at most `_PATIENCE`.
        """
        workers, pids = self._coordinator.workers, self._coordinator.pids
        pending = pids.keys() & self._coordinator.nodes
        serial, began = workers.send(dict.fromkeys(pending, Pulse())), time.monotonic()
        while pending and time.monotonic() < began + _PATIENCE:
            if messages := list(workers.receive(_POLL_INTERVAL)):
                pending -= {node for node, message in messages if message == Done(serial, None)}
            elif not any(machine.is_working(pids[node]) for node in pending):
                break
        return time.monotonic() - began

    def _hosts(self) -> list[NamedHost]:
        """Return the hosts with their live nodes, or nothing if the job has only one host."""
        setting = self._coordinator.setting
        names, processes = setting.host_names, setting.processes
        together = grouped(self._coordinator.nodes, lambda node: processes[node].group)
        hosts = [NamedHost(tuple(nodes), names[processes[nodes[0]].group]) for nodes in together]
        return hosts if len(names) > 1 else []

    def _peers(self, node: int, alive: list[int]) -> list[int]:
        """Return the nodes with which `node` exchanges beacons."""
        routed = self._coordinator.topology.reachable(node, alive)
        peers = [peer for peer, live in zip(alive, routed) if live and peer != node]
        if len(alive) > _ALL_PAIRS:
            return [peer for peer in peers if abs(peer - node).bit_count() == 1]
        return peers

    def _collect_delayed(self, commands: dict[int, Examine], silence: float) -> dict[int, State]:
        """Send the `Examine` commands repeatedly, and return the replies with all beacons heard.

        On an emulated network with a long delay, one round would end before any beacon has arrived.
        """
        arrival = time.monotonic() + self._coordinator.delay
        heard: dict[int, frozenset[tuple[int, str]]] = {}
        while True:
            in_time = time.monotonic() + LISTEN / 4 >= arrival
            replies = self._collect(commands, silence)
            for node, reply in replies.items():
                heard[node] = reply.heard | heard.get(node, frozenset())
            if in_time:
                return {node: replace(reply, heard=heard[node]) for node, reply in replies.items()}

    def _collect(self, commands: dict[int, Examine], silence: float) -> dict[int, State]:
        """Send the commands, and return the replies that come in time.

        If the whole machine is slow, all replies come late. So the wait goes on for as long as they
        keep coming.
        """
        workers = self._coordinator.workers
        serial, began = workers.send(commands), time.monotonic()
        replies: dict[int, State] = {}
        heard: set[int] = set()
        last_reply = began
        while pending := commands.keys() - replies.keys() - workers.closed:
            limit = _PATIENCE if pending & heard or not replies else silence
            deadline = max(began + limit, last_reply + _REPLY_GAP)
            messages = list(workers.receive(deadline - time.monotonic()))
            if not messages and time.monotonic() >= deadline:
                break
            for node, message in messages:
                if isinstance(message, Done) and message.serial == serial and message.value:
                    replies[node], last_reply = message.value, time.monotonic()
                    heard.update(peer for peer, _ in replies[node].heard)
        return replies
