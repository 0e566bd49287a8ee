"""Reduce-scatter and all-gather as schedules: proofs, costs, bounds and repairs."""

import math

import pytest
from conftest import ROOT, THREE
from hypothesis import given
from hypothesis import strategies as st

from allreduce_bench import Group, pipelined, planned, ring_allreduce
from allreduce_bench.collectives import ALLGATHER, REDUCE_SCATTER
from allreduce_bench.model.simulate import simulate
from allreduce_bench.plan.registry import Registry
from allreduce_bench.schedule.checker import check
from allreduce_bench.schedule.halves import as_collective
from allreduce_bench.schedule.traffic import traffic
from allreduce_bench.topology.load import load_topology

REGISTRY = Registry.load([ROOT / "examples/halves.py"])
KINDS = pytest.mark.parametrize("kind", [REDUCE_SCATTER, ALLGATHER], ids=lambda kind: kind.name)
ANYWHERE = ["ring", "halving", "circulant", "twoshot", "hring", "auto", "both_ways"]
PLUGIN = """
from allreduce_bench import add, algorithm, copy, halves, planned, ring_reduce_scatter

def one_step(group):
    yield [add(group.shard(-1), to=group.shift(1))]

@algorithm
def mine(group, context):
    return planned("mine", {}, group)
"""


def proved(algo, topology, block, kind):
    count = block * len(topology.live_ranks)
    plan = REGISTRY.plan(algo, topology, count, 4, None, kind)
    check(plan, topology, count)
    return plan


@KINDS
@pytest.mark.parametrize("algo", ANYWHERE)
@given(ranks=st.integers(1, 13), block=st.sampled_from([0, 1, 2, 7, 1 << 18]))
def test_any_rank_count_is_proved(algo, kind, ranks, block):
    proved(algo, load_topology("full", ranks), block, kind)


@KINDS
@pytest.mark.parametrize(
    ("algo", "topo"),
    [
        *(
            ("hring", topo)
            for topo in ("hypercube:dim=3", "torus:shape=3x4", "rail:servers=3,gpus=2")
        ),
        ("hring:copies=2", "hypercube:dim=4"),
        ("ring", "hypercube:dim=3"),
        *((f"rail:group={g}", f"rail:servers={s},gpus=4") for g in (1, 2, 4) for s in (1, 2, 3)),
        ("rail", "rail:servers=2,gpus=8,intra=100,nic=45"),
        ("rail:group=2,pod=2", "rail:servers=4,gpus=2"),
    ],
)
def test_lanes_need_no_step_to_hand_blocks_over(algo, topo, kind):
    topology = load_topology(topo)
    whole = REGISTRY.plan(algo, topology, topology.ranks << 20, 4)
    for block in (1, 5, 1009, 1 << 20):
        plan = proved(algo, topology, block, kind)
    assert 2 * traffic(plan, topology, 4).steps == traffic(whole, topology, 4).steps


@KINDS
@pytest.mark.parametrize(
    ("algo", "ranks", "steps"),
    [
        *(("ring", p, p - 1) for p in (2, 7)),
        *(("halving", p, int(math.log2(p))) for p in (2, 16)),
        *(("circulant", p, math.ceil(math.log2(p))) for p in (5, 8, 11)),
        ("twoshot", 6, 1),
        ("hring:width=1", 8, 3),
        ("both_ways", 5, 4),
    ],
)
def test_steps_and_bytes_are_the_textbooks(algo, ranks, steps, kind):
    topology = load_topology("full", ranks)
    load = traffic(proved(algo, topology, 1200, kind), topology, 4)
    assert (load.steps, load.sent_bytes) == (steps, 4800 * (ranks - 1))


@KINDS
def test_halving_keeps_blocks_in_order_and_hands_them_over_when_folded(kind):
    assert proved("halving", load_topology("full", 8), 3, kind).layouts[0].at.tolist() == [
        *range(0, 24, 3)
    ]
    six = load_topology("full", 6)
    assert traffic(proved("halving", six, 100, kind), six, 4).steps == 4


@KINDS
def test_a_pipeline_has_halves(kind):
    topology, group = load_topology("full", 3), Group.of(range(3), 3 * 11)
    whole = planned("piped", pipelined(ring_allreduce, 4, 2), group)
    check(as_collective(whole, kind, group.node, 33), topology, 33)


@KINDS
def test_hring_meets_the_bound_of_a_half(kind):
    cube, size = load_topology("hypercube:dim=3,link=1"), 1 << 28
    assert ALLGATHER.bound(cube, size) == pytest.approx(size * 7 / 8 / 3e9)
    seconds = simulate(REGISTRY.plan("hring", cube, size // 4, 4, None, kind), cube, 4)
    assert 1 <= seconds / ALLGATHER.bound(cube, size) < 1.05


@KINDS
@given(st.data())
def test_hring_repairs_any_connected_rest(kind, data):
    topology = load_topology(
        *data.draw(st.sampled_from([("hypercube", 8), ("full", 5), ("full", 3)]))
    )
    pairs = [(a, b) for b in range(topology.ranks) for a in range(b) if topology.has_link(a, b)]
    cuts = data.draw(st.lists(st.sampled_from(pairs), max_size=6))
    left = topology.without(
        data.draw(st.lists(st.integers(0, topology.ranks - 1), max_size=2)), cuts
    )
    if len(left.parts()) == 1:
        proved("hring", left, data.draw(st.sampled_from([1, 100_003])), kind)


@pytest.mark.parametrize(
    ("pattern", "collective", "code", "words"),
    [
        ("halves(one_step)", "reduce_scatter", 1, "missing"),
        ("halves(ring_reduce_scatter, one_step)", "allgather", 1, "with what rank"),
        ("halves(ring_reduce_scatter, owned=lambda g: g.shard(1))", "reduce_scatter", 1, "missing"),
        ("halves(ring_reduce_scatter, owned=lambda g: g)", "allgather", 2, "two owners"),
        ("halves(ring_reduce_scatter).whole", "allgather", 2, "only an allreduce"),
    ],
)
def test_a_plugins_mistakes_are_named(pattern, collective, code, words, arb, tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN.format(pattern))
    done = arb(
        "check", "--plugin", "mine.py", "--algo", "mine", "--ranks", 4, "--collective", collective
    )
    assert done.code == code and words in " ".join((done.out + done.err).split())


def test_rows_round_down_to_blocks_and_have_their_own_busbw(arb):
    line = f"sim --algo ring,rmult --ranks 3 --sizes 1000 {THREE} --op sum,max --csv -"
    rows = {(r["algo"], r["collective"], r["op"]): r for r in arb(*line.split()).rows}
    assert len(rows) == 10 and rows["rmult", "allgather", ""]["status"] == "unsupported"
    for key, size, factor in [
        (("allreduce", "sum"), "1000", 4 / 3),
        (("reduce_scatter", "max"), "996", 2 / 3),
        (("allgather", ""), "996", 2 / 3),
    ]:
        row = rows["ring", *key]
        assert row["bytes"] == size
        assert float(row["busbw_gbs"]) == pytest.approx(factor * float(row["algbw_gbs"]))


def test_auto_takes_only_rows_of_its_collective_with_no_groups(arb):
    for flags in (
        "twoshot",
        "circulant --collective allgather",
        "halving --collective allgather --ranks 8 --groups blocks:size=4",
    ):
        arb(*f"sim --sizes 64K --ranks 4 --out runs --algo {flags}".split())
    arb("report", "runs", "--csv", "all.csv")
    line = "sim --sizes 64K --ranks 4 --algo auto:from=all.csv --csv - --collective"
    assert arb(*line.split(), "allgather").rows[0]["plan"].startswith("circulant")
    assert "--collective reduce_scatter" in arb(*line.split(), "reduce_scatter").err
