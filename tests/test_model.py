"""The cost model: closed formulas, contention, overlap and limits."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from allreduce_bench.collectives import ALLTOALL
from allreduce_bench.errors import Unsupported
from allreduce_bench.model.emulation import emulated
from allreduce_bench.model.queues import Queues
from allreduce_bench.model.simulate import predict, simulate
from allreduce_bench.plan.registry import Registry
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Group, add, copy
from allreduce_bench.schedule.traffic import traffic
from allreduce_bench.topology.load import load_topology

REGISTRY = Registry.load()
COSTS = "link=10,latency=3us,overhead=0.5us,reduce=40"
BANDWIDTH, LATENCY, OVERHEAD, REDUCE = 10e9, 3e-6, 0.5e-6, 40e9
FREE = "link=1,latency=0,overhead=0"  # a byte takes a nanosecond, and nothing else takes time


def seconds(algo, topo, ranks, size):
    topology = load_topology(topo, ranks)
    return simulate(REGISTRY.plan(algo, topology, size // 4, 4), topology, 4)


def send(src, dst, lo, hi, lane=0, op=copy):
    span = Group(*(np.array([value]) for value in (src, src, lo, hi)))
    return op(span, to=span.on(dst))._replace(lane=lane)


def nanoseconds(topo, *schedules, ranks=4):
    plan = Plan("test", tuple(lambda steps=steps: steps for steps in schedules))
    return round(simulate(plan, load_topology(topo, ranks), 1) * 1e9, 6)


@pytest.mark.parametrize("ranks", [2, 8, 64])
@pytest.mark.parametrize("size", [1 << 10, 1 << 26])
def test_textbook_algorithms_equal_their_closed_formulas(ranks, size):
    alpha, stages, share = LATENCY + OVERHEAD, math.log2(ranks), size * (ranks - 1) / ranks
    formulas = {
        "ring": 2 * (ranks - 1) * alpha + 2 * share / BANDWIDTH + share / REDUCE,
        "halving": 2 * stages * alpha + 2 * share / BANDWIDTH + share / REDUCE,
        "doubling": stages * (alpha + size / BANDWIDTH + size / REDUCE),
    }
    for algo, expected in formulas.items():
        assert seconds(algo, f"full:{COSTS}", ranks, size) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(("ranks", "saving"), [(4, 0.214), (8, 0.143), (16, 0.214), (64, 0.214)])
def test_rmult_saves_what_its_formula_gives(ranks, saving):
    topo = "full:latency=1us,overhead=0.4us"
    ratio = seconds("rmult", topo, ranks, 8) / seconds("doubling", topo, ranks, 8)
    assert 1 - ratio == pytest.approx(saving, abs=0.002)


@given(
    st.sampled_from(REGISTRY.candidates()),
    st.sampled_from(["full", "ring", "hypercube", "torus", "switch:radix=3", "rail", "nvlink"]),
    st.sampled_from([2, 4, 6, 8, 16]),
    st.sampled_from([1, 7, 1000, 1 << 20]),
)
def test_no_prediction_beats_the_bound_or_its_busiest_link(algo, topo, ranks, count):
    assume(topo != "hypercube" or ranks != 6)
    topology = load_topology(topo, ranks)
    topology = topology.with_costs(replace(topology.costs, latency=0, overhead=0))
    try:
        plan = REGISTRY.plan(algo, topology, count, 4)
    except Unsupported:
        assume(False)
    prediction, load = predict(plan, topology, 4), traffic(plan, topology, 4)
    busiest = (load.link_bytes / np.repeat(topology.bandwidth, 2)).max()
    assert prediction.seconds * (1 + 1e-9) >= max(busiest, topology.bound(4 * count))
    assert (prediction.steps, prediction.sent_bytes) == (load.steps, load.sent_bytes)


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 50), st.integers(0, 9)), min_size=1),
    st.booleans(),
)
def test_queues_agree_with_a_plain_loop(jobs, overtaking):
    free, worked, expected = {}, {}, []
    for server, ready, work in jobs * 2:
        free[server] = max(free.get(server, 0), ready) + work
        worked[server] = worked.get(server, 0) + work
        expected.append(min(free[server], ready + worked[server]) if overtaking else free[server])
    server, ready, work = np.array(jobs).T
    queues = Queues(4, overtaking)
    ends = [queues.serve(server, ready.astype(float), work.astype(float)) for _ in range(2)]
    assert np.concatenate(ends).tolist() == expected


def test_messages_contend_only_where_their_routes_share_a_direction_of_a_link():
    ring = f"ring:{FREE}"
    assert nanoseconds(ring, [[send(0, 2, 0, 100), send(1, 3, 100, 200)]], ranks=8) == 200
    assert nanoseconds(ring, [[send(0, 2, 0, 100), send(3, 1, 100, 200)]], ranks=8) == 100


def test_lanes_and_overlapping_steps_contend_too():
    full = f"full:{FREE}"
    assert nanoseconds(full, [[send(0, 1, 0, 100), send(0, 2, 100, 200, lane=1)]]) == 200
    assert nanoseconds(full, [[send(0, 1, 0, 100)], [send(2, 1, 100, 200)]]) == 200


def within(node, lo, hi, op=copy, lane=0):
    """Return a move from a node's input to its own scratch."""
    own = Group.of([node], 0)
    return op(own.input(lo, hi), to=own.scratch(lo, hi))._replace(lane=lane)


def test_copies_and_additions_within_a_node_take_time_if_they_name_their_buffers():
    full, pair = f"full:{FREE},reduce=0.5", Group.of([0, 1], 0)
    onward = copy(pair[0].scratch(0, 100), to=pair[1].output(0, 100))
    assert nanoseconds(full, [[send(0, 0, 0, 100)]]) == 0
    assert nanoseconds(full, [[within(0, 0, 100)], [onward]]) == 200 + 100
    assert nanoseconds(full, [[within(0, 0, 100)], [within(0, 0, 100, add)], [onward]]) == 500
    assert nanoseconds(full, [[within(0, 0, 100), within(0, 100, 150, lane=1)]]) == 300
    assert nanoseconds(full, [[within(0, 100, 200), within(1, 0, 100), onward]]) == 200


def test_an_all_to_all_in_one_step_equals_its_closed_formula():
    topology, size = load_topology(f"full:{COSTS}", 8), 1 << 26
    plan = REGISTRY.plan("oneshot", topology, size // 4, 4, collective=ALLTOALL)
    expected = LATENCY + OVERHEAD + size * 7 / 8 / BANDWIDTH
    assert simulate(plan, topology, 4) == pytest.approx(expected, rel=1e-9)


def test_steps_are_not_barriers_but_data_is_waited_for():
    full = f"full:{FREE}"
    assert nanoseconds(full, [[send(0, 1, 0, 100)], [send(2, 3, 0, 100)]]) == 100
    assert nanoseconds(full, [[send(0, 1, 0, 100)], [send(1, 2, 0, 100)]]) == 200
    assert nanoseconds(full, [[send(0, 1, 0, 100)], [send(1, 2, 100, 200, lane=1)]]) == 100


def test_a_link_does_not_stand_idle_for_a_message_that_is_late():
    # Rank 0's message to rank 2 is a step late, and takes rank 2's port before rank 1's does.
    steps = [send(3, 0, 0, 1)], [send(0, 2, 0, 1), send(1, 2, 1, 2, 1)], [send(2, 3, 1, 2, 1)]
    assert nanoseconds("full:link=1,latency=1us,overhead=0", steps) == 2003


def test_spans_that_touch_are_one_message():
    full = "full:link=1,latency=0,overhead=1us"
    assert nanoseconds(full, [[send(0, 1, 5, 10), send(0, 1, 0, 5)]]) == 1010
    assert nanoseconds(full, [[send(0, 1, 6, 11), send(0, 1, 0, 5)]]) == 2005
    assert nanoseconds(full, [[send(0, 1, 5, 10), send(0, 1, 0, 5, lane=1)]]) == 2005


def test_a_receiver_reduces_one_message_at_a_time_and_copies_for_free():
    ring = f"ring:{FREE},reduce=0.1"
    assert nanoseconds(ring, [[send(0, 1, 0, 10, op=add), send(2, 1, 0, 10, op=add)]]) == 210
    assert nanoseconds(ring, [[send(0, 1, 0, 10)]]) == 10


def test_alternatives_load_the_links_together_and_the_first_to_finish_counts():
    quick, slow = [[send(0, 1, 0, 100)]], [[send(0, 1, 0, 300)]]
    assert nanoseconds(f"full:{FREE}", quick, slow) == 100
    assert nanoseconds(f"full:{FREE}", slow, quick) == 300


def test_pipelining_through_a_switch_halves_the_time():
    size, topo = 1 << 26, "switch:link=10"
    assert seconds("switch:mode=block", topo, 8, size) == pytest.approx(2 * size / 10e9, rel=0.01)
    assert seconds("switch:chunks=100", topo, 8, size) == pytest.approx(size / 10e9, rel=0.02)
    assert seconds("switch:chunks=100,window=1", topo, 8, size) > 2 * size / 10e9


def test_each_level_of_switches_adds_two_hop_delays():
    one, four = (seconds("switch", "switch:radix=8,hop=300ns", ranks, 8) for ranks in (2, 4096))
    assert four - one == pytest.approx(6 * 300e-9, rel=0.01)


def test_a_late_rank_delays_everyone():
    topology = load_topology("full", 8)
    plan = REGISTRY.plan("doubling", topology, 2, 4)
    late = predict(plan, topology.delayed({5: 0.02}), 4).seconds
    assert late == pytest.approx(0.02 + simulate(plan, topology, 4))


def test_emulated_ranks_share_the_cores():
    one, many = (emulated(load_topology("ring", 8), 100, cores) for cores in (1, 64))
    plan = REGISTRY.plan("ring", one, 8, 4)
    assert simulate(plan, one, 4) == pytest.approx(14 * 8 * one.costs.overhead)
    assert simulate(plan, many, 4) < simulate(plan, one, 4) / 4


def test_emulation_scales_all_links_in_proportion():
    rates = np.unique(emulated(load_topology("nvlink:link=150,pcie=50"), 100).bandwidth)
    assert rates == pytest.approx([12.5e6 / 3, 12.5e6], rel=0.02)


@pytest.mark.parametrize("count", [2, 1 << 28])
def test_too_large_a_schedule_is_refused_after_its_first_steps(count):
    topology = load_topology("full", 65536)
    plan, seen = REGISTRY.plan("ring", topology, count, 4), []
    watched = replace(plan, schedules=(lambda: (seen.append(1) or s for s in plan.schedules[0]()),))
    with pytest.raises(Unsupported, match=r"limit of 600 million; use about \d+ ranks"):
        simulate(watched, topology, 4)
    assert len(seen) < 300
