"""Where and how cases run, with every default resolved."""

from collections import Counter
from dataclasses import dataclass

from allreduce_bench.bench.backends.base import Backend
from allreduce_bench.bench.cluster.gpus import Gpu
from allreduce_bench.bench.faults.culprits import ProcessLocation
from allreduce_bench.bench.measure.cases import RunTarget
from allreduce_bench.elements import ITEMSIZE
from allreduce_bench.plan.plugins import Plugin
from allreduce_bench.runtime.hosts import Host, is_oversubscribed
from allreduce_bench.topology.graph import Topology


@dataclass(frozen=True)
class Process:
    """Where one node's process runs."""

    host: Host
    group: int = 0  # the host's number; a launcher may treat one machine as several
    gpu: Gpu | None = None
    gpu_index: int | None = None
    task: int | None = None  # the process's rank under an outside launcher, such as mpirun

    @property
    def device(self) -> str:
        return "cpu" if self.gpu_index is None else f"cuda:{self.gpu_index}"


@dataclass(frozen=True)
class Setting:
    """The topology, processes, backend and options with which cases are measured."""

    topology: Topology  # with the emulated rates and costs, where it is emulated
    processes: tuple[Process, ...]  # the ranks', then those of any helpers that are processes
    backend: type[Backend]
    device: str = "cpu"
    transport: str = "p2p"
    rate_mbit: float | None = None  # of the fabric's fastest link; None without a fabric
    mode: str = "isolated"
    dtype: str = "float32"
    op: str = "sum"
    timeout: float = 10.0
    iters: int | None = None
    warmup: int | None = None
    seed: int = 0
    recover: bool = False
    graphs: bool = False
    threads: bool = False  # whether several threads will call the library
    plugins: tuple[Plugin, ...] = ()
    variables: tuple[tuple[str, str], ...] = ()  # to add to the ranks' environment

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def hosts(self) -> int:
        return len({process.group for process in self.processes})

    @property
    def host_names(self) -> dict[int, str]:
        """Return each host's name, by host number.

        A launcher may treat one machine as several hosts. Their names then end in their numbers.
        """
        names = {process.group: process.host.name for process in self.processes}
        counts = Counter(names.values())
        return {n: name if counts[name] == 1 else f"{name}#{n}" for n, name in names.items()}

    @property
    def places(self) -> dict[int, ProcessLocation]:
        names = self.host_names
        return {
            n: ProcessLocation(names[p.group], p.task, p.device)
            for n, p in enumerate(self.processes)
        }

    @property
    def oversubscribed(self) -> bool:
        return is_oversubscribed([process.host for process in self.processes])

    @property
    def target(self) -> RunTarget:
        """Return what the planner needs to know about this setting."""
        where = tuple(process.group for process in self.processes), self.oversubscribed
        how = self.backend.traits(), self.transport, self.device, self.mode
        return RunTarget(*how, *where, runs_on=self.backend)

    def graphed(self, count: int) -> bool:
        """Return whether calls of `count` elements run in a CUDA graph."""
        return self.graphs and count > 0 and self.topology.ranks > 1

    @property
    def launch(self) -> tuple[object, ...]:
        """Return a key that is equal for settings that can run on the same started processes."""
        network = (self.topology.recipe, self.rate_mbit)
        return (*network, self.processes, self.backend, self.threads, self.recover, self.variables)
