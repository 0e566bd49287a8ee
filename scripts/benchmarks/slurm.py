"""The test cluster of scripts/cluster, for benchmarks and tests."""

import csv
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

from .harness import ROOT, Unavailable

# How to start a job that survives faults, with its data on data0.
RECOVERING = {
    "gloo": "GLOO_SOCKET_IFNAME=data0 srun {shape} --no-kill -K0",
    "mpi": "OMPI_MCA_btl_tcp_if_include=data0 salloc {shape} --no-kill mpirun --with-ft ulfm",
}
TIMEOUT = 2
SIZES = "1K..512K"
CASES = 20  # of SIZES, with `vendor` and `ring`

# For each Python that runs arb: its rank, as the innermost launcher counts, and its pid.
_RANKS = r"""
for pid in $(ls /proc | grep '^[0-9]' | sort -n); do
    mapfile -d '' words </proc/$pid/cmdline
    [[ ${words[*]} =~ ^[^\ ]*python[^\ ]*\ ([^\ ]*/arb|-u\ -m\ allreduce_bench)\  ]] || continue
    mapfile -d '' words </proc/$pid/environ
    for name in OMPI_COMM_WORLD_RANK RANK SLURM_PROCID; do
        [[ " ${words[*]}" =~ \ $name=([0-9]+) ]] && echo "${BASH_REMATCH[1]} $pid" && break
    done
done 2>/dev/null
true
"""


class Cluster:
    """It goes down with this process, however that ends."""

    def __init__(self, hosts: int = 4) -> None:
        self.hosts = [f"n{number + 1}" for number in range(hosts)]
        self.folder = Path(tempfile.gettempdir(), f"arb-cluster-{os.getpid()}")
        self.work = self.folder / "work"
        self._env = os.environ | {"CLUSTER": str(self.folder), "OWNER": str(os.getpid())}

    def __enter__(self) -> "Cluster":
        self.do("up", len(self.hosts))
        return self

    def __exit__(self, *_: object) -> None:
        self.do("down")

    def do(self, *arguments: object) -> str:
        command = [ROOT / "scripts/cluster", *map(str, arguments)]
        done = subprocess.run(command, env=self._env, capture_output=True, text=True, timeout=300)
        if done.returncode:
            raise Unavailable(f"cluster {arguments[:2]}: {done.stderr.strip()}")
        return done.stdout

    def on(self, host: str, line: str) -> str:
        return self.do("on", host, "bash", "-c", line)

    def run(self, line: str) -> str:
        """What a job that must succeed has printed."""
        job = self.begin(line)
        if (code := job.wait()) != 0:
            raise Unavailable(f"{line} gave {code}: {job.output}")
        return job.output

    def begin(self, line: str, host: str = "head") -> "Job":
        command = [ROOT / "scripts/cluster", "on", host, "bash", "-c", line]
        with tempfile.NamedTemporaryFile("w", dir=self.folder, delete=False) as log:
            how = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            return Job(subprocess.Popen(command, env=self._env, **how), Path(log.name))

    def processes(self, host: str) -> list[tuple[int, int]]:
        """The task and the pid of each of arb's processes there. The coordinator is task 0 too."""
        lines = self.on(host, _RANKS).splitlines()
        return [(int(task), int(pid)) for task, pid in map(str.split, lines)]

    def sweep(self, backend: str, hosts: int, each: int, flags: str = "--recover") -> "Job":
        """Start one into `out`, and return once it has its first row."""
        launcher = RECOVERING[backend].format(shape=f"-N{hosts} --ntasks-per-node {each}")
        line = f"arb run {flags} --sizes {SIZES} -n 15 --timeout {TIMEOUT}s --out out"
        self.await_rows(job := self.begin(f"{launcher} {line}"), 1)
        return job

    def strike(self, fault: str, host: str, task: int | None = None) -> None:
        """`off` and `dark` hit the host; KILL and STOP a task, or all of arb's processes there."""
        if fault.islower():
            self.do(fault, host)
            return
        pids = [pid for number, pid in self.processes(host) if task in (None, number)]
        self.on(host, f"kill -{fault} {' '.join(map(str, pids if task is None else pids[:1]))}")

    def left(self) -> list[tuple[int, int]]:
        """arb's processes on all hosts that are on."""
        powered = [host for host in self.hosts if (self.folder / f"{host}.pid").exists()]
        return [each for host in powered for each in self.processes(host)]

    def await_end(self, seconds: float = 90) -> bool:
        """Whether all tasks end. After a lost host the launcher waits longer, for Slurm."""
        deadline = time.monotonic() + seconds
        for host in self.hosts:
            while (self.folder / f"{host}.pid").exists() and self.processes(host):
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.3)
        return True

    def info(self, out: str = "out") -> dict:
        return json.loads((self.work / out / "run.json").read_text())

    def rows(self, out: str = "out") -> list[dict[str, str]]:
        path = self.work / out / "results.csv"
        return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []

    def await_rows(self, job: "Job", count: int, out: str = "out") -> None:
        deadline = time.monotonic() + 120
        while len(self.rows(out)) < count:
            if job.process.poll() is not None or time.monotonic() > deadline:
                raise Unavailable(f"the job gave no row {count}: {job.output}")
            time.sleep(0.02)


class Job:
    def __init__(self, process: subprocess.Popen, log: Path) -> None:
        self.process, self._log = process, log

    @property
    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def wait(self, seconds: float = 120) -> int | None:
        """Its exit code; None if it hangs."""
        try:
            return self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
