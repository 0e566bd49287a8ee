"""The coordinator's handle on a connected set of workers."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.control.channel import Message, pack
from allreduce_bench.control.workers import JOIN_SECONDS, Workers
from allreduce_bench.fabric.network import Fabric
from allreduce_bench.faults.wrapper import Orders
from allreduce_bench.measure import validation
from allreduce_bench.measure.cases import Case, Part, graphed
from allreduce_bench.measure.inputs import Inputs
from allreduce_bench.measure.setting import Setting
from allreduce_bench.measure.validation import Finding, Verdict
from allreduce_bench.runtime.backend import Members
from allreduce_bench.schedule.lowering import split
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Group, copy

_BACKSTOP = 3600.0  # the workers' own limit on a wait; the coordinator's always comes first
_FIRST_CALL_RATE = 100e6  # bytes per second and node that are assumed until a call has been timed


@dataclass(frozen=True)
class Timing:
    seconds: NDArray[np.float64]  # [sample, rank], per call
    wall: float  # of the whole command
    stalled: bool = False  # a redundant copy has stopped arriving

    @property
    def slowest(self) -> NDArray[np.float64]:
        return self.seconds.max(axis=1)


class Coordinator:
    def __init__(
        self,
        workers: Workers,
        setting: Setting,
        fabric: Fabric | None = None,
        pids: Mapping[int, int] | None = None,
    ) -> None:
        """`pids` are given only for processes that the coordinator may signal."""
        self.workers, self.setting, self.fabric, self.pids = workers, setting, fabric, pids or {}
        gone = set(range(len(setting.processes))) - set(workers.connected)
        self.topology = setting.topology.without(nodes=gone)
        self.library = ""
        self.broken = False  # a call was left unfinished
        self._size = 0

    @property
    def ranks(self) -> list[int]:
        return self.topology.live_ranks.tolist()

    @property
    def nodes(self) -> list[int]:
        """The live nodes that are processes."""
        return [n for n in range(len(self.setting.processes)) if n not in self.topology.dead_nodes]

    @property
    def places(self) -> dict[int, str]:
        return dict(enumerate(map(str, self.setting.processes)))

    def _ask(self, command: str, nodes: Iterable[int], seconds: float | None, **same: Any) -> Any:
        return self.workers.ask(command, dict.fromkeys(nodes, same), seconds)

    def connect(self, seconds: float = JOIN_SECONDS) -> None:
        """Form a group of the live nodes."""
        setting, nodes, ranks = self.setting, tuple(self.nodes), len(self.ranks)
        asked = self.workers.connected if setting.backend == "mpi" else nodes
        self.workers.closed -= set(asked) & set(self.workers.connected)
        arguments = {
            node: {
                "backend": setting.backend,
                "members": asdict(
                    Members(node, nodes, ranks, setting.timeout + _BACKSTOP, setting.oversubscribed)
                ),
                "gpu": setting.processes[node].gpu_index if node in nodes else None,
                "launched": len(self.workers.hellos),
                "threads": setting.threads,
            }
            for node in asked
        }
        self.library = self.workers.ask("connect", arguments, setting.timeout + seconds)[nodes[0]]
        self.broken = False

    def allocate(self, size: int, plain: bool = False) -> None:
        """Give every node buffers of `size` bytes. `plain` ones use the backend's own transport."""
        setting, processes, self._size = self.setting, self.setting.processes, size
        count, ranks = size // setting.itemsize, setting.topology.ranks
        inputs = Inputs("exact", setting.dtype, setting.op, count, ranks, setting.seed)
        shared, on_gpu = setting.transport == "shm" and not plain, setting.device == "cuda"
        common = {
            "inputs": asdict(inputs),
            "device": setting.device,
            "restores": setting.mode == "isolated",
            "staged": on_gpu and (shared or setting.backend == "gloo"),
            "host": setting.topology.host if on_gpu else None,
        }
        nodes, arguments = self.nodes, {}
        for node in nodes:
            local = (
                [n for n in nodes if processes[n].group == processes[node].group]
                if shared
                else None
            )
            arguments[node] = common | {"shared": local}
        self.workers.ask("allocate", arguments, None)

    def prepare(
        self, cases: Sequence[Case], orders: Mapping[int, Orders] | None = None
    ) -> dict[int, str]:
        """Bind `cases`, to be named by their index. Returns why any cannot run."""
        setting = self.setting
        packed = [None if case.is_vendor else self._pack(case.parts) for case in cases]
        spins = setting.transport == "shm" and setting.hosts == 1
        gate = self._pack([Part(_dissemination(self.ranks), 1)]) if spins else None
        arguments = {
            node: {
                "cases": [tables and tables[node] for tables in packed],
                "barrier": gate[node][0] if gate else "control" if self.fabric else "library",
                "graphs": graphed(setting, self._size),
                "orders": asdict(orders[node]) if orders else {},
            }
            for node in self.nodes
        }
        replies = self.workers.ask("prepare", arguments, setting.timeout + JOIN_SECONDS)
        return {int(case): why for reply in replies.values() for case, why in reply.items()}

    def _pack(self, parts: Sequence[Part]) -> dict[int, list[list[Any]]]:
        """For each node, each copy's pieces."""
        copies = [
            [split(schedule(), self.topology.nodes) for schedule in alternatives]
            for alternatives in zip(*(part.plan.schedules for part in parts))
        ]
        return {
            node: [[[pack(t[node]), *part[1:]] for t, part in zip(c, parts)] for c in copies]
            for node in self.nodes
        }

    def fill(self, pattern: str | None) -> None:
        self._ask("fill", self.nodes, None, pattern=pattern)

    def first_call(self) -> float:
        """A generous guess at how long a call takes, for the deadline of the first one."""
        rate = self.topology.bandwidth.min(initial=1e12) if self.fabric else _FIRST_CALL_RATE
        return 0.5 + self._size * len(self.nodes) / rate

    def time(
        self, index: int, case: Case, expected: float, samples: int = 1, calls: int = 1
    ) -> Timing:
        """Time a prepared case whose samples should take `expected` seconds each."""
        nodes, began = self.ranks if case.is_vendor else self.nodes, time.monotonic()
        seconds = self.setting.timeout + 3 * expected * samples
        replies = self._ask("time", nodes, seconds, case=index, samples=samples, calls=calls)
        times = np.array([replies[rank]["seconds"] for rank in self.ranks]).T
        stalled = any(reply["stalled"] for reply in replies.values())
        return Timing(times, time.monotonic() - began, stalled)

    def verify(self, case: Case) -> Verdict:
        """Judge the result of the last call. Copies may differ by rounding, so all is checked."""
        identical = case.copies == 1
        for whole in (not identical, True):
            replies: dict[int, Message] = self._ask("inspect", self.ranks, None, whole=whole)
            findings = {rank: Finding(**reply) for rank, reply in replies.items()}
            if whole or validation.all_right(findings):
                break
        return validation.judge(findings, identical)


def _dissemination(ranks: list[int]) -> Plan:
    """A barrier: after log₂p steps every rank has heard, at some remove, from every other."""
    group = Group.of(ranks, 1)
    steps = [[copy(group, group.shift(1 << k))] for k in range((len(ranks) - 1).bit_length())]
    return Plan("barrier", (lambda: steps,))
