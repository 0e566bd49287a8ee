"""The coordinator sends commands to all workers, with one method for each stage of measuring."""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.bench.backends.base import Needs
from allreduce_bench.bench.cluster.control.messages import Command, R
from allreduce_bench.bench.cluster.control.workers import JOIN_SECONDS, Workers
from allreduce_bench.bench.cluster.fabric.network import Fabric
from allreduce_bench.bench.faults.culprits import Diagnosis
from allreduce_bench.bench.faults.wrapper import Injection
from allreduce_bench.bench.measure import validation
from allreduce_bench.bench.measure.commands import (
    Abort,
    Arrange,
    Bind,
    Call,
    Compile,
    Fill,
    Force,
    Inspect,
    Join,
    LoadBatch,
    Meeting,
    Time,
    Vendor,
    Work,
)
from allreduce_bench.bench.measure.setting import Setting
from allreduce_bench.bench.measure.validation import Verdict
from allreduce_bench.elements import ITEMSIZE
from allreduce_bench.plan.program import Network
from allreduce_bench.runtime.transports.base import Members
from allreduce_bench.topology.graph import Topology
from allreduce_bench.transport_names import shares_memory, uses_sockets

_BACKSTOP = 3600.0  # seconds added to the workers' timeout, so that the coordinator's expires first
_RECONNECT = 10.0  # seconds
_FIRST_CALL_RATE = 100e6  # bytes per second and node that are assumed until a call has been timed
_TRIPS = 8  # one-way trips per node that connecting, or an unknown algorithm, may need
_IMPURE = (
    "the ranks did not all get the schedule that was planned; an algorithm must give the same "
    "steps each time and in every process, so seed its randomness and sort its sets"
)


@dataclass(frozen=True)
class Timing:
    """The times that all ranks reported for one `Time` command."""

    seconds: NDArray[np.float64]  # [sample, rank], per call
    wall: float  # seconds that the whole command took
    cpu: float  # CPU seconds that the workers and the coordinator spent on the command
    stalled: bool  # a redundant copy has stopped arriving
    shares: tuple[float, ...] = ()  # of a replay: each slot's seconds, on the slowest rank
    pauses: tuple[tuple[float, float], ...] = ()  # of each rank

    @property
    def slowest(self) -> NDArray[np.float64]:
        """Return the time of the slowest rank in each sample."""
        return self.seconds.max(axis=1)


class Refusal(NamedTuple):
    """Why a call cannot run, and the status that its row gets."""

    status: str
    reason: str


@dataclass
class LaunchHistory:
    """What the coordinator remembers about its workers when they form a new process group."""

    lost: Diagnosis = field(default_factory=Diagnosis)  # nodes and hosts that never come back
    heard: set[tuple[int, int, str]] = field(default_factory=set)  # from, to, on which interface
    # The quickest that a group has formed, in seconds, by backend and number of processes.
    forming: dict[tuple[str, int], float] = field(default_factory=dict)


class Coordinator:
    """Directs the workers of one launch, and tracks which nodes and links are still alive."""

    def __init__(
        self,
        workers: Workers,
        setting: Setting,
        fabric: Fabric | None = None,
        pids: Mapping[int, int] | None = None,
        history: LaunchHistory | None = None,
    ) -> None:
        """Take charge of `workers`. `pids` lists only the processes that faults may signal."""
        self.workers, self.setting, self.fabric, self.pids = workers, setting, fabric, pids or {}
        self.history, self.topology = history or LaunchHistory(), setting.topology
        self.lose(self.history.lost)
        self.library = ""
        self._connected: Topology | None = None
        self.broken = False  # a command was left unfinished
        self.watches_pauses = False  # whether timings say how long each rank was paused
        self._stalled = False
        self._works: list[Work] = []  # by slot
        self._calls: Sequence[Call] = ()

    @property
    def ranks(self) -> list[int]:
        return self.topology.live_ranks.tolist()

    @property
    def nodes(self) -> list[int]:
        """Return the live nodes that run as processes: the ranks, and some helpers."""
        return [n for n in range(len(self.setting.processes)) if n not in self.topology.dead_nodes]

    @property
    def delay(self) -> float:
        """Return the delay that the fabric adds on its longest route, in seconds."""
        return self.fabric.delays.longest(self.topology) if self.fabric else 0.0

    @property
    def _trips(self) -> float:
        """Return the extra seconds that a deadline allows for the emulated network's latency.

        This is for operations whose number of messages is unknown, such as connecting.
        """
        return _TRIPS * len(self.nodes) * self.delay

    @property
    def intact(self) -> bool:
        """Return whether the topology is unchanged since the first group, and no call is stuck."""
        return not (self.broken or self._stalled or self.topology is not self._connected)

    @property
    def absent(self) -> str:
        """Return a description of the nodes and hosts that are permanently lost."""
        return self.history.lost.explain(self.topology, self.setting.places)

    def lose(self, found: Diagnosis, lasting: bool = False) -> None:
        """Remove the nodes, links and hosts that `found` blames from the topology.

        If `lasting` is set, the nodes and hosts also stay out of every group that these workers
        form later.
        """
        # Two nodes that are stuck on a message may have no direct link. A new group may cure them.
        links = [link for link in found.links if self.topology.has_link(*link)]
        self.topology = self.topology.without(found.gone, links)
        if lasting:
            self.history.lost |= Diagnosis(found.nodes, {}, found.hosts, found.divided)

    def ask(
        self, command: Command[R], nodes: Iterable[int], seconds: float | None = None
    ) -> dict[int, R]:
        """Send `command` to `nodes`, wait up to `seconds`, and return each node's reply."""
        return self.workers.ask(dict.fromkeys(nodes, command), seconds)

    def connect(self) -> None:
        """Make the live nodes form a new process group.

        The deadline is shorter if earlier groups of the same size formed quickly.
        """
        setting, nodes, workers = self.setting, tuple(self.nodes), self.workers
        ranks, longest_wait = len(self.ranks), setting.timeout + _BACKSTOP
        oversubscribed = setting.oversubscribed
        needs = Needs(
            setting.device,
            len(workers.hellos),
            recover=setting.recover,
            threads=setting.threads,
            ended=len(workers.connected) < len(workers.hellos) or bool(self.history.lost),
        )
        commands = {
            node: Join(
                setting.backend.name,
                Members(node, nodes, ranks, longest_wait, oversubscribed),
                needs,
                workers.address(node),
                setting.processes[node].gpu_index,
                () if (own := workers.hellos[node].launched) and own.job else setting.plugins,
                spans_hosts=setting.hosts > 1,
                emulated=bool(self.fabric),
            )
            for node in nodes
        }
        began, forming = time.monotonic(), self.history.forming
        self.library = workers.ask(commands, setting.timeout + self._connecting())[nodes[0]]
        took = time.monotonic() - began
        forming[self._group] = min(took, forming.get(self._group, took))
        self.broken, self._connected = False, self._connected or self.topology

    @property
    def _group(self) -> tuple[str, int]:
        return self.setting.backend.name, len(self.setting.processes)

    def _connecting(self) -> float:
        """Return how many seconds the nodes may take to connect to each other."""
        quickest = self.history.forming.get(self._group, JOIN_SECONDS)
        return min(JOIN_SECONDS, _RECONNECT + 3 * quickest) + self._trips

    def abort(self) -> None:
        """Tell every connected worker to abandon its call and its group.

        Under MPI, live nodes also close their connections to lost hosts. Even on a revoked
        communicator, MPI waits for the rest of a message until its connection ends.
        """
        workers, live = self.workers, self.nodes

        def addresses(nodes: Iterable[int]) -> frozenset[str]:
            return frozenset(e.interface.address for n in nodes for e in workers.hellos[n].beacons)

        hosts = self.history.lost.hosts if self.setting.backend.mpi_job else ()
        lost = addresses(node for host in hosts for node in host.nodes) - addresses(live)
        workers.send({node: Abort(lost) if node in live else Abort() for node in workers.connected})

    def prepare(
        self,
        calls: Sequence[Call],
        work: Work | int,
        injection: Injection | None = None,
        plain: bool = False,
        digests: Mapping[int, Collection[int]] = {},
        slot: int | None = None,
    ) -> dict[int, Refusal]:
        """Compile and bind `calls` on all nodes. Return a `Refusal` for each call that cannot run.

        A call is identified by its index in `calls`, here and in later commands. For a probe of the
        network, `work` is only a size in bytes. With `plain`, the calls use the backend's send and
        receive, whatever `--transport` says. `digests` holds hashes of the schedules that were
        proved, and a call fails if a rank compiles another schedule. A replay calls this method
        once for each `slot`. A call that forces one of the library's algorithms is ready only after
        `force`.
        """
        setting, nodes, self._calls = self.setting, self.nodes, calls
        if isinstance(work, int):
            count, ranks = work // setting.itemsize, setting.topology.ranks
            work = Work(count, setting.dtype, setting.op, ranks, setting.seed)
        self._works[slot or 0 :] = [work]
        on_sockets = uses_sockets(setting.transport, setting.hosts)
        costed = setting.target.costed(self.topology, work.planned_dtype)
        network = Network.of(costed, scaled=bool(self.fabric) or on_sockets)
        local: dict[int, list[int]] = {}
        for node in nodes:
            local.setdefault(setting.processes[node].group, []).append(node)
        shares, restores = (
            shares_memory(setting.transport) and not plain,
            setting.mode == "isolated",
        )
        commands = {
            node: Compile(
                tuple(calls),
                network,
                work,
                restores and not plain and slot is None,
                tuple(together) if shares else None,
                injection or Injection(),
                slot or 0,
                on_sockets and not plain,
            )
            for together in local.values()
            for node in together
        }
        refusals, replies = {}, self.workers.ask(commands, None)
        groups = [group for group in work.live(nodes) if group]
        for number in range(len(calls)):
            found = [{replies[node][number].digest for node in group} for group in groups]
            if reasons := [own[number].refusal for own in replies.values() if own[number].refusal]:
                refusals[number] = Refusal("unsupported", reasons[0])
            elif any(len(each) > 1 or not each <= {*digests.get(number, each)} for each in found):
                refusals[number] = Refusal("failed", _IMPURE)
        later = {n for n, call in enumerate(calls) if isinstance(call, Vendor) and call.forced}
        numbers = tuple(n for n in range(len(calls)) if n not in refusals and n not in later)
        patience = min(1.0, setting.timeout / 3) if setting.recover else None
        bind = Bind(numbers, self._barrier(), setting.graphed(work.count), patience, slot or 0)
        # Only a deadline shows that a link between hosts is dead. GPUs also load kernels here.
        brief = setting.hosts > 1 and setting.device == "cpu"
        seconds = setting.timeout + (self._connecting() if brief else JOIN_SECONDS)
        seconds += len(numbers) * self.first_call(slot=slot or 0)
        for reasons_of_node in self.ask(bind, nodes, seconds).values():
            refusals |= {
                n: Refusal("unsupported", why) for n, why in zip(numbers, reasons_of_node) if why
            }
        return refusals

    def arrange(self, order: tuple[int, ...]) -> None:
        self.ask(Arrange(order), self.nodes)

    def force(self, number: int, slot: int = 0) -> str:
        """Bind call `number`, which forces the library to use one of its own algorithms.

        Return the reason why the library refuses the algorithm, or an empty string.
        """
        setting = self.setting
        seconds = setting.timeout + 3 * self.first_call(slot=slot)
        if setting.device != "cpu":
            seconds += JOIN_SECONDS
        command = Force(number, setting.graphed(self._works[slot].count), slot)
        reasons = self.ask(command, self.ranks, seconds)
        return next(filter(None, reasons.values()), "")

    def _barrier(self) -> Literal["library", "control", "shared"]:
        """Return the kind of barrier that comes before each sample.

        `library` is the library's own barrier, `shared` runs in shared memory, and `control` goes
        through the coordinator. On the emulated network (the fabric), the barrier must not use the
        emulated links. `shared` releases the ranks closest together. But it is set up through the
        library, so the fabric uses `control` if links may be cut or have a delay.
        """
        if shares_memory(self.setting.transport) and self.setting.hosts == 1:
            return "shared"
        if not self.fabric:
            return "library"
        return "control" if self.setting.recover or self.delay else "shared"

    def fill(self, pattern: str | None, slot: int = 0) -> None:
        self.ask(Fill(pattern, slot), self.nodes)

    def first_call(self, samples: int = 1, slot: int = 0) -> float:
        """Return a generous guess at the seconds per sample of a call that was never timed.

        The guess is used for deadlines. Start-up costs are spread over `samples` samples.
        """
        rate = self.topology.bandwidth.min(initial=1e12) if self.fabric else _FIRST_CALL_RATE
        size = self._works[slot].count * ITEMSIZE[self._works[slot].dtype]
        return (0.5 + self._trips) / samples + 2 * self.delay + size * len(self.nodes) / rate

    def callers(self, number: int) -> list[int]:
        """Return the nodes that take part in the prepared call `number`."""
        return self.ranks if isinstance(self._calls[number], Vendor | Meeting) else self.nodes

    def time(
        self, number: int, expected: float, samples: int = 1, calls: int = 1, slot: int | None = 0
    ) -> Timing:
        """Run the prepared call `number`, and return every rank's time for each of `samples`.

        A sample is `calls` calls back to back. It should take `expected` seconds, from which the
        deadline is computed. If `slot` is None, a sample is a whole replay.
        """
        ranks, nodes = self.ranks, self.callers(number)
        began, used = time.monotonic(), time.process_time()
        seconds = self.setting.timeout + 3 * expected * samples
        replies = self.ask(Time(number, samples, calls, slot, self.watches_pauses), nodes, seconds)
        stalled = any(reply.stalled for reply in replies.values())
        self._stalled |= stalled
        return Timing(
            np.array([replies[rank].seconds for rank in ranks]).T,
            time.monotonic() - began,
            time.process_time() - used + sum(reply.cpu for reply in replies.values()),
            stalled,
            max((replies[rank].shares for rank in ranks), key=sum),
            tuple(replies[rank].pauses for rank in ranks),
        )

    def verify_batch(
        self, number: int, slots: tuple[int, ...], expected: float, identical: bool
    ) -> list[Verdict]:
        """Run call `number` back to back on different inputs, and return a verdict on each result.

        The call runs once in each of `slots`. See `verify` for `identical`.
        """
        self.ask(LoadBatch(number, slots), self.callers(number))
        self.time(number, expected)
        verdicts = [self.verify(identical, slot, index) for index, slot in enumerate(slots)]
        self.ask(LoadBatch(number, ()), self.callers(number))
        return verdicts

    def verify(self, identical: bool = True, slot: int = 0, in_batch: int | None = None) -> Verdict:
        """Check the last call's result on all ranks, and return the verdict.

        If all ranks must hold `identical` bits, each rank first checks only its own part of the
        result, and the ranks' hashes of the whole result are compared. Otherwise, or if that check
        fails, each rank checks its whole result.
        """
        work = self._works[slot]
        identical &= work.collective.is_replicated
        for whole in (not identical, True):
            findings = self.ask(Inspect(whole, slot, in_batch), self.ranks)
            groups = [{r: findings[r] for r in group} for group in work.live(self.ranks) if group]
            if whole or all(map(validation.all_right, groups)):
                break
        verdicts = [validation.judge(group, identical) for group in groups]
        worst = max(verdicts, key=lambda verdict: bool(verdict.problem))
        return replace(worst, max_error=max(verdict.max_error for verdict in verdicts))
