"""`hring` after faults, without running it: the proofs, and the simulated cost of one cut."""

import itertools
import random
from collections.abc import Iterable, Iterator
from contextlib import suppress

from allreduce_bench.errors import ArbError
from allreduce_bench.plan.registry import Registry
from allreduce_bench.schedule.checker import check
from allreduce_bench.topology.graph import Topology
from allreduce_bench.topology.load import load_topology

from .harness import Figure, arb, rows, table

# Elements: the cheapest repair depends on the size, so the sets of faults take these in turn.
COUNTS = (3, 1009, 100_003, 1_000_003)

Place = int | tuple[int, int]  # a rank or a link


def measure() -> Iterator[Figure]:
    for dim in (3, 4):
        cube = load_topology(f"hypercube:dim={dim}")
        sets = (s for size in (1, 2) for s in itertools.combinations(_places(cube), size))
        yield _proofs(f"all single and double faults on the {dim}-cube", cube, sets)

    cube, draw = load_topology("hypercube:dim=6"), random.Random(0)
    sets = (draw.sample(_places(cube), draw.randint(1, 12)) for _ in range(1000))
    yield _proofs("1,000 random sets of up to 12 faults on the 6-cube", cube, sets)

    cuts = ["--fault", "cut:link=random", "--trials", 12]
    found = rows("sim", "--algo", "hring", "--topo", cube.name, "--sizes", "1G", *cuts)
    worst = max(float(row["time_us"]) / float(row["healthy_us"]) for row in found)
    case = "hring after one cut, 6-cube, 1 GiB, worst of 12 links"
    yield Figure(case, "simulated", f"{worst:.2f} × healthy", "at most 1.3 ×", worst <= 1.3)

    done = arb(
        "check", "--algo", "hring", "--topo", "hypercube:dim=12", "--sizes", "1G", "--csv", "-"
    )
    proved = [row["status"] for row in table(done)] == ["ok"]
    value = f"{'proved' if proved else 'not proved'} in {done.seconds:.0f} s"
    yield Figure("arb check of hring, 4,096 ranks, 1 GiB", "proved", value, "proved", proved)


def _places(cube: Topology) -> list[Place]:
    return [*range(cube.ranks), *map(tuple, cube.links.tolist())]


def _proofs(case: str, cube: Topology, sets: Iterable[Iterable[Place]]) -> Figure:
    registry, connected, proved = Registry.load(), 0, 0
    for faults, count in zip(sets, itertools.cycle(COUNTS)):
        ranks = [place for place in faults if isinstance(place, int)]
        left = cube.without(ranks, [place for place in faults if place not in ranks])
        if len(left.parts()) == 1:
            connected += 1
            with suppress(ArbError):
                check(registry.plan("hring", left, count, 4), left, count)
                proved += 1
    value = f"{proved} of {connected} connected remainders"
    return Figure(f"hring repaired after {case}", "proved", value, "all", proved == connected)
