"""The checker, on schedules that are broken in every way that it knows."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from allreduce_bench import Group, Plan, add, copy, parallel, pipelined, planned, ring_allreduce
from allreduce_bench.errors import Unsupported
from allreduce_bench.plan.registry import Registry
from allreduce_bench.schedule import checker
from allreduce_bench.schedule.checker import ScheduleError, check
from allreduce_bench.schedule.lowering import OWN, Message, Stage, lower, split
from allreduce_bench.schedule.traffic import traffic
from allreduce_bench.schedule.waits import check_waits
from allreduce_bench.topology.load import load_topology

REGISTRY = Registry.load()


@pytest.fixture(params=["exact", "fingerprints"])
def prove(request, monkeypatch):
    if request.param == "fingerprints":
        monkeypatch.setattr(checker, "MOST_EXACT_CELLS", 0)
        monkeypatch.setattr(checker, "_CELLS_AT_ONCE", 10)

    def run(pattern, topology=None):
        topology = topology or load_topology("full", 4)
        proof = check(planned("test", pattern, Group.of(range(4), 8)), topology, 8)
        assert proof.exact == (request.param == "exact")

    return run


def everyone(group):
    return [add(group, to=group.shift(distance)) for distance in (1, 2, 3)]


def test_correct_schedules_pass(prove):
    prove(ring_allreduce)
    prove(lambda g: [everyone(g.reorder([2, 0, 3, 1]))])
    prove(lambda g: [[add(g[1:], to=g[0])], [copy(g[0], to=g)]])
    prove(parallel([pipelined(ring_allreduce, 3, 2), pipelined(ring_allreduce, 2, 9)], [3, 1]))


def each_in_its_own_order(group):
    step = []
    for rank in range(4):
        own = Group.of(np.roll(group.node, -rank), 8)
        step.append(add(own[1:], to=own[0]))
    return [step]


def in_lane(lane, step):
    return [move._replace(lane=lane) for move in step]


BROKEN = {
    r"rank 0 ends elements \[0, 8\) with the contribution of rank 1 missing": lambda g: [
        everyone(g)[:2]
    ],
    r"rank 0 ends elements \[7, 8\) with the contribution of ranks 1, 2, 3 missing": lambda g: [
        everyone(g.part(0, 8, 7))
    ],
    r"rank 2 ends elements \[4, 8\) with the contribution of rank 3 doubled": lambda g: [
        [*everyone(g), add(g[3].part(1, 2), to=g[2])]
    ],
    "rank 1 missing and the contribution of rank 3 doubled": lambda g: [
        [*everyone(g)[:2], everyone(g)[0]]
    ],
    r"step 1, nodes 0 and 1 both copy to elements \[0, 8\) of node 3": lambda g: [
        everyone(g),
        [copy(g[:2], to=g[3])],
    ],
    r"ranks 0 and 1 add elements \[0, 8\) in different orders": each_in_its_own_order,
    r"lanes 0 and 1 overlap in elements \[4, 8\)": lambda g: [
        everyone(g),
        in_lane(1, [copy(g[0].part(1, 2), to=g[1])]),
    ],
    "to node 9 is outside": lambda g: [[add(g, to=g.on(9))]],
    "rank 0 ends .* missing": lambda g: [],
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_schedule_is_named(prove, message):
    with pytest.raises(ScheduleError, match=message):
        prove(BROKEN[message])


def test_a_helper_has_no_input_and_no_memory(prove):
    topology = load_topology("switch", 4)
    prove(lambda g: [[add(g, to=g.on(4))], [copy(g.on(4), to=g)]], topology)
    with pytest.raises(ScheduleError, match="what switch 4 sent before it had received"):
        prove(lambda g: [everyone(g), [add(g.on(4), to=g)]], topology)
    with pytest.raises(ScheduleError, match="ranks 0, 1 missing"):
        prove(
            lambda g: [
                [add(g[:2], to=g[:2].on(4))],
                [add(g[2:], to=g[2:].on(4))],
                [copy(g.on(4), to=g)],
            ],
            topology,
        )


def test_a_transfer_needs_a_live_route(prove):
    cut = load_topology("full", 4).without(links=[(2, 3)])
    with pytest.raises(ScheduleError, match="from node 2 to node 3 has no live route"):
        prove(ring_allreduce, cut)
    with pytest.raises(Unsupported, match="from rank 2 to rank 3"):
        traffic(planned("ring", ring_allreduce, Group.of(range(4), 8)), cut, 4)


def test_copies_must_share_no_link():
    cube = load_topology("hypercube:dim=4")
    first, _ = REGISTRY.plan("hring:copies=2", cube, 64, 4).schedules
    with pytest.raises(ScheduleError, match="copies 0 and 1 share link "):
        check(Plan("twice", (first, first)), cube, 64)


def test_a_proof_past_the_limits_is_refused_early():
    topology = load_topology("full", 65536)
    with pytest.raises(Unsupported, match="4,096 fit"):
        check(REGISTRY.plan("ring", topology, 1 << 20, 4), topology, 1 << 20)


def executed(steps, ranks, inputs):
    """What the lowered programs compute: a reference that shares nothing with the checker."""
    programs = [lower(table, node) for node, table in enumerate(split(steps, ranks))]
    for step in range(len(steps)):
        before, inputs = inputs, inputs.copy()
        for node, program in enumerate(programs):
            for stage in (stage for stage in program if stage.step == step):
                for lo, hi, sources, *_ in stage.folds:
                    peers = [node if s == OWN else stage.receives[s].peer for s in sources]
                    inputs[node, lo:hi] = sum(before[peer, lo:hi] for peer in peers)
    return inputs


@given(st.sampled_from(["hring", "rmult", "circulant", "tree", "twoshot"]), st.data())
def test_the_verdict_on_a_mutant_agrees_with_running_it(name, data):
    ranks, count = data.draw(st.integers(2, 7)), 23
    topology = load_topology("full", ranks)
    steps = [list(step) for step in REGISTRY.plan(name, topology, count, 4).schedules[0]()]
    step = steps[data.draw(st.integers(0, len(steps) - 1))]
    move = step.pop(data.draw(st.integers(0, len(step) - 1)))
    mutants = [
        [move],
        [],
        [move._replace(op="add")],
        [move._replace(hi=(move.lo + move.hi + 1) // 2)],
    ]
    step += data.draw(st.sampled_from(mutants))

    inputs = np.random.default_rng(0).integers(1 << 40, size=(ranks, count))
    if (executed(steps, ranks, inputs) == inputs.sum(axis=0)).all():
        check(Plan(name, (lambda: steps,)), topology, count)
    else:
        with pytest.raises(ScheduleError):
            check(Plan(name, (lambda: steps,)), topology, count)


def stage(step, sends=(), receives=(), lane=0):
    return Stage(step, lane, *(tuple(Message(*m) for m in ms) for ms in (sends, receives)), ())


def test_sends_posted_before_receives_are_a_wait_cycle():
    def program(node, receive_step):
        return (
            stage(0, sends=[((node + 1) % 3, 0, 4)]),
            stage(receive_step, receives=[((node - 1) % 3, 0, 4)], lane=1),
        )

    check_waits({node: program(node, 0) for node in range(3)})
    check_waits({node: program(node, int(node > 0)) for node in range(3)})
    with pytest.raises(ScheduleError, match="wait cycle of 3 nodes") as cycle:
        check_waits({node: program(node, 1) for node in range(3)})
    assert "node 2 waits in step 0 to send [0, 4) to node 0" in str(cycle.value)


def test_a_wait_cycle_leaves_out_those_who_only_wait_for_it():
    programs = {
        0: (stage(0, receives=[(1, 0, 4)]),),
        1: (stage(0, sends=[(2, 0, 4)]), stage(1, sends=[(0, 0, 4)], receives=[(2, 0, 4)])),
        2: (stage(0, sends=[(1, 0, 4)]), stage(1, receives=[(1, 0, 4)])),
    }
    with pytest.raises(ScheduleError, match="wait cycle of 2 nodes") as cycle:
        check_waits(programs)
    assert "node 0" not in str(cycle.value)


def test_messages_must_match_without_tags():
    sender = (stage(0, sends=[(1, 0, 4), (1, 8, 12)]),)
    with pytest.raises(ScheduleError, match="the wrong ends meet"):
        check_waits({0: sender, 1: (stage(0, receives=[(0, 8, 12), (0, 0, 4)]),)})
    with pytest.raises(ScheduleError, match=r"one end only: node 0 .* \[8, 12\)"):
        check_waits({0: sender, 1: (stage(0, receives=[(0, 0, 4)]),)})
