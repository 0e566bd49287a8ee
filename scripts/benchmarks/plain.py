"""A plain C loop over MPI_Allreduce, on the ranks and the network that arb would use."""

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


class Timed(NamedTuple):
    us: float
    pace_us: float  # of a plain exchange, just then


class Plain:
    def __init__(self, library: str, folder: Path, samples: int = 41, **flags: str) -> None:
        """`flags` are those of `arb run` that place the ranks."""
        self._prefix, self._program, self._flags = environment(library), folder / "loop", flags
        intel = library == "Intel MPI"  # whose wheel has no header, but MPICH's interface
        include, lib = environment("MPICH" if intel else library) / "include", self._prefix / "lib"
        linked = next(lib.glob("libmpi.so.*"))
        source = Path(__file__).with_name("allreduce_loop.c")
        options = ["-O2", f"-DSAMPLES={samples}", f"-I{include}", f"-Wl,-rpath,{lib}"]
        compiler = os.environ.get("CC", "cc")
        subprocess.run([compiler, *options, "-o", self._program, source, linked], check=True)

    def times(self, sizes: Sequence[int], variables: Mapping[str, str] = {}) -> dict[int, Timed]:
        """Of one launch."""
        command = [self._prefix / "bin/python", "-m", __name__, json.dumps(self._flags)]
        env = os.environ | {"PYTHONPATH": str(ROOT / "scripts"), **variables}
        command += [self._program, *map(str, sizes)]
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
        lines = re.findall(r"^(\d+) ([\d.]+) ([\d.]+)$", done.stderr, re.MULTILINE)
        return {int(size): Timed(float(own), float(pace)) for size, own, pace in lines}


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
