"""All-to-all, broadcast, reduce, sendrecv and barrier: proofs, tapes, repair and choice."""

import random
import re
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from conftest import ROOT
from test_addressed import run_tapes
from test_algorithms import HOMES, REGISTRY

from allreduce_bench import Group
from allreduce_bench.algorithms.shared.bypass import bypassing
from allreduce_bench.algorithms.shared.context import Situation, planned
from allreduce_bench.collectives import (
    ALLTOALL,
    BARRIER,
    BROADCAST,
    COLLECTIVES,
    REDUCE,
    SENDRECV,
)
from allreduce_bench.collectives.alltoall import Alltoall
from allreduce_bench.collectives.broadcast import Broadcast
from allreduce_bench.collectives.kind import Rooted
from allreduce_bench.collectives.reduce import Reduce
from allreduce_bench.collectives.sendrecv import Sendrecv
from allreduce_bench.errors import InputError, Unsupported
from allreduce_bench.model.simulate import simulate
from allreduce_bench.plan.size_classes import require_shortenable
from allreduce_bench.schedule.checker import Demands, check
from allreduce_bench.specs import parse_specs
from allreduce_bench.topology.load import load_topology

FIVE = (ALLTOALL, BROADCAST, REDUCE, SENDRECV, BARRIER)
PAIRS = [
    pytest.param(name, kind, id=f"{name}-{kind.name}")
    for kind in FIVE
    for name in REGISTRY.candidates(kind)
]
NETWORKS = [
    ("full", range(1, 14)),
    ("torus", range(1, 13)),
    ("hypercube", (2, 4, 8)),
    ("hypercube:placement=random", (8,)),
    ("rail", (2, 6, 8)),
    ("fattree:leaf=3", range(1, 11)),
    ("dragonfly:p=2,a=2,h=1", (5, 12)),
    ("switch:radix=3", (4, 7)),
]


def prove(spec, topology, kind, count, case=None):
    count = kind.length(count, len(topology.live_ranks))
    plan = REGISTRY.plan(spec, topology, count, 4, case, kind)
    assert plan.collective == kind.on(topology)
    demands = Demands(once=kind.has_data, one_order=kind.has_data)  # a barrier takes the maximum
    assert check(plan, topology, count, demands=demands).exact
    return plan


def uneven(draw, ranks):
    weights = draw.choice([(0, 0, 1, 3), (1, 2, 50), (0, 0, 0, 0, 1), (0,)])
    return Alltoall(tuple(tuple(draw.choices(weights, k=ranks)) for _ in range(ranks)))


def with_parameters(draw, kind, topology):
    """The collective with a random live root, a random distance or, half the time, a matrix."""
    members = topology.healthy.live_ranks.tolist()
    if isinstance(kind, Rooted):
        return type(kind)(members.index(draw.choice(topology.live_ranks.tolist())))
    if kind == SENDRECV:
        return Sendrecv(draw.randint(-2, len(members) + 1))
    return uneven(draw, len(members)) if kind == ALLTOALL and draw.random() < 0.5 else kind


def any_count(draw, ranks):
    return draw.choice([0, 1, ranks, ranks + 1, 127, 1009, 1 << 16])


def prove_some(name, kind, draw, cases):
    """Prove the algorithm on random networks: whole, with a dead rank, or for a group."""
    for _ in range(cases):
        spec, rank_counts = draw.choice(NETWORKS)
        ranks = draw.choice(rank_counts)
        topology = load_topology(HOMES.get(name, spec), ranks)
        if ranks > 2 and (chance := draw.random()) < 0.25:
            topology = topology.without(nodes=[draw.randrange(ranks)])
        elif ranks > 2 and chance < 0.5 and name not in HOMES:
            members = draw.sample(range(ranks), draw.randint(1, ranks - 1))
            topology = topology.among(tuple(sorted(members)))
        prove(name, topology, with_parameters(draw, kind, topology), any_count(draw, ranks))


@pytest.mark.parametrize(("name", "kind"), PAIRS)
def test_every_algorithm_is_proved_on_random_networks(name, kind):
    prove_some(name, kind, random.Random(f"{name} {kind.name}"), 4)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind"), PAIRS)
def test_every_algorithm_is_proved_for_every_root_and_rank_count(name, kind):
    draw = random.Random(name)
    for ranks in (1, 2, 3, 4, 5, 6, 7, 8, 13):
        topology = load_topology(HOMES.get(name, "full"), ranks)
        kinds = [kind, uneven(draw, ranks)] if kind == ALLTOALL else [kind]
        if isinstance(kind, Rooted | Sendrecv):
            kinds = [type(kind)(number) for number in range(ranks)]
        for each in kinds:
            prove(name, topology, each, draw.choice([ranks, 127, 1009]))
    prove_some(name, kind, draw, 8)


@pytest.mark.parametrize("name", ["ring", "circulant", "hring", "hring:width=1", "stable"])
def test_the_tapes_of_an_all_to_all_give_the_result(name):
    draw = random.Random(name)
    for ranks, topo in ((5, "full"), (6, "full"), (4, "hypercube")):
        spec = "hring:lanes=2" if (name, topo) == ("hring", "hypercube") else name
        for kind in (ALLTOALL, uneven(draw, ranks)):
            plan = prove(spec, load_topology(topo, ranks), kind, 7 * ranks)
            steps = list(plan.schedules[0]())
            for hosts in ("apart", "one"):
                run_tapes(steps, kind, ranks, 7 * ranks, False, hosts, "early")


def remainders(draw):
    """Yield connected networks with many faults. A crossbar may be left as a star or a path."""
    full = load_topology("full", 6)
    yield full.without(links=combinations(range(1, 6), 2))
    yield full.without(links=[(a, b) for a, b in combinations(range(6), 2) if b - a > 1])
    for spec, ranks in (("full", 2), ("full", 7), ("hypercube", 8), ("torus", 9), ("rail", 8)):
        topology = load_topology(spec, ranks).without(nodes=[draw.randrange(ranks)])
        pairs = combinations(range(ranks), 2) if spec == "full" else topology.links.tolist()
        pairs = list(pairs)
        for pair in draw.sample(pairs, len(pairs) // 3):
            if len((cut := topology.without(links=[pair])).parts()) == 1:
                topology = cut
        yield topology


@pytest.mark.parametrize("kind", COLLECTIVES.values(), ids=COLLECTIVES)
@pytest.mark.parametrize("name", ["hring", "tree", pytest.param("auto", marks=pytest.mark.slow)])
def test_any_connected_remainder_has_a_plan(name, kind):
    draw = random.Random(kind.name)
    for topology in remainders(draw):
        prove(name, topology, with_parameters(draw, kind, topology), 1009)


def test_one_rank_may_relay_all_blocks():
    star = load_topology("full", 20).without(links=combinations(range(1, 20), 2))
    for name in ("ring", "tree"):
        prove(name, star, ALLTOALL, 40)


def test_all_ranks_may_send_everything_to_one():
    kind = Alltoall(tuple((0,) * 32 + (1,) for _ in range(33)))
    for name in REGISTRY.candidates(ALLTOALL):
        prove(name, load_topology("full", 33), kind, 10)


@pytest.mark.parametrize("kind", [ALLTOALL, BROADCAST, REDUCE, SENDRECV], ids=lambda k: k.name)
def test_stable_has_size_classes(kind):
    for hosts in ((0,), (0, 0, 0), (0, 1, 0, 1, 1)):
        case = Situation(transport="shm", hosts=hosts)
        plan = prove("stable", load_topology("full", len(hosts)), kind, 64 * len(hosts), case)
        require_shortenable(plan, 64 * len(hosts) // kind.blocks(len(hosts)))


@pytest.mark.parametrize("kind", FIVE, ids=lambda kind: kind.name)
@pytest.mark.parametrize(("topo", "count"), [("full", 6), ("fattree:leaf=3", 6 << 18)])
def test_auto_is_as_fast_as_any_algorithm(kind, topo, count):
    topology, count = load_topology(topo, 6), kind.length(count, 6)

    def seconds(name):
        return simulate(REGISTRY.plan(name, topology, count, 4, collective=kind), topology, 4)

    others = set(REGISTRY.candidates(kind)) - {*HOMES, "stable", "forest"}
    assert seconds("auto") <= min(map(seconds, others)) * (1 + 1e-6)


def test_all_lists_only_the_algorithms_that_have_the_collective():
    topologies = {name: load_topology(HOMES.get(name, "full"), 4) for name in REGISTRY.candidates()}
    for kind in COLLECTIVES.values():
        for name, topology in topologies.items():
            if name in REGISTRY.candidates(kind):
                prove(name, topology, kind, 8)
            else:
                with pytest.raises(Unsupported, match=f"{name} has no {kind.title}; use auto, or"):
                    prove(name, topology, kind, 8)


def test_the_manual_and_arb_list_say_which_collectives_each_algorithm_has(arb):
    words = {"halves": ["reduce_scatter", "allgather"], "rooted": ["broadcast", "reduce"]}
    words |= {"all": list(COLLECTIVES), "none": []}
    text = (ROOT / "docs/algorithms.md").read_text().partition("\n## ")[0]
    table = dict(re.findall(r"^\| `(\w+)` \|.*\| (.*?) \|[^|]*\|$", text, re.MULTILINE))
    for name in set(REGISTRY.candidates()) - {"msccl"}:
        said = {each for word in table[name].split(", ") for each in words.get(word, [word])}
        has = {kind.name for kind in COLLECTIVES.values() if name in REGISTRY.candidates(kind)}
        assert said | {"allreduce", "barrier"} == has, name
    listed = " ".join(arb("list").out.split())
    assert "alltoall ring, circulant, hring, oneshot, stable, tree broadcast" in listed


def test_auto_takes_the_results_of_its_own_collective(tmp_path):
    (file := tmp_path / "results.csv").write_text(
        "source,collective,ranks,algo,bytes,status,time_us\n"
        "measured,allreduce,4,twoshot,64,ok,1\n"
        "measured,alltoall,4,ring,64,ok,3\n"
        "measured,alltoall,4,circulant,64,ok,2\n"
        "measured,broadcast,4,doubling,64,ok,2\n"
        "measured,barrier,4,oneshot,0,ok,2\n"
    )
    topology, spec = load_topology("full", 4), f"auto:from={file}"
    for kind, best in ((ALLTOALL, "circulant"), (Broadcast(2), "doubling"), (BARRIER, "oneshot")):
        assert prove(spec, topology, kind, 16).chosen.name == best
    with pytest.raises(Unsupported, match="--ranks 4 --collective reduce`"):
        prove(spec, topology, REDUCE, 16)


def test_auto_prefers_the_results_of_its_own_root_and_then_those_of_the_default(arb, tmp_path):
    (tmp_path / "rows.csv").write_text(
        "source,collective,ranks,algo,bytes,status,time_us,parameters\n"
        "measured,broadcast,4,doubling,64,ok,3,\n"
        "measured,broadcast,4,ring,64,ok,2,root=2\n"
        "measured,broadcast,4,oneshot,64,ok,1,root=3\n"
        "measured,sendrecv,4,oneshot,64,ok,1,distance=half\n"
    )
    line = "--collective broadcast,sendrecv --root 0..2 --ranks 4 --sizes 64 --csv -"
    done = arb("sim", f"--algo=auto:from={tmp_path / 'rows.csv'}", *line.split())
    assert {
        (row["collective"], row["parameters"]): row["plan"].split()[0] for row in done.rows
    } == {
        ("broadcast", ""): "doubling",
        ("broadcast", "root=1"): "doubling",
        ("broadcast", "root=2"): "ring",
        ("sendrecv", ""): "oneshot",
    }


@pytest.mark.parametrize("root", [0, 77])
def test_the_two_trees_of_a_reduce_share_no_spine_of_a_fat_tree(root):
    topology, size = load_topology("fattree:leaf=16", 256), 64 << 20
    plan = REGISTRY.plan("tree", topology, size // 4, 4, collective=Reduce(root))
    assert simulate(plan, topology, 4) < 1.15 * REDUCE.bound(topology, size)


@pytest.mark.parametrize("spec", ["fattree:leaf=3", "dragonfly:p=2,a=2,h=1"])
def test_a_reduce_across_levels_is_proved_for_every_root(spec):
    for root in range(12):
        prove("tree:trees=2,chunks=2", load_topology(spec, 12), Reduce(root), 100)


@pytest.mark.parametrize("kind", [ALLTOALL, SENDRECV], ids=lambda kind: kind.name)
@pytest.mark.parametrize("dead", [[], [5]])
def test_ranks_relay_blocks_round_a_slow_link(kind, dead):
    topology = load_topology("hypercube").without(nodes=dead).slowed((0, 1), 4)
    count = kind.length(1 << 20, 8 - len(dead))
    plan = prove("hring", topology, kind, count)
    assert "relays round slow links" in plan.name
    assert 1 <= simulate(plan, topology, 4) / kind.on(topology).bound(topology, 4 * count) < 1.3


@pytest.mark.parametrize("seed", range(12))
def test_the_relays_round_slow_links_are_proved_on_random_networks(seed):
    draw = random.Random(seed)
    topology = load_topology(draw.choice(["torus", "fattree:leaf=3", "rail"]), 6)
    for link in draw.sample(topology.links.tolist(), 2):
        topology = topology.slowed(link, draw.choice([2, 50]))
    kind = with_parameters(draw, draw.choice([ALLTOALL, SENDRECV]), topology)
    group = Group.of(topology.live_ranks, kind.length(any_count(draw, 6), 6))
    plan = planned("relays", bypassing(kind, topology, group), group)
    assert check(replace(plan, collective=kind), topology, group.count).exact


def test_too_many_ranks_for_an_all_to_all_are_refused_with_the_limit():
    for name, ranks, limit in (("auto", 4097, "4096"), ("circulant", 2049, "2,048")):
        with pytest.raises(Unsupported, match=limit):
            REGISTRY.plan(name, load_topology("full", ranks), ranks, 4, collective=ALLTOALL)


def test_a_textbook_name_leads_to_ours():
    with pytest.raises(InputError, match="'bruck'; arb calls that algorithm circulant"):
        REGISTRY.expand(parse_specs("Bruck"), load_topology("full"), ALLTOALL)


@pytest.mark.parametrize("name", ["halving", "circulant", "twoshot", "hring", "rmult", "swing"])
def test_a_derived_broadcast_brings_each_element_to_each_rank_once(name):
    plan = prove(name, load_topology("torus", 12), Broadcast(5), 1009)
    received = np.zeros(12, np.int64)
    for move in (move for step in plan.schedules[0]() for move in step):
        np.add.at(received, move.dst, move.hi - move.lo)
    assert received.tolist() == [1009] * 5 + [0] + [1009] * 6


def test_a_plugins_allreduce_gives_a_broadcast_and_a_reduce(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from allreduce_bench import add, algorithm, copy\n"
        "@algorithm\n"
        "def mine(group, context):\n"
        "    yield add(group[1:], to=group[0])\n"
        "    yield copy(group[0], to=group[1:])\n"
    )
    registry = REGISTRY.load([tmp_path / "mine.py"])
    topology = load_topology("full", 5)
    for kind, transfers in ((Broadcast(3), 4), (Reduce(3), 5), (Reduce(0), 4)):
        plan = registry.plan("mine", topology, 9, 4, collective=kind)
        assert check(plan, topology, 9).exact
        assert sum(len(move.src) for step in plan.schedules[0]() for move in step) == transfers
