"""What grows with the job: one rank's program with the ranks, and a run with its samples."""

import json
import resource
import subprocess
import sys
import time
from collections.abc import Iterator

from .harness import ROOT, Figure, arb

RANKS = 4096
SAMPLES = {"": 100_000, "--recover": 2000}


def measure() -> Iterator[Figure]:
    for algo, topo in (("ring", "full"), ("ring", "hypercube"), ("hring", "hypercube")):
        command = [sys.executable, "-m", "benchmarks.scale", algo, topo]
        seconds, peak = json.loads(subprocess.check_output(command, cwd=ROOT / "scripts"))
        case = f"One rank's program for `{algo}` on {RANKS:,} ranks of `{topo}`, 1 GiB"
        value, met = f"{seconds:.1f} s, {peak / 1e6:.0f} MB", seconds <= 10 and peak <= 300e6
        yield Figure(case, "measured", value, "at most 10 s and 300 MB", met)
    for flag, samples in SAMPLES.items():
        job = ("run", "--backend", "mpi", "--ranks", 2, "--sizes", 8, *flag.split(), "-n")
        start, few, many = (arb(*job, count) for count in (1, samples, 10 * samples))
        ratio = (many.seconds - start.seconds) / (few.seconds - start.seconds)
        case = f"{10 * samples:,} samples against {samples:,}, less start-up {flag}".strip()
        value = f"{ratio:.1f}× the time ({many.seconds:.1f} s)"
        yield Figure(case, "measured", value, "at most 13×", ratio <= 13 and not many.code)


def _compile(algo: str, topo: str) -> None:
    """All that a worker does between getting a case and binding it to memory."""
    from types import SimpleNamespace

    from allreduce_bench.plan.program import Choice, compile_for
    from allreduce_bench.plan.registry import Registry
    from allreduce_bench.runtime.binder import Binder
    from allreduce_bench.runtime.collective import Reduction
    from allreduce_bench.runtime.transports.base import Members
    from allreduce_bench.runtime.transports.gloo import GlooTransport
    from allreduce_bench.specs import Spec
    from allreduce_bench.topology.load import load_topology

    began, members = time.perf_counter(), Members.of_group(1234, RANKS, 1)
    topology = load_topology(topo, RANKS).with_costs(GlooTransport.costs)
    parts = Choice(((Spec(algo), 1 << 28, 1, 0),)).unfold(Registry.load(), topology, 4)
    (pieces,) = compile_for(members.node, parts).copies
    traits = {name: getattr(GlooTransport, name) for name in ("tags", "longest")}
    unconnected = SimpleNamespace(members=members, **traits)
    tapes = Binder(unconnected, Reduction("float32", "sum", RANKS)).lay_out(pieces)
    assert tapes.tiles[0].tape.instructions
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(
        json.dumps([time.perf_counter() - began, peak * (1 if sys.platform == "darwin" else 1024)])
    )


if __name__ == "__main__":
    _compile(*sys.argv[1:])
