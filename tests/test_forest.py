"""`forest` is proved on all kinds of network, nears the optimum, and is planned where it pays."""

import logging
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from ranks import launch, require_passed
from test_bounds import network, random_network

from allreduce_bench.algorithms.shared.context import Situation
from allreduce_bench.collectives import ALLGATHER, ALLREDUCE, BROADCAST, REDUCE, REDUCE_SCATTER
from allreduce_bench.collectives.kind import Rooted
from allreduce_bench.errors import Unsupported
from allreduce_bench.model.simulate import simulate
from allreduce_bench.plan.registry import Registry
from allreduce_bench.schedule.checker import check
from allreduce_bench.schedule.traffic import link_seconds, traffic
from allreduce_bench.topology import packings
from allreduce_bench.topology.best_mix import best_mix
from allreduce_bench.topology.custom import custom_topology
from allreduce_bench.topology.graph import GB
from allreduce_bench.topology.load import load_topology
from allreduce_bench.topology.toml_file import write_toml

REGISTRY = Registry.load()
KINDS = pytest.mark.parametrize(
    "kind", [ALLREDUCE, REDUCE_SCATTER, ALLGATHER, BROADCAST, REDUCE], ids=lambda kind: kind.name
)
GIB = 1 << 30


def plan(spec, topology, size, kind=ALLREDUCE, case=None):
    count = kind.length(size // 4, len(topology.live_ranks))
    return REGISTRY.plan(spec, topology, count, 4, case, kind)


def seconds(spec, topology, size, kind=ALLREDUCE):
    return simulate(plan(spec, topology, size, kind), topology, 4)


def prove(spec, topology, size, kind):
    count = kind.length(size // 4, len(topology.live_ranks))
    check(plan(spec, topology, size, kind), topology, count)


@pytest.fixture
def packed(monkeypatch):
    """Return the list to which the number of trees of each new packing is added."""
    counts, pack = [], packings.Packings._packed
    packings._packings.cache_clear()
    monkeypatch.setattr(
        packings.Packings, "_packed", lambda self, count: counts.append(count) or pack(self, count)
    )
    return counts


@KINDS
def test_it_is_proved_on_random_networks_with_switches_and_damage(kind):
    for seed in range(18):
        topology = random_network(seed, seed // 6)
        if isinstance(kind, Rooted):
            kind = replace(kind, root=int(topology.live_ranks[-1 - seed % 2]))
        prove("forest", topology, (44, 40_036, 400_012)[seed % 3], kind)


@KINDS
def test_it_is_proved_with_helpers_placement_and_cut_pairs(kind):
    for topology in (
        load_topology("switch:radix=3", 7),
        load_topology("nvlink:gpus=3").without(links=[(0, 3)]),
        load_topology("torus:shape=2x3,placement=random"),
        load_topology("full", 5).without([4], [(0, 1), (0, 2)]),
        load_topology("full", 1),
    ):
        for size in (0, 4 << 20):
            prove("forest", topology, size, kind)


def test_the_ranks_send_as_little_as_an_allreduce_can():
    mixed = network("networks/mixed")  # all its links join ranks, so each message crosses one
    load = traffic(plan("forest", mixed, 3 << 20), mixed, 4)
    assert load.link_bytes.sum() == 2 * (3 << 20) * (8 - 1)


@KINDS
def test_long_vectors_come_close_to_the_bound(kind):
    cube = load_topology("hypercube")
    for topology in (network("networks/mixed"), cube.slowed((0, 1), 4), cube.without([5])):
        assert 1 <= seconds("forest", topology, GIB, kind) / kind.bound(topology, GIB) < 1.1


@pytest.mark.parametrize("fast", [{5}, {0, 1}, {3, 11, 19}])
def test_a_few_fast_ports_serve_the_whole_switch(fast):
    ports = {(rank, 24): 400 if rank in fast else 10 for rank in range(24)}
    star = custom_topology(24, ports, [], ["top"])
    assert seconds("forest", star, GIB) < 1.1 * star.bound(GIB)


def test_a_host_cpu_adds_its_bandwidth_unless_it_will_not_run():
    frontier = network("machines/frontier-node")
    assert seconds("forest", frontier, GIB) < 1.1 * best_mix(frontier) * GIB
    in_a_program = Situation(hosts=(0,) * frontier.ranks)
    for spec, case in (("forest:helpers=false", None), ("forest", in_a_program)):
        used = traffic(plan(spec, frontier, 16 << 20, case=case), frontier, 4).nodes
        assert frontier.host not in used


def test_it_sees_the_real_placement():
    shuffled = load_topology("torus:shape=3x3,placement=random")
    load = traffic(plan("forest", shuffled, 64 << 20), shuffled, 4)
    assert link_seconds(load.link_bytes, shuffled).max() < 1.02 * shuffled.bound(64 << 20)


def test_the_best_mix_can_be_below_the_bound():
    """Three ranks are joined by two switches, of which static routes use only the faster one."""
    links = {(rank, switch): 5 - switch for rank in range(3) for switch in (3, 4)}
    twice = custom_topology(3, links, [], ["fast", "slow"])
    assert 1 / twice.bound(GB) == pytest.approx(3 * 3 / 4)
    assert 1 / best_mix(twice) / GB == pytest.approx(2 * 3 / 4, rel=0.003)


def test_auto_and_the_repair_take_it():
    rails = load_topology("rail:servers=2,gpus=8").without(links=[(0, 16)])
    assert "repair: forest" in plan("hring", rails, GIB).name
    assert seconds("auto", rails, GIB) < 22.8e-3


@pytest.mark.parametrize("kind", [BROADCAST, replace(REDUCE, root=20)], ids=lambda kind: kind.name)
def test_auto_uses_all_links_of_the_root_on_a_large_torus(kind):
    torus = load_topology("torus:shape=6x6")
    assert kind.bound(torus, GIB) == pytest.approx(GIB / (4 * 12.5 * GB))
    # With three of its four links, the root would take 1.33 times the bound.
    assert 1 <= seconds("auto", torus, GIB, kind) / kind.bound(torus, GIB) < 1.15


def test_a_cut_does_not_make_hring_faster():
    frontier, size = network("machines/frontier-node"), 64 << 20
    cut = frontier.without(links=[(0, 1)])
    assert seconds("hring", frontier, size) <= seconds("hring", cut, size)
    assert "forest" not in plan("hring:width=2", frontier, size).name


def test_auto_packs_no_trees_where_they_cannot_pay(packed):
    hosts = load_topology("full", 8, hosts=(0, 0, 0, 0, 1, 1, 1, 1))
    for topology in (load_topology("full", 4), hosts, load_topology("torus:shape=6x6")):
        plan("auto", topology, GIB)
    plan("auto", network("networks/mixed"), 1024)
    assert not packed
    plan("auto", network("networks/mixed"), 1 << 20)
    assert packed


def test_sizes_share_their_trees(packed):
    mixed = network("networks/mixed")
    for power in (*range(10, 25), 24):
        plan("forest", mixed, 1 << power)
    assert len(packed) == len(set(packed)) > 1


def test_too_many_ranks_are_refused_and_the_repair_goes_on(packed):
    large = load_topology("ring", 257).without(links=[(0, 1)])
    with pytest.raises(Unsupported, match="up to 256 ranks"):
        plan("forest", large, GIB)
    assert "repair" in plan("hring", large, 1 << 16).name and not packed


def test_impossible_parameters_are_refused():
    cube = load_topology("hypercube")
    with pytest.raises(Unsupported, match="a multiple of 8"):
        plan("forest:trees=3", cube, GIB, ALLGATHER)
    with pytest.raises(Unsupported, match="trees times chunks"):
        plan("forest:trees=1024,chunks=256", cube, GIB)


def test_long_planning_shows_progress(arb, packed, monkeypatch):
    monkeypatch.setattr(packings, "_QUIET_SECONDS", 0.0)
    done = arb("sim", "--algo", "forest:trees=3", "--topo", "ring", "--sizes", "1M", "--csv", "-")
    assert "Planning forest: tree 2 of 3" in done.err and len(done.rows) == 1
    assert not logging.getLogger("allreduce_bench").handlers


FINGERPRINT = """
import hashlib, sys
from allreduce_bench.plan.registry import Registry
from allreduce_bench.topology.load import load_topology
from allreduce_bench.topology.toml_file import write_toml

topology, digest = load_topology("rail:gpus=3,placement=random").without([2]), hashlib.sha256()
for count in map(int, sys.argv[1:]):
    plan = Registry.load().plan("forest", topology, count, 4)
for step in plan.schedules[0]():
    for move in step:
        digest.update(repr([each.tolist() for each in (move.src, move.dst, move.lo)]).encode())
print(digest.hexdigest())
"""


def test_processes_with_different_histories_find_the_same_plan():
    def fingerprint(*counts):
        command = [sys.executable, "-c", FINGERPRINT, *map(str, counts)]
        return subprocess.run(command, capture_output=True, check=True, text=True).stdout

    assert fingerprint(1 << 22) == fingerprint(1 << 24, 1000, 1 << 22) != fingerprint(1 << 21)


def a_measured_network_gets_its_own_schedule(rank):
    from allreduce_bench import Allreduce

    with Allreduce(topo=Path(os.environ["PROBED"]), transport="tcp") as allreduce:
        for count in (5, 1_000_003):
            data = np.arange(count) % 1000 * (rank + 1)
            assert (allreduce(data) == np.arange(count) % 1000 * 10).all()
        assert ["forest" in name for name in allreduce.plans.values()] == [False, True]


IN_A_PROGRAM = [a_measured_network_gets_its_own_schedule]


@pytest.mark.slow
def test_a_program_plans_for_a_file_of_measured_rates(tmp_path, monkeypatch):
    measured = load_topology("hypercube:dim=2,link=1,latency=20us").slowed((0, 1), 5)
    (tmp_path / "probed.toml").write_text(write_toml(measured))
    monkeypatch.setenv("PROBED", str(tmp_path / "probed.toml"))
    require_passed(*launch(__name__, "IN_A_PROGRAM", 4, tmp_path).values())
