"""How close `auto` and `forest` come to the best mix of trees, and how long `forest` plans."""

import random
import statistics
import time
from collections.abc import Iterator

from allreduce_bench.model.simulate import simulate
from allreduce_bench.plan.registry import Registry
from allreduce_bench.schedule.traffic import link_seconds, traffic
from allreduce_bench.topology.best_mix import best_mix
from allreduce_bench.topology.custom import custom_topology
from allreduce_bench.topology.graph import Topology
from allreduce_bench.topology.load import load_topology

from .harness import ROOT, Figure, arb, succeeded

GIB, MIB = 1 << 30, 1 << 20
MI250 = "two MI250 servers"
RATES = (10, 25, 50, 100)


def measure() -> Iterator[Figure]:
    yield from planning()
    yield from named_networks()
    yield from random_graphs(50)
    yield from large_simulations()


def _file(name: str) -> Topology:
    return load_topology(str(ROOT / "configs" / f"{name}.toml"))


def _cube(dim: int) -> Topology:
    return load_topology(f"hypercube:dim={dim}")


def _networks() -> Iterator[tuple[str, Topology, float]]:
    """Yield each network with its limit at 16 MiB: the µs that `auto` took before `forest`."""
    rails = load_topology("rail:servers=2,gpus=8")
    yield MI250, _file("networks/mi250_2x16"), 918.93
    yield "4×4 torus, random placement", load_topology("torus:shape=4x4,placement=random"), 1363.51
    yield "Frontier node", _file("machines/frontier-node"), 194.02
    yield "DGX-1", _file("machines/dgx1-v100"), 221.73
    yield "irregular, 32 ranks", _file("networks/irregular32"), 543.21
    yield "3-cube, one cut", _cube(3).without(links=[(0, 1)]), 1074.03
    yield "4-cube, one cut", _cube(4).without(links=[(0, 1)]), 1104.78
    yield "6-cube, one cut", _cube(6).without(links=[(0, 1)]), 623.10
    yield "2 servers of 8 on rails, one cut", rails.without(links=[(0, 16)]), 630.55
    yield "4-cube, one link 4 times slower", _cube(4).slowed((0, 1), 4), 2526.25


def _auto_seconds(topology: Topology, size: int) -> float:
    return simulate(Registry.load().plan("auto", topology, size // 4, 4), topology, 4)


def named_networks() -> Iterator[Figure]:
    middling = {}
    for name, topology, before in _networks():
        per_byte = best_mix(topology)
        ratio, limit = _auto_seconds(topology, GIB) / (per_byte * GIB), 1.1
        if name == MI250:
            limit = 1.4
        case = f"`auto` over the optimum, {name}, 1 GiB"
        yield Figure(case, "simulated", f"{ratio:.2f}×", f"at most {limit}×", ratio <= limit)
        optimum = per_byte * 16 * MIB
        middling[name], limit = _auto_seconds(topology, 16 * MIB) / optimum, before / 1e6 / optimum
        value, target = f"{middling[name]:.2f}×", f"at most {limit:.2f}×"
        yield Figure("The same at 16 MiB", "simulated", value, target, middling[name] <= limit)
    del middling[MI250]
    mean = statistics.geometric_mean(middling.values())
    case = "Geometric mean at 16 MiB, without the MI250 servers"
    yield Figure(case, "simulated", f"{mean:.2f}×", "at most 1.5×", mean <= 1.5)


def random_graph(seed: int, ranks: int | None = None) -> Topology:
    """Return a ring with as many random chords as ranks. Each link has one of four rates."""
    draw = random.Random(seed)
    ranks = ranks or draw.randint(8, 32)
    pairs = {(rank, rank + 1) for rank in range(ranks - 1)} | {(0, ranks - 1)}
    while len(pairs) < 2 * ranks:
        a, b = sorted(draw.sample(range(ranks), 2))
        pairs.add((a, b))
    return custom_topology(ranks, {pair: draw.choice(RATES) for pair in sorted(pairs)}, [], [])


def random_graphs(count: int) -> Iterator[Figure]:
    graphs = map(random_graph, range(count))
    ratios = [_auto_seconds(graph, GIB) / (best_mix(graph) * GIB) for graph in graphs]
    median, worst = statistics.median(ratios), max(ratios)
    case = f"`auto` over the optimum, {count} random graphs of 8 to 32 ranks, 1 GiB: the median"
    yield Figure(case, "simulated", f"{median:.3f}×", "at most 1.05×", median <= 1.05)
    yield Figure("The worst of them", "simulated", f"{worst:.3f}×", "at most 1.15×", worst <= 1.15)


def planning() -> Iterator[Figure]:
    """Time `forest` on networks that were just loaded, so that no trees are cached for them."""
    for name, topology, limit in (
        ("irregular, 32 ranks", _file("networks/irregular32"), 2),
        (f"{MI250}, 32 ranks", _file("networks/mi250_2x16"), 2),
        ("32 servers of 8 on rails", load_topology("rail:servers=32,gpus=8"), 60),
    ):
        began = time.perf_counter()
        plan = Registry.load().plan("forest", topology, GIB // 4, 4)
        seconds = time.perf_counter() - began
        busiest = link_seconds(traffic(plan, topology, 4).link_bytes, topology).max()
        excess = busiest / topology.bound(GIB) - 1
        yield Figure(
            f"Planning `forest` for 1 GiB, {name}",
            "measured",
            f"{seconds:.1f} s; the busiest link is {excess:.1%} above the bound",
            f"at most {limit} s and 2%",
            seconds <= limit and excess <= 0.02,
        )


def large_simulations() -> Iterator[Figure]:
    """Time how long `forest` takes to refuse so many ranks. model.py times the simulations."""
    for ranks in (4096, 65536):
        done = arb("sim", "--algo", "forest,rmult", "--ranks", ranks, "--sizes", "1K")
        alone = succeeded(arb("sim", "--algo", "rmult", "--ranks", ranks, "--sizes", "1K"))
        extra = max(0.0, succeeded(done).seconds - alone.seconds)
        case = f"What `forest`'s refusal adds to `arb sim` on {ranks:,} ranks"
        yield Figure(case, "measured", f"{extra:.1f} s", "at most 0.5 s", extra <= 0.5)
