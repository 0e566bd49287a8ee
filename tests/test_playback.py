"""On the emulated fabric, the model knows that a real link does not keep the order of the steps."""

import math
import re

import pytest

from allreduce_bench import copy
from allreduce_bench.algorithms.shared.context import planned
from allreduce_bench.bench.trace.simulated import trace
from allreduce_bench.model import playback
from allreduce_bench.model.emulation import emulated
from allreduce_bench.model.simulate import predict, simulate
from allreduce_bench.plan.registry import Registry
from allreduce_bench.schedule.steps import Group, add
from allreduce_bench.topology.load import load_topology

REGISTRY = Registry.load()
BYTES = 4 << 20


def runs_ahead(group):
    """Rank 2 has nothing to wait for, so its message shares the link to rank 0 with rank 1's."""
    first, second = group.part(0, 2), group.part(1, 2)
    yield [copy(first[1], to=group[0])]
    yield [copy(first[0], to=group[3]), copy(second[2], to=group[0])]


@pytest.mark.parametrize("notices", [False, True])
def test_a_message_of_a_later_step_delays_an_earlier_one(notices):
    topology = emulated(load_topology("full", 4), 100, notices=notices)
    plan = planned("runs ahead", runs_ahead, Group.of(topology.live_ranks, 2 * BYTES))
    one_message = BYTES / topology.bandwidth[0]
    prediction, timeline = trace(plan, topology, 1)
    assert prediction.finished.max() == pytest.approx(2 * one_message, rel=0.01)
    assert prediction.seconds == pytest.approx(3 * one_message, rel=0.01)
    assert timeline.path.seconds == pytest.approx(prediction.seconds)
    assert timeline.path.places["messages of other steps"] == pytest.approx(one_message, rel=0.02)


@pytest.mark.parametrize("notices", [False, True])
@pytest.mark.parametrize(
    ("algo", "topo"), [("ring", "full"), ("hring:width=1", "hypercube"), ("halving", "hypercube")]
)
def test_both_models_agree_where_no_rank_runs_ahead(algo, topo, notices):
    topology = emulated(load_topology(topo, 8), 100, notices=notices)
    plan = REGISTRY.plan(algo, topology, BYTES, 1)
    in_order = predict(plan, topology, 1).finished.max()
    assert playback.play(plan, topology, 1) == pytest.approx(in_order, rel=0.02)


def packs_first(group):
    """Rank 0 copies and adds within its scratch, and then sends the result to rank 1."""
    packed = group[0].scratch(0, BYTES)
    yield [copy(group[0].input(0, BYTES), to=packed)]
    yield [add(group[0].input(BYTES, 2 * BYTES), to=packed)]
    yield [copy(packed, to=group[1].output(0, BYTES))]


def test_both_models_and_the_trace_count_the_work_within_a_node():
    topology = emulated(load_topology("full", 2), 10_000, notices=True)
    plan = planned("packs first", packs_first, Group.of(topology.live_ranks, 2 * BYTES))
    costs, one_pass = topology.costs, BYTES / topology.costs.reduce_rate
    expected = 2 * one_pass + costs.overhead + BYTES / topology.bandwidth[0] + costs.latency
    prediction, timeline = trace(plan, topology, 1, room=100)
    assert prediction.finished.max() == pytest.approx(expected) and prediction.steps == 3
    assert playback.play(plan, topology, 1) == pytest.approx(expected)
    causes = timeline.path.causes
    assert (causes["copying"], causes["reduction"]) == pytest.approx((one_pass, one_pass))
    spans = [(span.kind, span.step, span.bytes) for span in timeline.spans[0][1:]]
    assert spans == [("copy", 0, BYTES), ("reduce", 1, BYTES), ("send", 2, BYTES)]


def test_a_notice_waits_for_a_local_copy_from_the_place_where_its_message_lands():
    def makes_room(group):
        place = group[1].scratch(0, BYTES)
        yield [copy(group[1].input(0, BYTES), to=place)]
        yield [copy(place, to=group[1].output(0, BYTES))]
        yield [copy(group[0].input(0, BYTES), to=place)]

    topology = emulated(load_topology("full:latency=1ms", 2), 10_000, notices=True)
    plan = planned("makes room", makes_room, Group.of(topology.live_ranks, BYTES))
    costs = topology.costs
    expected = 2 * BYTES / costs.reduce_rate + 2 * costs.latency + BYTES / topology.bandwidth[0]
    assert predict(plan, topology, 1).finished.max() == pytest.approx(expected)
    assert playback.play(plan, topology, 1) == pytest.approx(expected)


def test_a_notice_of_gloo_queues_behind_the_data_of_another_lane():
    """With rings in both directions, each link carries one lane's data and another's notices."""

    def lost_share(notices):
        topology = emulated(load_topology("hypercube", 8), 100, notices=notices)
        prediction = predict(REGISTRY.plan("hring:width=2", topology, BYTES, 1), topology, 1)
        return prediction.disorder / prediction.seconds

    assert lost_share(notices=False) < 0.02 and 0.04 < lost_share(notices=True) < 0.1


def test_the_signals_of_stragglar_keep_its_rounds_in_order_on_gloo():
    topology = emulated(load_topology("full", 8), 20, notices=True).delayed({7: 0.3})
    prediction = predict(REGISTRY.plan("stragglar", topology, 448 << 10, 1), topology, 1)
    assert prediction.disorder < 0.01 * (prediction.seconds - 0.3)


def test_forest_sends_fewer_messages_where_they_would_strain_the_fabric_s_cores():
    def messages_and_time(cores):
        topology = emulated(load_topology("hypercube", 8), 100, cores).slowed((0, 1), 4)
        plan = REGISTRY.plan("forest", topology, 4 << 20, 4)
        shape = (int(number) for number in re.findall(r"\d+", plan.name))
        return math.prod(shape), simulate(plan, topology, 4)

    (few, strained), (many, free) = messages_and_time(cores=2), messages_and_time(cores=64)
    assert few <= many / 2 and strained < 1.06 * free
