"""The exact bounds, against all splits of small graphs and against published values."""

import itertools
import random
from dataclasses import replace

import pytest
from conftest import ROOT

from allreduce_bench.collectives import ALLGATHER, ALLREDUCE, BROADCAST, REDUCE
from allreduce_bench.topology import bounds
from allreduce_bench.topology.custom import custom_topology
from allreduce_bench.topology.graph import GB
from allreduce_bench.topology.load import load_topology


def network(name):
    return load_topology(str(ROOT / "configs" / f"{name}.toml"))


def rate(topology, kind=ALLREDUCE):
    return 1 / kind.bound(topology, GB)


def limiting(topology):
    return {
        tuple(topology.links[link // 2].tolist()) for link in topology.allreduce_bottleneck.links
    }


def random_network(seed, switches=0):
    """Return a connected graph of up to 7 nodes. Some have a dead link or rank."""
    draw = random.Random(seed)
    nodes = draw.randint(3 + switches, 7)
    pairs = {(draw.randrange(node), node) for node in range(1, nodes)}
    for a, b in itertools.combinations(range(nodes), 2):
        is_in_one_cluster = (a < 3) == (b < 3)
        if draw.random() < (0.8 if is_in_one_cluster else 0.15):
            pairs.add((a, b))
    choices = ([1], [10, 25, 50, 100], [draw.uniform(0.1, 9) for _ in pairs])[seed % 3]
    rates = {pair: draw.choice(choices) for pair in sorted(pairs)}
    whole = custom_topology(nodes - switches, rates, [], [f"s{n}" for n in range(switches)])
    dead = ([], []), ([], [draw.choice(sorted(pairs))]), ([draw.randrange(whole.ranks)], [])
    left = whole.without(*draw.choice(dead))
    return left if len(left.parts()) == 1 else whole


def partitions(items):
    if not items:
        yield []
        return
    for rest in partitions(items[1:]):
        yield [{items[0]}, *rest]
        for index, part in enumerate(rest):
            yield [*rest[:index], part | {items[0]}, *rest[index + 1 :]]


def outflow(topology, inside):
    live = topology.live_links
    links = zip(topology.links[live].tolist(), topology.bandwidth[live] / GB)
    return sum(speed for (a, b), speed in links if (a in inside) != (b in inside))


def cuts(topology):
    """Yield the outflow and the rank count of each set of nodes with some ranks, but not all."""
    ranks = set(topology.live_ranks.tolist())
    for size in range(1, topology.nodes):
        for inside in map(set, itertools.combinations(range(topology.nodes), size)):
            if 0 < len(inside & ranks) < len(ranks):
                yield outflow(topology, inside), len(inside & ranks)


def test_the_allreduce_bound_is_that_of_the_best_of_all_partitions():
    improved = 0
    for seed in range(60):
        topology = random_network(seed)
        best = min(
            sum(outflow(topology, part) for part in parts) / 2 / (len(parts) - 1)
            for parts in partitions(topology.live_ranks.tolist())
            if len(parts) > 1
        )
        assert rate(topology) == pytest.approx(best, rel=1e-7), seed
        assert topology.allreduce_bottleneck.is_tightest
        improved += topology._quick_bottlenecks.allreduce.seconds_per_byte * GB * best < 0.999
    assert improved, "no graph needed the search"


@pytest.mark.parametrize("switches", [0, 1, 2])
def test_the_bound_of_a_half_is_that_of_the_best_of_all_cuts(switches):
    for seed in range(40):
        topology = random_network(seed, switches)
        ranks, every = len(topology.live_ranks), list(cuts(topology))
        best = min(ranks * out / held for out, held in every)
        assert rate(topology, ALLGATHER) == pytest.approx(best, rel=1e-7), seed
        assert rate(topology) <= min(out for out, _ in every) * (1 + 1e-7), seed


@pytest.mark.parametrize("switches", [0, 1, 2])
def test_the_bound_from_any_root_is_that_of_the_narrowest_cut(switches):
    for seed in range(40):
        whole = random_network(seed, switches)
        for topology in (whole, whole.among(tuple(whole.live_ranks[[0, -1]].tolist()))):
            narrowest = min(out for out, _ in cuts(topology))
            for kind in (BROADCAST, replace(REDUCE, root=1)):
                assert rate(topology, kind) == pytest.approx(narrowest, rel=1e-7), seed


def test_known_values():
    cube, dgx = load_topology("hypercube:link=1"), network("machines/dgx1-v100")
    nvlinks = dgx.without(nodes=dgx.helpers).scaled(2 * GB)
    assert rate(network("networks/mi250_2x16"), ALLGATHER) == pytest.approx(5312 / 15)
    assert rate(nvlinks, ALLGATHER) == pytest.approx(48 / 7)
    assert rate(cube, ALLGATHER) == pytest.approx(24 / 7)
    assert rate(cube.without(links=[(0, 1)])) == pytest.approx(11 / 7)


def test_the_bottleneck_s_links_are_named():
    dumbbell, mixed = network("networks/dumbbell"), network("networks/mixed")
    assert (rate(dumbbell), limiting(dumbbell)) == (pytest.approx(10), {(3, 4)})
    assert (rate(mixed), limiting(mixed)) == (pytest.approx(40), {(3, 4), (0, 7), (1, 5)})


@pytest.mark.parametrize(
    "spec", ["ring", "hypercube:dim=4", "torus:shape=2x5", "torus:shape=3x1x4"]
)
def test_a_whole_grid_needs_no_search(spec):
    grid = load_topology(spec)
    searched = replace(grid, built_rates=None)
    assert grid.regular and grid.scaled(3.3).regular and not searched.regular
    assert not grid.slowed((0, 1), 1.01).regular
    for kind in (ALLREDUCE, ALLGATHER, BROADCAST):
        assert rate(grid, kind) == pytest.approx(rate(searched, kind))


def test_a_network_above_the_limit_keeps_the_quick_bound(monkeypatch):
    monkeypatch.setattr(bounds, "MAX_SEARCHED_LINKS", 12)
    dumbbell = network("networks/dumbbell")
    assert (
        rate(dumbbell) == pytest.approx(130 / 7) and not dumbbell.allreduce_bottleneck.is_tightest
    )
