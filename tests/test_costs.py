"""Each algorithm's cost formula, held against its schedule; and the defaults that follow."""

import math
import re

import numpy as np
import pytest
from conftest import ROOT

from allreduce_bench.algorithms import rmult
from allreduce_bench.collectives import ALLTOALL, BARRIER
from allreduce_bench.collectives.broadcast import Broadcast
from allreduce_bench.collectives.reduce import Reduce
from allreduce_bench.collectives.sendrecv import Sendrecv
from allreduce_bench.model.emulation import emulated
from allreduce_bench.model.messages import messages
from allreduce_bench.model.simulate import simulate
from allreduce_bench.plan.registry import Registry
from allreduce_bench.schedule.traffic import traffic
from allreduce_bench.specs import parse_specs
from allreduce_bench.topology.load import load_topology

REGISTRY = Registry.load()
M = 2**12 * 3**3 * 5 * 7 * 11 * 13  # bytes, so that all shards here come out even


def planned(spec, topology, size=M):
    return REGISTRY.plan(spec, topology, size, 1)


def load(spec, topology):
    return traffic(planned(spec, topology), topology, 1)


def link_time(spec, topology):
    return (load(spec, topology).link_bytes / np.repeat(topology.bandwidth, 2)).max()


def seconds(spec, topology, size=M):
    return simulate(planned(spec, topology, size), topology, 1)


@pytest.mark.parametrize("p", range(2, 17))
def test_steps_and_volume_of_the_baselines(p):
    log, folds = p.bit_length() - 1, int(p.bit_count() > 1)
    formulas = {
        "ring": (2 * (p - 1), 2 * (p - 1) / p),
        "circulant": (2 * math.ceil(math.log2(p)), 2 * (p - 1) / p),
        "doubling": (log + 2 * folds, log + folds),
        "halving": (2 * log + 2 * folds, 2 * (2**log - 1) / 2**log + folds),
        "oneshot": (1, p - 1),
        "twoshot": (2, 2 * (p - 1) / p),
    }
    for name, (steps, buffers) in formulas.items():
        found = load(name, load_topology("full", p))
        assert (found.steps, found.sent_bytes) == (steps, pytest.approx(buffers * M)), name


@pytest.mark.parametrize(
    "dim, width, steps",
    [(3, 2, 8), (3, 1, 6), (4, 2, 12), (4, 4, 30), (5, 2, 14), (5, 4, 32), (6, 4, 36), (6, 6, 126)],
)
def test_hring_meets_the_bound_when_widths_are_one_or_even(dim, width, steps):
    cube, p = load_topology("hypercube", 2**dim), 2**dim
    found = load(f"hring:width={width}", cube)
    assert found.steps == steps
    assert found.link_bytes == pytest.approx(2 * (p - 1) * M / (p * dim))
    assert seconds(f"hring:width={width}", cube) == pytest.approx(cube.bound(M), rel=0.05)


def test_hring_takes_fewer_steps_and_lanes_for_short_messages():
    cube = load_topology("hypercube")
    assert planned("hring", cube, 8).name == "hring:width=1,lanes=1"
    assert planned("hring", emulated(cube, 100), 4 << 20).name == "hring:width=2,lanes=6"
    assert seconds("hring:width=2,lanes=1", cube, 8) == pytest.approx(8 * 1.4e-6, rel=0.01)


def test_hring_keeps_every_link_of_a_torus_busy():
    torus = load_topology("torus:shape=4x4")
    assert link_time("hring", torus) == pytest.approx(torus.bound(M))


def test_hring_weighs_its_rings_by_the_links_of_a_dgx_1():
    """Half of its pairs have two NVLinks, and its cube alone would leave most of them idle."""
    machine = load_topology(str(ROOT / "configs/machines/dgx1-v100.toml"))
    on_all_six = 1.75 * M / 150e9
    assert link_time("hring:lanes=4", machine) == pytest.approx(on_all_six, rel=1e-3)
    assert link_time("hring", machine) == pytest.approx(on_all_six, rel=1e-2)  # perhaps on trees
    assert link_time("hring:width=2", machine) == pytest.approx(1.75 * M / 75e9, rel=1e-3)


def test_copies_multiply_the_traffic():
    cube = load_topology("hypercube:dim=4")
    assert load("hring:copies=2", cube).link_bytes == pytest.approx(
        2 * load("hring", cube).link_bytes
    )


@pytest.mark.parametrize("p, factors", [(12, (4, 3)), (16, (4, 4)), (30, (5, 3, 2)), (7, (7,))])
def test_rmult_stages_cost_their_formula(p, factors):
    spec = "rmult:factors=" + "x".join(map(str, factors))
    expected = rmult.cost(p, factors, "collapse", 1e-6, 0.4e-6)
    assert expected == pytest.approx(sum(1e-6 + (f - 1) * 0.4e-6 for f in factors))
    assert seconds(spec, load_topology("full", p), 1) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("p", [10, 11, 13, 17, 26])
@pytest.mark.parametrize("variant, steps", [("collapse", 4), ("merge", 2)])
def test_rmult_variants_cost_at_most_their_formula(p, variant, steps):
    """The formula makes every stage wait for its slowest rank; the model does not."""
    spec, topology = f"rmult:factors=3x3,variant={variant}", load_topology("full", p)
    formula = rmult.cost(p, (3, 3), variant, 1e-6, 0.4e-6)
    assert load(spec, topology).steps == steps
    assert 0.75 * formula <= seconds(spec, topology, 1) <= 1.001 * formula


@pytest.mark.parametrize("p, saving", [(4, 0.21), (8, 0.14), (16, 0.21), (64, 0.21)])
def test_rmult_default_saves_what_its_formula_gives(p, saving):
    topology = load_topology("full", p)
    ratio = seconds("rmult", topology, 8) / seconds("doubling", topology, 8)
    assert 1 - ratio == pytest.approx(saving, abs=0.006)


def test_rmult_default_is_the_cheapest_of_all_factor_lists():
    def lists(limit, largest):
        yield ()
        for factor in range(2, min(limit, largest) + 1):
            yield from ((factor, *rest) for rest in lists(limit // factor, factor))

    def cost(p, factors, variant="collapse"):
        return rmult.cost(p, factors, variant, 1.0, 0.4)

    for p in range(2, 70):
        least = min(cost(p, f) for f in lists(p, p) if f)
        least = min([least, *(cost(p, f, "merge") for f in lists(p, p) if len(f) > 1)])
        (spec,) = parse_specs(planned("rmult", load_topology("full", p), 0).name)
        values = dict(spec.values)
        factors = tuple(map(int, values["factors"].split("x")))
        assert cost(p, factors, values.get("variant", "collapse")) == pytest.approx(least), p


@pytest.mark.parametrize("servers, group", [(2, 2), (4, 2), (2, 4), (3, 4), (2, 8), (5, 8)])
def test_rail_bus_bandwidth(servers, group):
    topology, p = load_topology(f"rail:servers={servers},gpus=8,intra=150,nic=50"), servers * 8
    busbw = 2 * (p - 1) / p * M / link_time(f"rail:group={group}", topology)
    assert busbw == pytest.approx(1e9 * min(150 * group / (group - 1), 50 * group), rel=1e-4)
    assert load(f"rail:group={group}", topology).steps == 2 * (p - 1)


@pytest.mark.parametrize("intra, gain", [(50, 1.75), (150, 7 / 6), (350, 1), (100, 21 / 16)])
def test_rail_default_gains_over_whole_server_rings(intra, gain):
    """At 2:1 no divisor balances the links, and the mix reaches B_intra + B_nic."""
    topology = load_topology(f"rail:servers=2,gpus=8,intra={intra},nic=50")
    assert link_time("rail:group=8", topology) / link_time("rail", topology) == pytest.approx(
        gain, rel=1e-3
    )


def test_rail_cuts_a_large_cluster_into_pods():
    topology = load_topology("rail:servers=128,gpus=8")
    assert ",pod=16" in planned("rail", topology).name
    assert sum(1 for _ in planned("rail", topology).schedules[0]()) == 2 * 127 + 2 * 7


@pytest.mark.parametrize("p, levels", [(4, 1), (16, 2), (21, 3)])
def test_switch_sends_one_buffer_each_way_on_every_link(p, levels):
    topology = load_topology("switch:radix=4", p)
    block = load("switch:mode=block", topology)
    assert block.steps == 2 * levels and set(block.link_bytes) == {M}
    assert set(load("switch:chunks=20", topology).link_bytes) == {M}
    expected = (1 + (2 * levels - 1) / 20) * M / 12.5e9
    assert seconds("switch:chunks=20", topology) == pytest.approx(expected, rel=0.01)


def test_switch_chooses_its_mode_by_size_and_keeps_to_its_window():
    topology = load_topology("switch")
    assert planned("switch", topology, 64).name == "switch:mode=block"
    assert "mode=burst" in planned("switch", topology).name
    under_way = most = 0
    for step in planned("switch:chunks=20,window=3", load_topology("switch:radix=2")).schedules[
        0
    ]():
        under_way += sum(move.op == "add" and 0 in move.src for move in step)
        most = max(most, under_way)
        under_way -= sum(move.op == "copy" and 0 in move.dst for move in step)
    assert (most, under_way) == (3, 0)


@pytest.mark.parametrize("gpus", [2, 4])
def test_collab_paths_finish_together(gpus):
    topology = load_topology(f"nvlink:gpus={gpus},link=150,pcie=50")
    device, host = 150e9 * gpus / (2 * (gpus - 1)), 50e9
    for share in (0, 0.1, 0.6, 1):
        expected = max((1 - share) * M / device, share * M / host)
        assert link_time(f"collab:share={share}", topology) == pytest.approx(expected, rel=1e-4)
    gain = link_time("collab:share=0", topology) / link_time("collab", topology)
    assert gain == pytest.approx(1 + host / device, rel=0.02)
    assert seconds("collab:share=0", topology) / seconds("collab", topology) > 0.93 * gain
    assert "share=0," in planned("collab", topology, 1024).name


def test_collab_keeps_the_host_path_in_lanes_of_its_own():
    topology = load_topology("nvlink:gpus=2")
    moves = [move for step in planned("collab", topology).schedules[0]() for move in step]
    hosted = {move.lane for move in moves if 2 in (*move.src, *move.dst)}
    assert hosted
    for move in (move for move in moves if move.lane in hosted):
        assert set(move.dst if move.op == "add" else move.src) == {2}


@pytest.mark.parametrize("p, height", [(2, 1), (7, 2), (8, 3), (31, 4)])
def test_double_binary_tree(p, height):
    found = load("tree:trees=2,chunks=5", load_topology("full", p))
    assert found.steps == 2 * height + 5 - 1
    assert found.link_bytes.sum() == 2 * (2 * M * (p - 1))  # a transfer crosses two links
    assert found.sent_bytes <= 2 * M


def test_packed_trees_load_a_cut_cube_near_the_healthy_bound():
    cube = load_topology("hypercube:dim=4")
    assert link_time("tree:trees=31,chunks=1", cube.without(links=[(0, 1)])) < 1.11 * cube.bound(M)


def test_a_machine_file_with_a_host_fits_collab_and_not_switch(arb):
    machine = ROOT / "configs/machines/dgx1-v100.toml"
    done = arb("sim", "--algo", "collab,switch", "--topo", machine, "--sizes", "256M", "--csv", "-")
    times = {row["algo"]: row["time_us"] for row in done.rows}
    assert float(times["collab"]) < float(times["collab:share=0"]) and not times["switch"]


def after_the_late_rank(spec, ranks, late):
    """The time after a late rank's arrival, in units of M/B, where only the links cost time."""
    topology = load_topology("full:latency=0,overhead=0,reduce=1e9", ranks).delayed({late: 1.0})
    return (seconds(spec, topology) - 1.0) / (M / topology.bandwidth[0])


@pytest.mark.parametrize(("p", "late"), [(2, 0), (4, 3), (8, 2), (16, 5), (32, 0)])
def test_stragglar_takes_p_plus_log_p_minus_2_rounds_after_the_late_rank(p, late):
    log = p.bit_length() - 1
    rounds = p + log - 2
    assert after_the_late_rank("stragglar", p, late) == pytest.approx(rounds / (p - 1), rel=1e-4)
    assert after_the_late_rank("ring", p, late) == pytest.approx(2 * (p - 1) / p, rel=1e-4)
    assert load("stragglar", load_topology("full", p)).steps == (p - 2) + rounds + (2 * log - 2)


@pytest.mark.parametrize("p", [3, 6, 12])
def test_stragglar_in_pieces_takes_one_step_more_than_it_has_pieces(p):
    topology = load_topology("full:latency=0,overhead=0,reduce=1e9", p)
    assert planned("stragglar", topology).name.endswith("in 128 pieces")
    assert load("stragglar", topology).steps == (p - 2) + 129
    assert after_the_late_rank("stragglar", p, 1) == pytest.approx(129 / 128, rel=0.01)


def counted(spec, topology, kind, size=M):
    """Return the steps that send, the most messages from one rank, and the bytes of each pair."""
    plan = REGISTRY.plan(spec, topology, size, 1, collective=kind)
    steps, count = 0, np.zeros(topology.ranks, np.int64)
    sent = np.zeros((topology.ranks, topology.ranks), np.int64)
    for step in filter(None, plan.schedules[0]()):
        found = messages(step, topology.nodes)
        steps += len(found.src) > 0
        np.add.at(count, found.src, 1)
        np.add.at(sent, (found.src, found.dst), found.elements)
    assert steps == traffic(plan, topology, 1).steps
    return steps, count.max(), sent


@pytest.mark.parametrize("p", [2, 3, 7, 8, 12])
def test_steps_messages_and_volume_of_an_all_to_all(p):
    log, ones = math.ceil(math.log2(p)), sum(distance.bit_count() for distance in range(p))
    for spec, *formula, blocks in [
        ("oneshot", 1, p - 1, p - 1),
        ("stable", 1, p - 1, p - 1),
        ("tree", 1, p - 1, p - 1),
        ("ring", p - 1, p - 1, p - 1),
        ("circulant", log, log, ones),
    ]:
        *found, sent = counted(spec, load_topology("full", p), ALLTOALL)
        assert found == formula and (sent.sum(axis=1) == blocks * M // p).all(), spec


@pytest.mark.parametrize(
    ("topo", "ranks", "levels", "lanes"),
    [
        ("rail:servers=3,gpus=4", 12, (4, 3), 1),
        ("dragonfly:p=2,a=3,h=2", 30, (2, 3, 5), 1),
        ("full", 20, (4, 5), 1),
        ("torus:shape=3x4", 12, (4, 3), 2),
        ("hypercube", 8, (2, 2, 2), 3),
    ],
)
def test_hrings_all_to_all_has_one_phase_for_each_level(topo, ranks, levels, lanes):
    steps, count, sent = counted("hring", load_topology(topo, ranks), ALLTOALL)
    assert (steps, count) == (len(levels), lanes * sum(k - 1 for k in levels))
    assert (sent.sum(axis=1) == sum(M * (k - 1) // k for k in levels)).all()
    if topo.startswith("rail"):
        src, dst = np.nonzero(sent)
        assert ((src // 4 == dst // 4) | (src % 4 == dst % 4)).all()


def test_hrings_all_to_all_keeps_every_link_of_a_cube_busy():
    cube = load_topology("hypercube", 16)
    plan = REGISTRY.plan("hring", cube, M, 1, collective=ALLTOALL)
    assert (traffic(plan, cube, 1).link_bytes == M // 2).all()
    # A rank packs M/2 for each of the four phases, and unpacks M. The rest is time on the links.
    on_links, copying = M / 2 / cube.bandwidth[0], 3 * M / cube.costs.reduce_rate
    assert on_links < simulate(plan, cube, 1) < on_links + copying


@pytest.mark.parametrize("rooted", [Broadcast, Reduce])
@pytest.mark.parametrize("p", [2, 3, 7, 8, 16])
def test_steps_and_volume_of_a_broadcast_and_a_reduce(p, rooted):
    topology, kind, log = load_topology("full", p), rooted(p // 2), math.ceil(math.log2(p))
    chain = REGISTRY.plan("ring", topology, M, 1, collective=kind).name
    chunks = int(re.search(r"(\d+) chunks", chain)[1]) if p > 2 else 1
    shards = 2 * M * (p - 1) // p
    formulas = [
        ("oneshot", 1, M * (p - 1)),
        ("doubling", log, M * log),
        ("ring", p + chunks - 2, M),
        ("twoshot", 2, shards),
        ("tree:trees=2,chunks=5", (p - 1).bit_length() + 4, M),
    ]
    if p.bit_count() == 1:
        formulas += [("halving", 2 * log, shards), ("circulant", 2 * log, shards)]
    if p == 16:
        formulas.append(("rmult:factors=4x4", 2, 6 * M))
    for spec, *formula in formulas:
        steps, _, sent = counted(spec, topology, kind)
        assert [steps, (sent.T if kind.reduces else sent)[kind.root].sum()] == formula, spec
        assert kind.reduces or sent.sum() == M * (p - 1)


@pytest.mark.parametrize("p", [2, 3, 7, 8])
def test_a_sendrecv_is_one_message_and_a_barrier_one_for_each_bit(p):
    topology, log = load_topology("full", p), math.ceil(math.log2(p))
    assert counted("circulant", topology, BARRIER, 1)[:2] == (log, log)
    for spec in REGISTRY.candidates(Sendrecv()):
        steps, count, sent = counted(spec, topology, Sendrecv(p - 1))
        assert (steps, count) == (1, 1) and (sent == M * np.roll(np.eye(p), -1, axis=1)).all()
