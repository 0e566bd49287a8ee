"""Planning on what faults leave. scripts/benchmarks/repair.py runs the exhaustive version."""

import random

import pytest

from allreduce_bench.errors import Unsupported
from allreduce_bench.model.emulation import emulated
from allreduce_bench.model.simulate import simulate
from allreduce_bench.plan.registry import Registry
from allreduce_bench.schedule import checker
from allreduce_bench.schedule.checker import check
from allreduce_bench.topology.load import load_topology

REGISTRY = Registry.load()


def prove(spec, topology, count=1009):
    plan = REGISTRY.plan(spec, topology, count, 4)
    check(plan, topology, count)
    return plan


def struck(topology, faults, seed):
    ranks = range(topology.ranks)
    pairs = [(a, b) for a in ranks for b in range(a) if topology.kind == "full"]
    places = [*ranks, *(pairs or map(tuple, topology.links.tolist()))]
    drawn = random.Random(seed).sample(places, faults)
    nodes = [place for place in drawn if isinstance(place, int)]
    return topology.without(nodes, [place for place in drawn if place not in nodes])


@pytest.mark.parametrize(
    "topo, ranks, faults",
    [
        ("hypercube", 8, 1),
        ("hypercube", 8, 4),
        ("hypercube", 16, 2),
        ("hypercube", 64, 12),
        ("torus", 12, 4),
        ("ring", 5, 1),
        ("full", 3, 1),
        ("full", 6, 9),
        ("rail", 8, 3),
        ("switch:radix=3", 7, 1),
        ("nvlink", 3, 1),
    ],
)
def test_hring_repairs_any_connected_remainder(topo, ranks, faults):
    for seed in range(4):
        left = struck(load_topology(topo, ranks), faults, seed)
        if len(left.parts()) == 1:
            assert "repair" in prove("hring", left, (5, 100_003)[seed % 2]).name
        else:
            with pytest.raises(Unsupported, match="split the ranks"):
                prove("hring", left)


@pytest.mark.parametrize("name", REGISTRY.candidates())
def test_every_algorithm_plans_on_the_survivors(name):
    topo = {"rail": "rail", "switch": "switch:radix=3", "collab": "nvlink:gpus=8"}
    topology = load_topology(topo.get(name, "hypercube"))
    for dead in ([0], [3, 7], range(1, 8)):
        prove(name, topology.without(nodes=dead))


@pytest.mark.parametrize("name", ["ring", "tree", "hring", "doubling", "halving"])
def test_a_cut_pair_of_full_is_avoided(name):
    prove(name, load_topology("full", 8).without(links=[(0, 1), (2, 3)]))


def test_what_cannot_avoid_a_cut_pair_says_so():
    line = load_topology("full", 3).without(links=[(0, 1)])
    for name in ("oneshot", "ring"):
        with pytest.raises(Unsupported, match="hring and tree"):
            prove(name, line)
    prove("tree", line)


def test_ring_finds_a_new_cycle():
    left = load_topology("hypercube").without(links=[(0, 1)])
    moves = [move for step in prove("ring", left).schedules[0]() for move in step]
    assert all(left.joined(move.src, move.dst).all() for move in moves)


def test_a_partition_is_named():
    left = load_topology("ring", 6).without(links=[(0, 1), (3, 4)])
    with pytest.raises(Unsupported, match=r"2 parts, \{0, 4, 5\} and \{1, 2, 3\}"):
        prove("hring", left)


@pytest.mark.parametrize(
    "cube, size, limit",
    [
        (emulated(load_topology("hypercube"), 100), 4 << 20, 1.7),
        (load_topology("hypercube:dim=6"), 1 << 30, 1.3),
    ],
)
def test_one_cut_costs_little_in_the_model(cube, size, limit):
    healthy, repaired = (
        simulate(REGISTRY.plan("hring", topology, size // 4, 4), topology, 4)
        for topology in (cube, cube.without(links=[(0, 1)]))
    )
    assert healthy < repaired <= limit * healthy


@pytest.mark.parametrize(
    "topo, spec",
    [
        ("hypercube:dim=4", "hring:copies=2"),
        ("hypercube:dim=5", "hring:copies=2"),
        ("hypercube:dim=6", "hring:copies=3"),
        ("hypercube:dim=8", "hring:copies=2"),
        ("torus:shape=4x4", "hring:copies=2"),
    ],
)
def test_copies_are_each_proved_and_share_no_link(topo, spec, monkeypatch):
    monkeypatch.setattr(checker, "MOST_EXACT_TRANSFERS", 5000)  # lowering the large ones is slow
    assert len(prove(spec, load_topology(topo), 129).schedules) == int(spec[-1])


def test_any_one_cut_leaves_one_of_two_copies():
    cube = load_topology("hypercube:dim=4")
    for link in cube.links.tolist()[::7]:
        assert "1 of 2 copies intact" in prove("hring:copies=2", cube.without(links=[link])).name
    assert "repair" in prove("hring:copies=2", cube.without(nodes=[5])).name
