"""A plain C loop over MPI's collectives, on the ranks and the network that arb would use."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from .harness import LIMIT, ROOT
from .peers import environment

_NETWORKS = "PLAIN_NETWORKS"
_LINE = re.compile(r"^([a-z_]+) (\d+) ([\d.]+) ([\d.]+)$", re.MULTILINE)  # mpi_loop.c prints these


class Timed(NamedTuple):
    us: float
    pace_us: float  # the time of an MPI_Sendrecv in the same launch; 0 except for an allreduce


class Plain:
    def __init__(self, library: str, folder: Path, samples: int = 41, **flags: str) -> None:
        """`flags` are those of `arb run` that place the ranks."""
        self._prefix, self._program, self._flags = environment(library), folder / "loop", flags
        intel = library == "Intel MPI"  # whose wheel has no header, but MPICH's interface
        include, lib = environment("MPICH" if intel else library) / "include", self._prefix / "lib"
        linked = next(lib.glob("libmpi.so.*"))
        source = Path(__file__).with_name("mpi_loop.c")
        options = ["-O2", f"-DSAMPLES={samples}", f"-I{include}", f"-Wl,-rpath,{lib}"]
        compiler = os.environ.get("CC", "cc")
        self._build = [compiler, *options, source, linked]
        subprocess.run([*self._build, "-o", self._program], check=True)

    def build_shared_library(self) -> Path:
        """Build the loop as a library that arb's ranks can load, and return its path."""
        path = self._program.with_suffix(".so")
        subprocess.run([*self._build, "-shared", "-fPIC", "-o", path], check=True)
        return path

    def times(self, sizes: Sequence[int], variables: Mapping[str, str] = {}) -> dict[int, Timed]:
        """Return the allreduce's time at each size, from one launch."""
        return self.times_of({"allreduce": sizes}, variables)["allreduce"]

    def times_of(
        self, sizes: Mapping[str, Sequence[int]], variables: Mapping[str, str] = {}
    ) -> dict[str, dict[int, Timed]]:
        """Return each collective's time at each of its `sizes`, all from one launch."""
        command = [self._prefix / "bin/python", "-m", __name__, json.dumps(self._flags)]
        env = os.environ | {"PYTHONPATH": str(ROOT / "scripts"), **variables}
        command.append(self._program)
        for collective, own in sizes.items():
            command += [collective, *map(str, own)]
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
        found: dict[str, dict[int, Timed]] = {collective: {} for collective in sizes}
        for name, size, us, pace in _LINE.findall(done.stderr):
            found[name][int(size)] = Timed(float(us), float(pace))
        return found


def _launch(flags: dict[str, str], command: list[str]) -> None:
    from allreduce_bench.bench.cluster.fabric.network import Fabric
    from allreduce_bench.bench.launch import mpiexec
    from allreduce_bench.bench.launch.local import Local
    from allreduce_bench.studies.options import load_options
    from allreduce_bench.studies.settings import resolve

    options = load_options({"backend": "mpi", **flags})
    setting, networks = resolve(options.points[0], options, Local()).setting, []
    with ExitStack() as stack:
        if setting.rate_mbit:
            stack.callback((fabric := Fabric(setting.topology, setting.rate_mbit)).close)
            networks = [fabric.namespace(node) for node in range(len(setting.processes))]
        else:
            mpiexec.prefer_private_network()
        ranks = mpiexec.MpiRanks(
            setting, [__spec__.name, *command], {_NETWORKS: json.dumps(networks)}
        )
        stack.callback(ranks.end, orderly=True)
        ranks.process.wait(LIMIT)


def _become(networks: list[str], command: list[str]) -> None:
    if networks:
        from allreduce_bench.bench.cluster.fabric import namespaces

        namespaces.enter(networks[int(os.environ["OMPI_COMM_WORLD_RANK"])])
    os.execv(command[0], command)


if __name__ == "__main__":
    if _NETWORKS in os.environ:
        _become(json.loads(os.environ[_NETWORKS]), sys.argv[1:])
    _launch(json.loads(sys.argv[1]), sys.argv[2:])
