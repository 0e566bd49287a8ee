import itertools
import math

import numpy as np
import pytest

from allreduce_bench.errors import InputError
from allreduce_bench.specs import Spec, parameters
from allreduce_bench.topology.custom import custom_topology
from allreduce_bench.topology.graph import Costs
from allreduce_bench.topology.groups import make_groups
from allreduce_bench.topology.load import BUILDERS, load_topology


@pytest.mark.parametrize(
    ("text", "launch", "name", "shape"),
    [
        ("full", {"default_ranks": 2}, "full", (2,)),
        ("full", {"ranks": 6, "hosts": [3, 3]}, "full", (2, 3)),
        ("full", {"ranks": 5, "hosts": [3, 2]}, "full", (5,)),
        ("hypercube", {"default_ranks": 2}, "hypercube:dim=3", (2, 2, 2)),
        (" HyperCube:LINK=25.0", {"ranks": 4}, "hypercube:dim=2,link=25", (2, 2)),
        ("torus", {"ranks": 12}, "torus:shape=3x4", (3, 4)),
        ("switch:hop=300ns,radix=4", {}, "switch:radix=4,hop=0.3us", (8,)),
        ("rail", {}, "rail:servers=2,gpus=4", (2, 4)),
        ("rail", {"ranks": 6, "hosts": [2, 2, 2]}, "rail:servers=3,gpus=2", (3, 2)),
        ("rail:gpus=8", {"ranks": 64}, "rail:servers=8,gpus=8", (8, 8)),
        ("fattree", {}, "fattree:leaf=32,taper=1", (2, 32)),
        ("fattree:taper=1.5,leaf=6", {"ranks": 15}, "fattree:leaf=6,taper=1.5", (5, 3)),
        ("fattree:uplink=5", {"ranks": 6}, "fattree:leaf=32,taper=1,uplink=5", (6,)),
        ("dragonfly", {}, "dragonfly:p=4,a=8,h=4", (33, 8, 4)),
        (
            "dragonfly:global=5,link=9",
            {"ranks": 33},
            "dragonfly:p=4,a=8,h=4,link=9,global=5",
            (33,),
        ),
        ("ring:seed=07,placement=Random", {}, "ring:placement=random,seed=7", (8,)),
        ("nvlink", {"default_ranks": 4}, "nvlink:gpus=2", (2,)),
    ],
)
def test_the_name_is_a_spec_with_the_shape_filled_in(text, launch, name, shape):
    topology = load_topology(text, **launch)
    assert (topology.name, topology.shape) == (name, shape)
    assert load_topology(name, **launch).name == name
    assert topology.rated == ("link=" in name)


@pytest.mark.parametrize("name", BUILDERS)
def test_every_builder_takes_the_costs(name):
    assert {"latency", "overhead", "reduce", "hop"} < parameters(BUILDERS[name], skip=1).keys()
    topology = load_topology(f"{name}:latency=2s,overhead=3s,reduce=4,hop=5s", ranks=1)
    assert topology.costs == Costs(2, 3, 4e9, 5)
    assert (topology.bound(1000), topology.diameter(), topology.parts()) == (0, 0, [[0]])
    assert topology.scaled(1e6).path(0, 0) == [0]


@pytest.mark.parametrize(
    ("text", "launch", "message"),
    [
        ("hypercube:dim=3", {"ranks": 4}, "has 8 ranks, but 4"),
        ("hypercube", {"ranks": 6}, "use 4 or 8"),
        ("hypercube:dim=99", {}, "from 0 to 16"),
        ("hypercub", {}, "did you mean hypercube"),
        ("full", {"ranks": 65537}, "1 to 65,536"),
        ("torus:shape=4x0", {}, "as 4x4"),
        ("torus:shape=999x999", {}, "1 to 65,536"),
        ("switch:radix=1", {}, "from 2"),
        ("rail:gpus=4", {"ranks": 6}, "no multiple of 4"),
        ("rail", {"ranks": 5, "hosts": [3, 2]}, "same number on each"),
        ("fattree:taper=3", {}, "one of 1, 2, 4, 8, 16, 32"),
        ("fattree:taper=0", {}, "1 or more"),
        ("fattree:taper=99", {}, "whole number of spines"),
        ("dragonfly", {"ranks": 1057}, "33 groups hold 1,056 ranks"),
        ("dragonfly:p=1,a=9999", {"ranks": 9999}, "links are above the limit"),
        ("ring:placement=block", {}, "choose from linear, random"),
        ("ring:seed=1", {}, "goes with placement=random"),
        ("ring:placement=random,seed=-1", {}, "from 0"),
        ("ring:link=0", {}, "not a rate"),
        ("ring:link=nan", {}, "not a rate"),
        ("ring:latency=5", {}, "give a unit"),
        ("missing.toml", {}, "missing.toml: No such file"),
    ],
)
def test_bad_specs_name_the_cause(text, launch, message):
    with pytest.raises(InputError, match=message):
        load_topology(text, **launch)


def test_a_switch_tree_ends_with_its_root():
    tree = load_topology("switch:radix=8", 4096)
    assert tree.helpers == tuple(range(4096, 4096 + 512 + 64 + 8 + 1))
    assert tree.path(0, 4095)[4] == tree.helpers[-1]


@pytest.mark.parametrize(
    ("text", "crossings"),
    [
        ("full:link=1", 2 * 7 / 8),
        ("ring:link=1", 7 / 8),
        ("hypercube:dim=3,link=1", 2 * 7 / (8 * 3)),
        ("hypercube:dim=16,link=1", 2 * 65535 / (65536 * 16)),
        ("torus:shape=4x4,link=1", 2 * 15 / (16 * 4)),
        ("switch:radix=2,link=1", 1),
        ("rail:servers=2,gpus=4,intra=1,nic=1", 7 / 8),
        ("rail:servers=4,gpus=2,intra=100,nic=1", 2 * 3 / 8),
        ("rail:servers=1,gpus=4,intra=1,nic=1", 2 * 3 / 4),
        ("nvlink:gpus=2,link=1,pcie=0.25", 0.8),
        ("fattree:leaf=4,taper=4,link=1", 2 * 7 / 8),
        ("fattree:leaf=4,taper=2,link=1,uplink=0.1", 1 / 0.2),
        ("fattree:leaf=4,taper=4,link=1,uplink=0.1,placement=random", 1 / 0.1),
        ("dragonfly:p=2,a=2,h=1,link=1,global=0.1", 2 * 2 / (3 * 0.2)),
    ],
)
def test_bounds_match_their_formulas(text, crossings):
    assert load_topology(text).bound(1e9) == pytest.approx(crossings)


def test_bounds_follow_damage_and_rates():
    cube = load_topology("hypercube:link=1")
    assert cube.without(links=[(0, 1)]).bound(1e9) == pytest.approx(14 / 22)
    assert cube.without(links=[(0, 1), (0, 2)]).bound(1e9) == pytest.approx(1)
    assert cube.without(nodes=[0]).bound(1e9) == pytest.approx(12 / 18)
    assert cube.without(nodes=[1, 2, 4]).bound(1e9) == math.inf
    assert cube.slowed((1, 0), 2).bound(1e9) == pytest.approx(14 / 23)
    assert cube.scaled(2e9).bound(1e9) == pytest.approx(7 / 24)
    tree = load_topology("switch:radix=4,link=1")
    assert tree.slowed((8, 10), 4).bound(1e9) == pytest.approx(4)


def test_the_bound_sees_groups_whose_global_links_are_no_slower_than_the_local_ones():
    fly = load_topology("dragonfly:p=2,a=3,h=1,link=9,local=1,global=1", 12)
    cut = fly.without(links=fly.links[-2:])
    assert (fly.bound(1e9), cut.bound(1e9)) == pytest.approx((10 / 18, 1))


def test_a_seed_gives_one_placement_everywhere():
    assert load_topology("ring:placement=random", 14).slots[:5] == (6, 4, 10, 2, 1)
    assert load_topology("ring:placement=random,seed=1", 14).slots[:5] != (6, 4, 10, 2, 1)
    assert load_topology("ring:placement=linear", 14).slots == ()


def test_a_placement_moves_only_the_ranks():
    placed, linear = (load_topology(f"rail:placement={p}", 12) for p in ("random", "linear"))
    slot = [*placed.slots, *range(12, placed.nodes)]
    for a, b in itertools.product(range(placed.nodes), repeat=2):
        assert [slot[node] for node in placed.path(a, b)] == linear.path(slot[a], slot[b])


def test_host_groups_share_a_leaf_wherever_their_ranks_are():
    tree = load_topology("fattree:leaf=4,placement=random", 12)
    groups = make_groups(Spec("host"), tree.homes, tree.slots)
    assert [set(tree.next_hop(members, 15)) for members in groups.members] == [{12}, {13}, {14}]


def test_a_slow_path_on_full_slows_both_ports():
    assert load_topology("full:link=4", 3).slowed((2, 0), 4).bandwidth.tolist() == [1e9, 4e9, 1e9]


def test_no_bound_exceeds_what_a_spanning_tree_achieves():
    """Reducing up a tree and copying down sends the buffer once each way over each of its links."""
    import networkx as nx

    random = np.random.default_rng(0)
    for seed in range(40):
        graph = nx.connected_watts_strogatz_graph(9, 2 + seed % 2 * 2, 0.5, seed=seed)
        rates = {tuple(sorted(edge)): float(random.choice([1, 2, 50])) for edge in graph.edges}
        nx.set_edge_attributes(graph, rates, "weight")
        slowest = min(rate for *_, rate in nx.maximum_spanning_tree(graph).edges(data="weight"))
        assert 0 < custom_topology(7, rates, ["a", "b"], []).bound(1e9) <= 1.000001 / slowest
