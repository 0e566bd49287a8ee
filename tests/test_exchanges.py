"""`swing`, `trivance`, and plans whose ranks round differently."""

import math

import numpy as np
import pytest
from conftest import HALVES_AND_WHOLE
from hypothesis import given
from hypothesis import strategies as st
from real import by_algo, run

from allreduce_bench.errors import Unsupported
from allreduce_bench.plan.plugins import Plugin
from allreduce_bench.plan.registry import Registry
from allreduce_bench.schedule.checker import ScheduleError, check
from allreduce_bench.schedule.traffic import traffic
from allreduce_bench.topology.load import load_topology

REGISTRY = Registry.load()
NAMES = st.sampled_from(["swing", "trivance"])
TORI = st.lists(st.integers(1, 7), min_size=1, max_size=3).filter(lambda s: math.prod(s) < 80)
ROTATING = """
from allreduce_bench import add, algorithm, planned

def pattern(group):
    for distance in (1, 2):
        yield [add(group, to=group.shift(distance))] * {times}

@algorithm{marked}
def {name}(group, context):
    return planned("rotating", pattern, group{given})
"""


def torus(shape):
    return load_topology(f"torus:shape={'x'.join(map(str, shape))}")


def plugin(name="rotating", marked="", given="", times=1):
    return ROTATING.format(name=name, marked=marked, given=given, times=times)


@given(NAMES, st.sampled_from(["latency", "bandwidth"]), TORI, st.sampled_from([1, 50, 100_003]))
def test_both_forms_are_right_on_any_torus(name, form, shape, count):
    plan = REGISTRY.plan(f"{name}:form={form}", topology := torus(shape), count, 4)
    assert check(plan, topology, count) and plan.same_bits == (form == "bandwidth")


@given(NAMES, TORI, st.sampled_from(HALVES_AND_WHOLE))
def test_the_bandwidth_form_sends_no_more_than_a_ring(name, shape, kind):
    ranks = (topology := torus(shape)).ranks
    plan = REGISTRY.plan(f"{name}:form=bandwidth", topology, count := ranks * 60, 1, None, kind)
    assert check(plan, topology, count)
    sent = sum((move.hi - move.lo).sum() for step in plan.schedules[0]() for move in step)
    assert sent == (2 if kind.name == "allreduce" else 1) * (ranks - 1) * count


@pytest.mark.parametrize(
    ("name", "ranks", "peers"),
    [("swing", 32, [[1], [31], [3], [27], [11]]), ("trivance", 27, [[1, 26], [3, 24], [9, 18]])],
)
def test_on_exact_powers_the_peers_are_the_papers_and_get_one_span_each(name, ranks, peers):
    for form, steps in (("latency", len(peers)), ("bandwidth", 2 * len(peers))):
        plan = REGISTRY.plan(f"{name}:form={form}", load_topology("full", ranks), 10 * ranks, 4)
        found = [np.hstack([m.dst[m.src == 0] for m in s]).tolist() for s in plan.schedules[0]()]
        assert found[: len(peers)] == peers and len(found) == steps


@pytest.mark.parametrize(("name", "shape"), [("swing", (8, 8)), ("trivance", (9, 9))])
def test_every_port_of_a_torus_carries_the_same(name, shape):
    plan = REGISTRY.plan(name, topology := torus(shape), 64 * 81 * 4096, 4)
    assert len(set(traffic(plan, topology, 4).link_bytes.tolist())) == 1


@pytest.mark.parametrize(("name", "base"), [("swing", 2), ("trivance", 3)])
def test_past_its_limit_the_bandwidth_form_says_what_would_fit(name, base):
    topology = load_topology("full", 5001)
    with pytest.raises(Unsupported, match=f"a power of {base}, or .*form=latency"):
        REGISTRY.plan(name, topology, 8, 4)
    assert check(REGISTRY.plan(f"{name}:form=latency", topology, 8, 4), topology, 8)


def test_the_form_goes_by_size_unless_the_bits_must_agree():
    def same_bits(spec, count, **how):
        return REGISTRY.plan(spec, torus((4, 4)), count, 4, **how).same_bits

    assert [same_bits("swing", count) for count in (8, 1 << 24)] == [False, True]
    assert same_bits("swing", 8, same_bits=True) and same_bits("auto", 8)
    assert not same_bits("swing:form=latency", 8, same_bits=True)


def test_other_orders_need_the_switch_and_nothing_else_is_waived():
    def prove(**how):
        registry, full = (
            Registry.of((Plugin("p.py", plugin(**how).encode()),)),
            load_topology("full", 4),
        )
        return check(registry.plan("rotating", full, 9, 4), full, 9)

    with pytest.raises(ScheduleError, match=r"different orders.*same_bits=False"):
        prove()
    assert prove(marked="(same_bits=False)") and prove(given=", same_bits=False")
    with pytest.raises(ScheduleError, match="doubled"):
        prove(given=", same_bits=False", times=2)


def test_such_a_plan_runs_validated_and_auto_passes_it_over(tmp_path, arb):
    (tmp_path / "p.py").write_text(plugin(marked="(same_bits=False)"))
    algos = "rotating,swing:form=latency,ring"
    rows = by_algo(
        run(f"--plugin p.py --algo {algos} --ranks 4 --sizes 4K -n 2 --out out", tmp_path)
    )
    assert {row["status"] for row in rows.values()} == {"ok"}
    assert [
        algo for algo, row in rows.items() if "round differently" in row["plan"]
    ] == algos.split(",")[:2]
    line = "sim --plugin p.py --algo auto:from=out --ranks 4 --sizes 4K --csv -"
    assert arb(*line.split()).rows[0]["plan"].startswith("ring")


def test_a_replay_says_so_if_any_of_its_calls_rounds_differently(arb, tmp_path):
    (tmp_path / "calls.txt").write_text("1K\n64M\n")
    line = "sim --algo swing,swing:form=bandwidth --replay calls.txt --csv -"
    assert [row["plan"] for row in arb(*line.split()).rows] == [
        "swing:form=latency + swing:form=bandwidth; ranks may round differently",
        "swing:form=bandwidth",
    ]
