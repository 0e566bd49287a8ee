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

from .harness import Figure, effort, rows

# Elements: the cheapest repair depends on the size, so the sets of faults take these in turn.
COUNTS = (3, 1009, 100_003, 1_000_003)

Part = int | tuple[int, int]  # a rank or a link


def measure() -> Iterator[Figure]:
    draw = random.Random(0)
    for dim in (3, 4):
        cube = load_topology(f"hypercube:dim={dim}")
        every = [s for size in (1, 2) for s in itertools.combinations(_parts(cube), size)]
        case = f"all single and double faults on the {dim}-cube"
        if len(every) > (most := effort(250, len(every))):
            case = f"{most} of the {len(every):,} single and double faults on the {dim}-cube"
            every = draw.sample(every, most)
        yield _proofs(case, cube, every)

    cube, draw, count = load_topology("hypercube:dim=6"), random.Random(0), effort(30, 1000)
    sets = (draw.sample(_parts(cube), draw.randint(1, 12)) for _ in range(count))
    yield _proofs(f"{count:,} random sets of up to 12 faults on the 6-cube", cube, sets)

    cuts = ["--fault", "cut:link=random", "--trials", 12]
    found = rows("sim", "--algo", "hring", "--topo", cube.name, "--sizes", "1G", *cuts)
    worst = max(float(row["time_us"]) / float(row["healthy_us"]) for row in found)
    case = "`hring` after one cut over its healthy time, 6-cube, 1 GiB, worst of 12 links"
    yield Figure(case, "simulated", f"{worst:.2f}×", "at most 1.3×", worst <= 1.3)


def _parts(cube: Topology) -> list[Part]:
    return [*range(cube.ranks), *((one, other) for one, other in cube.links.tolist())]


def _proofs(case: str, cube: Topology, sets: Iterable[Iterable[Part]]) -> Figure:
    registry, connected, proved = Registry.load(), 0, 0
    for faults, count in zip(sets, itertools.cycle(COUNTS)):
        ranks = [part for part in faults if isinstance(part, int)]
        left = cube.without(ranks, [part for part in faults if not isinstance(part, int)])
        if len(left.parts()) == 1:
            connected += 1
            with suppress(ArbError):
                check(registry.plan("hring", left, count, 4), left, count)
                proved += 1
    value = f"{proved} of {connected} that leave the cube connected"
    return Figure(f"`hring` proved after {case}", "proved", value, "all", proved == connected)
