"""Every registered algorithm is proved over rank counts, lengths and parameters."""

import math
import re

import numpy as np
import pytest
from conftest import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st

from allreduce_bench.errors import InputError, Unsupported
from allreduce_bench.model.simulate import simulate
from allreduce_bench.plan.registry import Registry
from allreduce_bench.schedule.checker import check
from allreduce_bench.specs import parameters, parse_specs
from allreduce_bench.topology.load import load_topology
from allreduce_bench.topology.toml_file import write_toml

REGISTRY = Registry.load()
HOMES = {"rail": "rail", "switch": "switch:radix=3", "collab": "nvlink"}
SWITCHED = ["fattree:leaf=4,taper=2", "dragonfly:p=2,a=3,h=1"]
SHUFFLED = [
    spec + ",:"[":" not in spec] + "placement=random"
    for spec in (*SWITCHED, "full", "torus", "hypercube", "rail", "switch:radix=3", "nvlink")
]
COUNTS = st.one_of(st.integers(0, 40), st.sampled_from([127, 129, 1009, 100_003]))


def prove(spec, topology, count):
    plan = REGISTRY.plan(spec, topology, count, 4)
    assert check(plan, topology, count).exact
    assert "(" not in plan.choices  # a remark belongs in `remarked`, where it cannot split pools
    return plan


def spec_of(name, **values):
    pairs = ",".join(f"{key}={value}" for key, value in values.items() if value is not None)
    return f"{name}:{pairs}".rstrip(":")


def divisors(number):
    return st.sampled_from([d for d in range(1, number + 1) if number % d == 0])


def optional(low, high):
    return st.none() | st.integers(low, high)


@pytest.mark.parametrize("name", REGISTRY.candidates())
def test_awkward_counts_on_one_to_nine_ranks(name):
    for ranks in range(1, 10):
        topology = load_topology(HOMES.get(name, "full"), ranks)
        for count in {0, 1, ranks - 1, ranks + 1, 127, 129}:
            prove(name, topology, count)


topologies = st.one_of(
    st.builds(load_topology, st.sampled_from(["full", "ring", "torus"]), st.integers(1, 18)),
    st.builds(load_topology, st.sampled_from(["switch:radix=2", "nvlink"]), st.integers(1, 9)),
    st.builds(load_topology, st.just("rail"), st.sampled_from([2, 6, 8, 12])),
    st.builds(load_topology, st.just("hypercube"), st.sampled_from([1, 2, 4, 8, 16])),
    st.builds(load_topology, st.just("torus:shape=3x1x2x3")),
    st.builds(load_topology, st.sampled_from(SWITCHED), st.integers(1, 18)),
    st.builds(load_topology, st.sampled_from(SHUFFLED), st.sampled_from([2, 4, 8, 16])),
)


@pytest.mark.parametrize("name", [name for name in REGISTRY.candidates() if name not in HOMES])
@settings(max_examples=15)
@given(topology=topologies, count=COUNTS)
def test_general_algorithms_fit_every_topology(name, topology, count):
    prove(name, topology, count)


@given(st.integers(1, 4), optional(1, 5), optional(1, 2), COUNTS)
def test_hring_widths_and_lanes(dim, width, lanes, count):
    spec = spec_of("hring", width=width, lanes=lanes and min(lanes, dim))
    prove(spec, load_topology("hypercube", 2**dim), count)


@given(st.lists(st.integers(2, 4), min_size=1, max_size=3), st.integers(0, 20), st.data())
def test_rmult_factor_lists_and_variants(factors, extras, data):
    variant = data.draw(st.sampled_from([None, "collapse", "merge"][: 2 + (len(factors) > 1)]))
    spec = spec_of("rmult", factors="x".join(map(str, factors)), variant=variant)
    prove(spec, load_topology("full", math.prod(factors) + extras), data.draw(COUNTS))


@given(st.integers(1, 30), st.integers(2, 9))
def test_rmult_radix(ranks, radix):
    prove(f"rmult:radix={radix}", load_topology("full", ranks), 3)


@settings(max_examples=25)
@given(st.integers(1, 5), st.integers(1, 6), st.sampled_from([20, 50, 120, 400]), st.data())
def test_rail_groups_server_counts_and_mixes(servers, gpus, intra, data):
    topology = load_topology(f"rail:servers={servers},gpus={gpus},intra={intra},nic=50")
    spec = spec_of("rail", group=data.draw(st.none() | divisors(gpus)))
    plan = prove(spec, topology, data.draw(COUNTS | st.just(1 << 28)))
    assert_stays_on_rails(plan, gpus)


@pytest.mark.parametrize("spec", ["rail:pod=2", "rail:pod=3,group=4", "rail:pod=1", "rail:pod=6"])
def test_rail_pods(spec):
    assert_stays_on_rails(prove(spec, load_topology("rail:servers=6,gpus=4"), 1009), 4)


def assert_stays_on_rails(plan, gpus):
    for move in (move for step in plan.schedules[0]() for move in step):
        assert ((move.src // gpus == move.dst // gpus) | (move.src % gpus == move.dst % gpus)).all()


@given(st.integers(1, 20), st.integers(2, 8), optional(1, 9), optional(1, 9), COUNTS)
def test_switch_trees_chunks_and_windows(ranks, radix, chunks, window, count):
    spec = spec_of("switch", chunks=chunks, window=window)
    prove(spec, load_topology(f"switch:radix={radix}", ranks), count)


@given(st.integers(1, 5), st.sampled_from([None, 0, 0.001, 0.3, 1]), optional(1, 9), COUNTS)
def test_collab_shares_and_chunks(gpus, share, chunks, count):
    prove(spec_of("collab", share=share, chunks=chunks), load_topology("nvlink", gpus), count)


@given(topologies, optional(1, 2), optional(1, 7), COUNTS)
def test_tree_counts_and_chunks(topology, trees, chunks, count):
    trees = trees and min(trees, topology.ranks)
    prove(spec_of("tree", trees=trees, chunks=chunks), topology, count)


def test_hring_levels_are_the_hosts():
    plan = prove("hring", load_topology("full", 6, hosts=[3, 3]), 1009)
    assert plan.name.endswith("(levels 3x2)")


@pytest.mark.parametrize(
    ("spec", "ranks", "levels"),
    [
        ("fattree:leaf=4", 20, "4x5"),
        ("fattree:leaf=6", 15, "3x5"),
        ("dragonfly:p=2,a=3,h=2", 30, "2x3x5"),
        ("dragonfly:p=2,a=3,h=2,placement=random", 14, "2x7"),
    ],
)
def test_hring_levels_keep_within_leaves_routers_and_groups(spec, ranks, levels):
    assert prove("hring", load_topology(spec, ranks), 1 << 24).name.endswith(f"(levels {levels})")


def test_hring_spreads_its_lanes_over_a_dragonfly():
    topology, count = load_topology("dragonfly", 288), 1 << 26
    one, all_ = (REGISTRY.plan(spec, topology, count, 4) for spec in ("hring:lanes=1", "hring"))
    bound = topology.bound(4 * count)
    assert simulate(all_, topology, 4) < 1.3 * bound
    assert simulate(one, topology, 4) > 1.6 * bound


@pytest.mark.parametrize("spec", SHUFFLED)
def test_every_algorithm_fits_a_random_placement_and_its_faults(spec):
    placed = load_topology(spec, 8)
    cut = [] if placed.crossbar else placed.links[-1:]
    for topology in (placed, placed.without(nodes=[3]), placed.without(links=cut)):
        for name in REGISTRY.candidates() if len(topology.parts()) == 1 else ():
            if spec.startswith(HOMES.get(name, "")):
                prove(name, topology, 1009)


@pytest.mark.parametrize("topo", ["torus", "hypercube", "rail"])
@pytest.mark.parametrize("name", ["ring", "hring", "tree"])
def test_algorithms_are_not_told_the_placement(name, topo):
    def pairs(placement):
        plan = prove(name, load_topology(f"{topo}:placement={placement}", 16), 1009)
        return {pair for step in plan.schedules[0]() for m in step for pair in zip(m.src, m.dst)}

    assert pairs("random") == pairs("linear")


def test_hring_finds_a_renumbered_cube_in_a_file(tmp_path):
    cube, order = load_topology("hypercube"), np.array([0, 5, 3, 6, 2, 7, 4, 1])
    links = [[a, b, 12.5] for a, b in order[cube.links].tolist()]
    (tmp_path / "cube.toml").write_text(f"format = 1\nranks = 8\nlinks = {links}")
    topology = load_topology(str(tmp_path / "cube.toml"))
    plan = prove("hring:width=2", topology, 1 << 24)
    assert plan.name == "hring:width=2,lanes=6"
    assert all(topology.joined(m.src, m.dst).all() for s in plan.schedules[0]() for m in s)


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/machines/*.toml")), ids=lambda p: p.stem)
def test_hring_and_tree_fit_the_known_machines(path):
    topology = load_topology(str(path))
    for name in ("hring", "tree") if topology.ranks <= 64 else ():
        prove(name, topology, 1009)


@pytest.mark.parametrize("spec", ["ring", "switch", "rail", "collab"])
def test_a_saved_topology_plans_as_its_spec_does(spec, tmp_path):
    built = load_topology(HOMES.get(spec, "hypercube"))
    (tmp_path / "saved.toml").write_text(write_toml(built))
    saved = load_topology(str(tmp_path / "saved.toml"))
    assert prove(spec, saved, 1 << 20).name == prove(spec, built, 1 << 20).name


def test_the_plan_says_when_elements_are_fewer_than_ranks():
    topology = load_topology("full", 8)
    assert prove("ring", topology, 3).name == "ring (some shards empty)"
    assert prove("ring", topology, 8).name == "ring"
    assert prove("doubling", topology, 3).name == "doubling"


@pytest.mark.parametrize(
    "spec, topo, fix",
    [
        ("rail", "full", "--topo rail"),
        ("switch", "hypercube", "--topo switch"),
        ("collab", "switch", "--topo nvlink"),
        ("rail:group=3", "rail", "1, 2, 4"),
        ("rail:pod=3", "rail", "must divide"),
        ("hring:copies=2", "hypercube", "hypercube:dim=4"),
        ("hring:copies=2", "hypercube:dim=4,placement=random", "placement=linear"),
        ("hring:lanes=7", "hypercube", "1 to 6"),
        ("rmult:factors=3x3", "full", "at most 8"),
        ("rmult:factors=7,variant=merge", "full", "two or more"),
        ("tree:trees=3", "full", "1 to 2"),
        ("oneshot", "hypercube:dim=13", "4096"),
        ("vendor", "full", "arb run"),
    ],
)
def test_a_misfit_says_what_would_fit(spec, topo, fix):
    with pytest.raises(Unsupported, match=fix):
        REGISTRY.plan(spec, load_topology(topo), 64, 4)


@pytest.mark.parametrize(
    "spec",
    [
        "hring:width=0",
        "hring:copies=0",
        "hring:lanes=-1",
        "rmult:radix=1",
        "rmult:factors=2x1",
        "rail:group=0",
        "collab:share=1.5",
        "tree:chunks=99999",
        "switch:mode=fast",
        "ring:width=2",
        "all:width=2",
        "hrnig",
    ],
)
def test_bad_parameters_are_refused_before_planning(spec):
    with pytest.raises(InputError) as refusal:
        REGISTRY.expand(parse_specs(spec), load_topology("full"))
    assert not isinstance(refusal.value, Unsupported)


@pytest.mark.parametrize("spec", ["rmult:radix=2,factors=2", "switch:mode=block,window=2"])
def test_parameters_that_contradict_each_other(spec):
    with pytest.raises(InputError, match=r"keep one|drop"):
        REGISTRY.plan(spec, load_topology("switch"), 64, 4)


def test_all_starts_with_ring_and_collab_brings_its_baseline():
    expanded = REGISTRY.expand(parse_specs("all,ring,vendor"), load_topology("nvlink"))
    names = list(map(str, expanded))
    assert names[0] == "ring" and names[-1] == "vendor" and "auto" not in names
    assert names[names.index("collab") + 1] == "collab:share=0"
    assert len(set(names)) == len(names)


def test_the_manual_lists_every_algorithm_with_its_parameters():
    text = (ROOT / "docs/algorithms.md").read_text().partition("\n## ")[0]
    table = dict(re.findall(r"^\| `(\w+)` \|(.*?)\|", text, re.MULTILINE))
    assert set(table) == set(REGISTRY.algorithms)
    for name, function in REGISTRY.algorithms.items():
        own = ["algo"] if name == "vendor" else list(parameters(function, skip=2))
        assert re.findall(r"`(\w+)`", table[name]) == own
