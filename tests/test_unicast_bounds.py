"""The bounds of all-to-all and sendrecv, against a linear program, formulas and simulated plans."""

import random
from contextlib import suppress
from dataclasses import replace

import networkx as nx
import numpy as np
import pytest
from scipy.optimize import linprog
from test_bounds import network, random_network

from allreduce_bench.collectives import ALLTOALL, BROADCAST, COLLECTIVES, REDUCE, SENDRECV, Kind
from allreduce_bench.collectives.kind import Rooted
from allreduce_bench.errors import Unsupported
from allreduce_bench.model.simulate import simulate
from allreduce_bench.plan.lateness import bound_with_lateness
from allreduce_bench.plan.registry import Registry
from allreduce_bench.topology import unicast
from allreduce_bench.topology.graph import GB
from allreduce_bench.topology.load import load_topology

REGISTRY = Registry.load()


def skewed(ranks, draw):
    rows = [[draw.choice([0, 0, 1, 2, 9]) for _ in range(ranks)] for _ in range(ranks)]
    rows[0][-1] = 1
    return replace(ALLTOALL, matrix=tuple(map(tuple, rows)))


def best_on_all_paths(topology, kind, count):
    """Return the least seconds if blocks may be split over all paths, at one byte an element."""
    live, rows = topology.live_ranks, np.flatnonzero(topology.live_links)
    rates = dict(zip(map(tuple, topology.links[rows].tolist()), topology.bandwidth[rows] / GB))
    rates |= {(b, a): rate for (a, b), rate in rates.items()}
    graph, owed = nx.DiGraph(list(rates)), kind.deliveries(len(live), count)
    blocks = [(live[s], live[r], hi - lo) for r, lo, hi, s, _ in zip(*owed) if s != r]
    paths = [
        (number, set(path))
        for number, (src, dst, _) in enumerate(blocks)
        for path in nx.all_simple_edge_paths(graph, src, dst)
    ]
    solution = linprog(
        [0] * len(paths) + [1],
        A_ub=[[link in path for _, path in paths] + [-rate] for link, rate in rates.items()],
        b_ub=[0] * len(rates),
        A_eq=[[block == number for number, _ in paths] + [0] for block in range(len(blocks))],
        b_eq=[size for *_, size in blocks],
    )
    return solution.fun / GB


def small_networks():
    for seed in range(18):
        topology = random_network(seed, seed // 6)
        yield topology
        if len(topology.live_ranks) > 3 and not topology.dead_nodes:
            yield topology.among((0, 2, 3))
    yield load_topology("torus:shape=2x3,placement=random").slowed_to({0: GB})
    yield load_topology("ring", 5).without([1])
    yield load_topology("ring", 6)
    yield load_topology("switch:radix=2", 5)
    yield load_topology("nvlink:gpus=3").without(links=[(0, 3)])
    yield load_topology("full", 4).slowed((0, 1), 3)


def test_the_bound_is_the_optimum_over_all_paths_and_the_quick_bound_is_no_larger(monkeypatch):
    draw, needed_the_program = random.Random(1), 0
    for topology in small_networks():
        ranks = len(topology.live_ranks)
        far = replace(SENDRECV, distance=draw.randrange(1, ranks))
        for kind in (ALLTOALL, skewed(ranks, draw), far):
            count = kind.length(draw.choice([11, 1000]), ranks)
            best = best_on_all_paths(topology, kind, count)
            assert kind.bound(topology, 4 * count, 4) == pytest.approx(4 * best, rel=1e-6, abs=0)
            with monkeypatch.context() as patch:
                patch.setattr(unicast, "MAX_FOR_PROGRAM", 0)
                quick = kind.bound(replace(topology), count)
            assert quick <= best * (1 + 1e-7)
            needed_the_program += quick < 0.99 * best
    assert needed_the_program


@pytest.mark.parametrize(
    ("spec", "ranks", "kind", "vectors"),
    [
        ("hypercube", 8, ALLTOALL, 1 / 2),  # a rank's own links alone would give 7/24
        ("hypercube", 65536, ALLTOALL, 1 / 2),
        ("ring", 65536, ALLTOALL, 65536 / 8),
        ("torus:shape=16x64,placement=random", 1024, ALLTOALL, 64 / 8),
        ("full", 65536, ALLTOALL, 65535 / 65536),
        ("fattree:taper=4", 65536, ALLTOALL, 4 * (1 - 32 / 65536)),
        ("switch:radix=8", 4096, ALLTOALL, 512 * 7 / 8),
        ("rail:gpus=8,intra=12.5,nic=12.5", 8192, ALLTOALL, 1 - 8 / 8192),
        ("ring", 65536, SENDRECV, 65535 / 65536),  # a little can go the other way round
        ("ring", 65536, replace(SENDRECV, distance=32768), 65536 / 4),
        ("fattree:taper=2", 1024, SENDRECV, 1),
        ("fattree:taper=2", 1024, replace(SENDRECV, distance=512), 2),
        ("hypercube", 4096, BROADCAST, 1 / 12),
    ],
)
def test_regular_networks_have_their_formulas_at_any_size(spec, ranks, kind, vectors):
    assert kind.bound(load_topology(spec, ranks), 12.5 * GB) == pytest.approx(vectors)


def test_hops_count_on_a_network_too_large_for_the_program():
    cube = load_topology("hypercube:dim=6,link=1")
    unnamed = replace(cube, grid=False, built_rates=None)
    assert ALLTOALL.bound(unnamed, GB) == pytest.approx(1 / 2)
    assert not ALLTOALL.bottleneck(unnamed).is_tightest


def test_the_default_bound_is_true_where_blocks_are_reduced_or_have_many_receivers():
    for topology in (network("networks/mixed"), load_topology("switch:radix=2", 5)):
        for kind in map(COLLECTIVES.get, ("allreduce", "allgather", "broadcast", "reduce")):
            default = Kind.bottleneck(kind, topology).seconds_per_byte
            assert 0 < default <= kind.bound(topology, 1) * (1 + 1e-9)


def test_a_late_rank_counts_only_if_others_need_its_data():
    cube = load_topology("hypercube:link=1")
    late, count = cube.delayed({2: 5.0}), int(GB / 4)
    assert bound_with_lateness(late, BROADCAST, count, 4) == pytest.approx(1 / 3)
    assert bound_with_lateness(late, replace(REDUCE, root=2), count, 4) == pytest.approx(1 / 3)
    assert bound_with_lateness(late, REDUCE, count, 4) == pytest.approx(5 + 1 / 3)
    assert bound_with_lateness(late, ALLTOALL, count, 4) == pytest.approx(5 + 7 / 24)
    narrow = late.without(links=[(5, 7), (6, 7)])
    assert bound_with_lateness(narrow, replace(BROADCAST, root=2), count, 4) == pytest.approx(5 + 1)


@pytest.mark.parametrize("name", ["alltoall", "broadcast", "reduce", "sendrecv"])
def test_no_simulated_plan_beats_the_bound(name):
    draw, ratios = random.Random(2), []
    for topology in small_networks():
        costs = replace(topology.costs, latency=0, overhead=0, reduce_rate=1e30)
        late = {int(draw.choice(topology.live_ranks)): 1e-7} if draw.random() < 0.3 else {}
        topology, kind = topology.with_costs(costs).delayed(late), COLLECTIVES[name]
        everyone, ranks = topology.healthy.live_ranks.tolist(), len(topology.live_ranks)
        if isinstance(kind, Rooted):
            kind = replace(kind, root=everyone.index(draw.choice(topology.live_ranks)))
        elif kind == SENDRECV:
            kind = replace(kind, distance=draw.randrange(1, ranks))
        elif draw.random() < 0.5:
            kind = skewed(len(everyone), draw)
        count = kind.length(draw.choice([7, 60]), ranks)
        bound = bound_with_lateness(topology, kind.on(topology), count, 4)
        for algo in REGISTRY.candidates(kind):
            with suppress(Unsupported):
                plan = REGISTRY.plan(algo, topology, count, 4, collective=kind)
                ratios.append(bound / simulate(plan, topology, 4))
    assert len(ratios) > 20 and max(ratios) == pytest.approx(1, abs=1e-7)
