"""The schedules of `stable`: one order of additions, true marks, and the bytes of partial sums."""

import random
from dataclasses import replace
from functools import reduce

import numpy as np
import pytest
from conftest import HALVES_AND_WHOLE

from allreduce_bench.algorithms.shared.context import Situation
from allreduce_bench.collectives import ALLGATHER, ALLREDUCE, REDUCE_SCATTER
from allreduce_bench.collectives.broadcast import Broadcast
from allreduce_bench.collectives.reduce import Reduce
from allreduce_bench.errors import Unsupported
from allreduce_bench.model.simulate import predict
from allreduce_bench.plan.planner import Request, Target, make_plan
from allreduce_bench.plan.program import Choice, compile_for
from allreduce_bench.plan.registry import Registry
from allreduce_bench.schedule.checker import ScheduleError, check
from allreduce_bench.schedule.goal import Goal
from allreduce_bench.schedule.order import joins, reduced
from allreduce_bench.schedule.replay import replay
from allreduce_bench.schedule.steps import Mark
from allreduce_bench.schedule.traffic import batches
from allreduce_bench.schedule.values import Expressions
from allreduce_bench.specs import parse_spec
from allreduce_bench.topology.load import load_topology

REGISTRY = Registry.load()
SIZE_CLASSES = sorted({size for bits in range(5, 24) for size in (1 << bits, 3 << bits >> 2)})[1:]
FORMS = ("oneshot", "twoshot", "doubling", "halving")


def tree(values, add):
    """The promised tree, written from the manual's words and not with schedule/order.py."""
    values = list(values)
    extra = len(values) - 2 ** (len(values).bit_length() - 1)
    values[: 2 * extra] = [add(*values[2 * n : 2 * n + 2]) for n in range(extra)]
    while len(values) > 1:
        values = [add(*values[n : n + 2]) for n in range(0, len(values), 2)]
    return values[0]


def over_hosts(values, hosts, add):
    """The tree over each host's values, and then over the hosts, in the order of their ranks."""
    on_each = ([v for v, own in zip(values, hosts) if own == host] for host in dict.fromkeys(hosts))
    return tree((tree(own, add) for own in on_each), add)


def seeded_hosts(seed):
    """Each rank's host: unequal hosts, which for odd seeds are interleaved too."""
    draw = random.Random(seed)
    sizes = [draw.randint(1, 5) for _ in range(draw.randint(2, 7))]
    hosts = [host for host, size in enumerate(sizes) for _ in range(size)]
    return tuple(draw.sample(hosts, len(hosts)) if seed % 2 else hosts)


def layouts(*each, marks=()):
    return [pytest.param(hosts, id="".join(map(str, hosts)), marks=marks) for hosts in each]


LAYOUTS = layouts((0,), (0,) * 2, (0,) * 7, (0, 1, 2) * 2, (1, 0, 0, 2, 1, 0)) + layouts(
    *((0,) * ranks for ranks in (3, 6, 8, 13)),
    tuple(range(7)),
    tuple(rank // 2 for rank in range(12)),
    tuple(rank % 5 for rank in range(20)),
    tuple(rank // 3 for rank in range(12)),
    *map(seeded_hosts, range(16)),
    marks=pytest.mark.slow,
)


def plan_on(hosts, count, itemsize=4, kind=ALLREDUCE, spec="stable", topology=None):
    topology = topology or load_topology("full", len(hosts))
    return REGISTRY.plan(spec, topology, count, itemsize, Situation(hosts=hosts), kind)


def require_the_promised_tree(plan, hosts, count):
    """Every element that a rank is owed is that one expression, or else its owner's input."""
    ranks = np.arange(len(hosts))
    values, layout, (start,) = Expressions(len(hosts), ranks), plan.layout(0), plan.schedules
    ends = [end for batch in batches(start()) for end in (batch.lo, batch.hi)]
    cuts = np.unique(np.concatenate([layout.edges if layout else [0, count], *ends]))
    found = replay(start(), cuts, len(hosts), values)
    (promised,) = over_hosts(values.inputs[:, None], hosts, values.add)
    if isinstance(plan.collective, Reduce):
        found = found[plan.collective.root]
    elif plan.collective != ALLREDUCE:
        owners = Goal.of(plan, 0, ranks, count, True).blocks_at(cuts[:-1])
        if plan.collective == ALLGATHER:
            promised = owners
        else:
            found = found[owners, np.arange(len(owners))]
    assert found.size and (found == promised).all(), plan.name


@pytest.mark.parametrize("hosts", LAYOUTS)
def test_every_size_class_and_collective_adds_in_the_promised_tree(hosts):
    topology = load_topology("full", len(hosts))
    for size in SIZE_CLASSES:
        for kind in HALVES_AND_WHOLE:
            for itemsize in (2, 4) if kind.reduces else (4,):
                count = size // itemsize * (1 if kind == ALLREDUCE else len(hosts))
                plan = plan_on(hosts, count, itemsize, kind, topology=topology)
                require_the_promised_tree(plan, hosts, count)


@pytest.mark.parametrize("hosts", LAYOUTS)
def test_every_form_follows_the_tree_and_is_proved(hosts):
    topology = load_topology("full", len(hosts))
    cases = [(form, ALLREDUCE, count) for form in FORMS for count in (1, 1001)]
    cases += [(form, REDUCE_SCATTER, 37 * len(hosts)) for form in ("twoshot", "halving")]
    cases += [("halving,chunks=3", kind, 7 * len(hosts)) for kind in HALVES_AND_WHOLE]
    for form, kind, count in cases:
        plan = plan_on(hosts, count, 2, kind, f"stable:form={form}", topology)
        require_the_promised_tree(plan, hosts, count)
        assert check(plan, topology, count).exact


@pytest.mark.parametrize("hosts", LAYOUTS)
def test_a_reduce_to_any_root_adds_in_the_promised_tree(hosts):
    topology, draw = load_topology("full", len(hosts)), random.Random(len(hosts))
    cases = [("stable", size // 2, draw.randrange(len(hosts))) for size in SIZE_CLASSES]
    forms = [f"stable:form={form}" for form in (*FORMS, "halving,chunks=3")]
    cases += [(draw.choice(forms), 1001, root) for root in range(len(hosts))]
    cases += [(spec, draw.choice([1, 1001]), draw.randrange(len(hosts))) for spec in forms]
    for spec, count, root in cases:
        plan = plan_on(hosts, count, 2, Reduce(root), spec, topology)
        require_the_promised_tree(plan, hosts, count)
        if spec != "stable":
            assert check(plan, topology, count).exact  # which also proves the marks


@pytest.mark.parametrize("hosts", LAYOUTS)
def test_a_broadcast_enters_each_host_once(hosts):
    topology, host = load_topology("full", len(hosts)), np.array(hosts)
    for root in {0, len(hosts) // 2, len(hosts) - 1}:
        for count in (1, 1 << 20):
            case = Situation(transport="shm+tcp", hosts=hosts)
            plan = REGISTRY.plan("stable", topology, count, 4, case, Broadcast(root))
            entering, leaving = np.zeros((2, host.max() + 1), np.int64)
            for sent in batches(plan.schedules[0]()):
                crossing = (sent.hi - sent.lo) * (host[sent.src] != host[sent.dst])
                np.add.at(entering, host[sent.dst], crossing)
                np.add.at(leaving, host[sent.src], crossing)
            assert entering.tolist() == [count * (n != hosts[root]) for n in range(len(entering))]
            assert count == 1 or leaving.max() <= count
            if len(set(hosts)) == 1:
                assert len(list(plan.schedules[0]())) == (len(hosts) > 1)
            assert check(plan, topology, count).exact


def test_other_algorithms_do_not_pass_for_stable():
    for algo in ("ring", "oneshot"):
        with pytest.raises(AssertionError):
            require_the_promised_tree(plan_on((0,) * 8, 64, spec=algo), (0,) * 8, 64)


@pytest.mark.parametrize(
    "topo", ["rail:servers=6,gpus=4", "rail:servers=3,gpus=3,placement=random"]
)
def test_a_topologys_servers_stand_for_hosts(topo):
    topology = load_topology(topo)
    hosts = tuple(slot // topology.shape[1] for slot in topology.slots or range(topology.ranks))
    for count in (2, 1 << 12, 1 << 24):
        require_the_promised_tree(REGISTRY.plan("stable", topology, count, 4), hosts, count)


def test_a_worker_plans_for_the_same_hosts_as_the_coordinator():
    topology, target = load_topology("full", 5), Target(hosts=(0, 1, 0, 1, 1))
    planned = make_plan(
        REGISTRY, Request(parse_spec("stable"), topology, 99, "float32", "sum", target)
    )
    parts = Choice.of(planned).unfold(REGISTRY, topology, 4)
    assert "across 2 hosts" in planned.name
    assert compile_for(0, parts).digest == compile_for(0, planned.parts).digest


def test_joins_give_a_chain_or_the_tree():
    def pair(*both):
        return both

    for count in range(1, 70):
        assert reduced(range(count), joins(count, False), pair) == reduce(pair, range(count))
        assert reduced(range(count), joins(count, True), pair) == tree(range(count), pair)


@pytest.mark.parametrize(
    ("step", "mark", "complaint"),
    [
        (1, Mark.PARTIAL, "step 1.* lacks the mark PARTIAL"),
        (0, Mark.PARTIAL, "step 0.* must not have the mark PARTIAL"),
        (0, Mark.UNFINISHED, "step 0.* lacks the mark UNFINISHED"),
        (1, Mark.UNFINISHED, "step 1.* must not have the mark UNFINISHED"),
        (0, Mark.TREE | Mark.UNFINISHED, "mixed the marked additions"),
    ],
)
def test_the_checker_finds_a_false_mark(step, mark, complaint):
    plan = plan_on((0,) * 4, 8, 2, spec="stable:form=doubling")
    steps = list(plan.schedules[0]())
    steps[step] = [move._replace(marks=move.marks ^ mark) for move in steps[step]]
    with pytest.raises(ScheduleError, match=complaint):
        check(replace(plan, schedules=(lambda: steps,)), load_topology("full", 4), 8)


@pytest.mark.parametrize(
    ("form", "dtype", "op", "vectors"),
    [
        ("doubling", "float32", "sum", 2),
        ("doubling", "bfloat16", "max", 2),
        ("doubling", "bfloat16", "sum", 3),
        ("doubling", "float32", "avg", 3),
        ("doubling", "int32", "avg", 2),
        ("halving", "float16", "prod", 1.75),
        ("twoshot", "bfloat16", "sum", 1.5),
    ],
)
def test_wide_partial_sums_count_twice_in_the_traffic_and_the_model(form, dtype, op, vectors):
    """Of the two steps that add on 4 ranks, the second carries partial sums."""
    topology = load_topology("full", 4)
    request = Request(parse_spec(f"stable:form={form}"), topology, 1 << 20, dtype, op)
    planned, size = make_plan(REGISTRY, request), request.count * request.itemsize
    if form == "halving":
        assert "stages of 2x2" in planned.name
    prediction = predict(planned.plan, topology, request.itemsize)
    assert planned.traffic.sent_bytes == prediction.sent_bytes == vectors * size
    assert prediction.seconds == pytest.approx(vectors * size / topology.bandwidth[0], rel=0.1)


def test_a_form_that_has_no_halves_is_refused_with_those_that_have():
    with pytest.raises(Unsupported, match="no reduce-scatter; use form=twoshot or form=halving"):
        plan_on((0,) * 4, 8, kind=REDUCE_SCATTER, spec="stable:form=oneshot")


def test_auto_never_plans_stable():
    def refuse(group, context):
        raise AssertionError("auto planned stable")

    registry = Registry({**REGISTRY.built_in, "stable": refuse})
    assert "stable" in registry.candidates()
    assert registry.plan("auto", load_topology("full", 4), 100, 4).chosen.name != "stable"
