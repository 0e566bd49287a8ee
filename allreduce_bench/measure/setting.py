"""Where and how cases run, with every default resolved."""

from dataclasses import dataclass

from allreduce_bench.elements import ITEMSIZE
from allreduce_bench.system.machine import Gpu
from allreduce_bench.topology.graph import Topology


@dataclass(frozen=True)
class Host:
    name: str
    cpu: str
    cores: int
    memory: int


@dataclass(frozen=True)
class Process:
    """Where one node's process runs."""

    host: Host
    group: int = 0  # the host's number; a launcher may treat one machine as several
    gpu: Gpu | None = None
    gpu_index: int | None = None

    @property
    def device(self) -> str:
        return "cpu" if self.gpu_index is None else f"cuda:{self.gpu_index}"

    def __str__(self) -> str:
        return f"{self.host.name}, {self.device}"


@dataclass(frozen=True)
class Setting:
    topology: Topology  # with the emulated rates and costs, where it is emulated
    processes: tuple[Process, ...]  # the ranks', then those of any helpers that are processes
    backend: str = "gloo"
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

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def hosts(self) -> int:
        return len({process.group for process in self.processes})

    @property
    def oversubscribed(self) -> bool:
        """Whether some machine has more nodes than cores."""
        hosts = [process.host for process in self.processes]
        return any(hosts.count(host) > host.cores for host in set(hosts))

    @property
    def launch(self) -> tuple[object, ...]:
        """Settings that agree in this can share one launch."""
        network = (self.topology.name, self.topology.file, self.rate_mbit)
        return (*network, self.processes, self.backend, self.threads, self.recover)
