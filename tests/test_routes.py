import pickle
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from allreduce_bench.errors import InputError, Unsupported
from allreduce_bench.topology.load import BUILDERS, load_topology

SMALL = [
    *((spec, p) for spec in ("full", "ring", "switch:radix=2", "nvlink") for p in (1, 2, 3, 7)),
    *(("hypercube", p) for p in (1, 2, 8, 16)),
    *((f"torus:shape={shape}", None) for shape in ("1x1", "2x2", "1x5", "3x4", "2x3x2", "4x4")),
    *((f"rail:servers={s},gpus={g}", None) for s, g in ((1, 1), (1, 3), (3, 1), (2, 4), (3, 2))),
    ("switch:radix=3", 11),
    *((f"fattree:leaf=4,taper={taper}", p) for taper, p in ((1, 1), (1, 3), (1, 9), (2, 12))),
    *(("dragonfly:p=2,a=2,h=1", p) for p in (1, 3, 5, 12)),
    *(("dragonfly:p=1,a=3,h=3", p) for p in (6, 8, 14)),
    ("torus:shape=3x4,placement=random", None),
    ("rail:servers=2,gpus=3,placement=random", None),
    ("switch:radix=2,placement=random,seed=1", 5),
    ("fattree:leaf=3,placement=random", 8),
    ("dragonfly:p=2,a=2,h=1,placement=random", 11),
]


def all_pairs(count):
    return np.divmod(np.arange(count * count), count)


def loads(topology, src, dst):
    """Transfers on each directed link."""
    links = np.concatenate([link for _, link in topology.hops(src, dst)])
    return np.bincount(links, minlength=2 * len(topology.links))


def live_graph(topology):
    import networkx as nx

    graph = nx.Graph(edge for edge in map(tuple, topology.links.tolist()))
    graph.add_nodes_from(range(topology.nodes))
    graph.remove_edges_from(topology.dead_links)
    graph.remove_nodes_from(topology.dead_nodes)
    return graph


def assert_sound_routes(topology):
    """Routes exist exactly where paths do, use live links, end, and agree with `next_hop`."""
    import networkx as nx

    graph = live_graph(topology)
    part = {n: i for i, nodes in enumerate(nx.connected_components(graph)) for n in nodes}
    src, dst = all_pairs(topology.nodes)
    expected = [a in part and part[a] == part.get(b) for a, b in zip(src, dst)]
    assert topology.reachable(src, dst).tolist() == expected
    src, dst = src[expected], dst[expected]
    at = src.copy()
    for hop, (index, link) in enumerate(topology.hops(src, dst)):
        assert hop < topology.nodes
        tail, head = topology.links.ravel()[link], topology.links.ravel()[link ^ 1]
        assert (tail == at[index]).all()
        assert (head == topology.next_hop(tail, dst[index])).all()
        assert all(graph.has_edge(a, b) for a, b in zip(tail, head))
        at[index] = head
    assert (at == dst).all()


@pytest.mark.parametrize(("spec", "ranks"), SMALL)
def test_healthy_routes_are_sound_and_shortest(spec, ranks):
    import networkx as nx

    topology = load_topology(spec, ranks)
    assert (topology.links[:, 0] < topology.links[:, 1]).all()
    assert len(np.unique(topology.links, axis=0)) == len(topology.links)
    assert_sound_routes(topology)
    distance = dict(nx.all_pairs_shortest_path_length(live_graph(topology)))
    pairs = list(zip(*all_pairs(topology.ranks)))
    hops = [len(topology.path(a, b)) - 1 for a, b in pairs]
    assert topology.diameter() == max(hops)
    if not spec.startswith("dragonfly"):  # whose routes are minimal in global links
        assert hops == [distance[a][b] for a, b in pairs]


@pytest.mark.parametrize(("spec", "ranks"), [case for case in SMALL if case[1] != 1])
def test_damaged_routes_are_sound_and_change_only_where_they_must(spec, ranks):
    healthy = load_topology(spec, ranks)
    random = np.random.default_rng(0)
    for _ in range(6):
        nodes = random.permutation(healthy.nodes)[: random.integers(3)]
        links = random.permutation(healthy.links)[: random.integers(4)]
        damaged = healthy.without(nodes, links)
        assert_sound_routes(damaged)
        graph = live_graph(damaged)
        for a, b in random.integers(healthy.nodes, size=(20, 2)):
            path = healthy.path(a, b)
            if a != b and all(graph.has_edge(*hop) for hop in pairwise(path)):
                assert damaged.path(a, b) == path


@pytest.mark.parametrize("spec", ["hypercube:dim=4", "torus:shape=4x4", "torus:shape=5x5"])
def test_all_to_all_loads_every_link_alike(spec):
    topology = load_topology(spec)
    assert len(set(loads(topology, *all_pairs(topology.ranks)))) == 1


@given(st.integers(1, 63))
def test_a_shift_crosses_no_hypercube_link_twice(distance):
    rank = np.arange(64)
    assert loads(load_topology("hypercube", 64), rank, (rank + distance) % 64).max() == 1


@given(st.integers(1, 63), st.sampled_from([1, 2, 4]))
def test_shifts_and_xors_contend_on_a_fat_tree_only_by_its_taper(distance, taper):
    rank, tree = np.arange(64), load_topology(f"fattree:leaf=8,taper={taper}", 64)
    assert loads(tree, rank, (rank + distance) % 64).max() <= taper
    assert loads(tree, rank, rank ^ distance).max() == (taper if distance >= 8 else 1)


@given(st.integers(1, 3), st.integers(1, 4), st.integers(1, 6), st.data())
def test_a_dragonfly_keeps_to_its_ports_and_routes_over_one_global_link(p, a, h, data):
    ranks = data.draw(st.integers(1, min(60, p * a * (a * h + 1))))
    topology, groups = load_topology(f"dragonfly:p={p},a={a},h={h}", ranks), -(-ranks // (p * a))
    assert len(np.unique(topology.links, axis=0)) == len(topology.links)
    between = topology.links[topology.tiers[1] :]
    assert np.bincount(between.ravel()).max(initial=0) <= h
    pairs, parallel = np.unique((between - ranks) // a, axis=0, return_counts=True)
    assert len(pairs) == groups * (groups - 1) // 2
    assert groups == 1 or set(parallel) == {min(a * h // (groups - 1), a * a)}
    src, dst = all_pairs(ranks)
    hops, crossed = np.zeros((2, len(src)), int)
    for index, link in topology.hops(src, dst):
        hops[index] += 1
        crossed[index] += link // 2 >= topology.tiers[1]
    assert (crossed == (src // (p * a) != dst // (p * a))).all()
    assert topology.diameter() == hops.max() <= 5


@pytest.mark.parametrize(("groups", "flows"), [(2, 1), (3, 2), (5, 4), (9, 8), (17, 16), (33, 32)])
def test_flows_between_two_groups_share_their_parallel_links_evenly(groups, flows):
    topology, rank = load_topology("dragonfly", 32 * groups), np.arange(32 * groups)
    on_global = loads(topology, rank, np.roll(rank, 32))[2 * topology.tiers[1] :]
    assert set(on_global) - {0} == {flows}


def test_rail_traffic_keeps_to_its_server_or_rail():
    topology = load_topology("rail:servers=2,gpus=4")
    names = lambda a, b: [topology.node_name(n) for n in topology.path(a, b)[1:-1]]  # noqa: E731
    assert names(4, 7) == ["server 1"]
    assert names(2, 6) == ["rail 2"]
    assert names(0, 7) == ["server 0", "rank 3", "rail 3"]


@pytest.mark.parametrize("gpus", [2, 4])
def test_gpus_use_the_host_only_when_they_must(gpus):
    topology = load_topology("nvlink:link=1,pcie=100", gpus)
    (host,) = topology.helpers
    assert all(host not in topology.path(a, b) for a, b in zip(*all_pairs(gpus)))
    assert topology.without(links=[topology.path(0, 1)[:2]]).path(0, 1) == [0, host, 1]


def test_detours_are_short_and_spread():
    cube = load_topology("hypercube:dim=6").without(links=[(0, 1)])
    assert len(cube.path(0, 1)) == 4
    assert len(cube.path(0, 63)) == 7
    assert len(set(cube.next_hop(0, np.arange(1, 64, 2)))) == 5


def test_a_cut_on_full_parts_only_that_pair():
    topology = load_topology("full", 3).without(links=[(2, 0)])
    assert not topology.has_link(0, 2) and topology.has_link(0, 1)
    assert topology.reachable([0, 2, 1], [2, 0, 2]).tolist() == [False, False, True]
    assert topology.parts() == [[0, 1, 2]]
    assert topology.without(links=[(1, 2)]).parts() == [[0, 1], [2]]
    assert topology.without(nodes=[1]).parts() == [[0], [2]]
    with pytest.raises(Unsupported, match="from rank 0 to rank 2"):
        topology.path(0, 2)


def test_a_dead_rank_does_not_forward():
    ring = load_topology("ring", 6).without(nodes=[1])
    assert ring.path(0, 2) == [0, 5, 4, 3, 2]
    assert ring.live_ranks.tolist() == [0, 2, 3, 4, 5]
    assert ring.diameter() == 4
    assert ring.without(nodes=[4]).parts() == [[0, 5], [2, 3]]
    assert ring.healthy.path(0, 2) == [0, 1, 2]


def test_damage_must_name_real_parts():
    cube = load_topology("hypercube")
    with pytest.raises(InputError, match="no link 0-3"):
        cube.without(links=[(0, 3)])
    with pytest.raises(InputError, match="no node 8"):
        cube.without(nodes=[8])
    with pytest.raises(Unsupported, match="at most 4,096 ranks"):
        load_topology("hypercube:dim=14").without(nodes=[0])


@pytest.mark.parametrize(
    "spec", [*sorted(BUILDERS.keys() - {"dragonfly"}), "dragonfly:p=16,a=32,h=16"]
)
def test_the_largest_topologies_route(spec):
    topology = load_topology(spec, 65536)
    src = np.arange(65536)
    at = src.copy()
    for index, link in topology.hops(src, src ^ 9):
        at[index] = topology.links.ravel()[link ^ 1]
    assert (at == src ^ 9).all()


def test_a_topology_survives_pickling():
    topology = load_topology("hypercube").without(links=[(0, 1)])
    assert pickle.loads(pickle.dumps(topology)).path(0, 1) == topology.path(0, 1)
