"""One planner: every command proves a plugin, and asks only what the case needs."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT
from hypothesis import assume, given
from hypothesis import strategies as st
from real import by_algo, need_mpi, run

from allreduce_bench.bench.backends.registry import BACKENDS
from allreduce_bench.errors import Unsupported
from allreduce_bench.plan.planner import Request, Target, WrongPlan, make_plan
from allreduce_bench.plan.program import Choice, Network, compile_for
from allreduce_bench.plan.registry import Registry
from allreduce_bench.runtime import codec
from allreduce_bench.schedule import checker, lowering
from allreduce_bench.specs import parse_spec
from allreduce_bench.topology.load import load_topology

WRONG = ROOT / "tests/data/wrong_plugins.py"
LENIENT = """
import random
from allreduce_bench import Plan, Unsupported, add, algorithm, nested, parallel
from allreduce_bench import ring_allgather, ring_allreduce, ring_reduce_scatter

@algorithm
def spread(group, context):
    "Each rank adds in its own order; on other than 2^k ranks, some inputs come twice."
    for step in range((len(group) - 1).bit_length()):
        yield [add(group, to=group.shift(1 << step))]

@algorithm
def twice(group, context):
    return Plan("twice", context.plan("ring").schedules * 2)

@algorithm
def lane_each(group, context):
    yield [add(group, to=group.shift(d))._replace(lane=d) for d in range(1, len(group))]

ORDER = random.sample(range(3), 3)

@algorithm
def drawn(group, context):
    return ring_allreduce(group.reorder(ORDER))

@algorithm
def refuses_late(group, context):
    yield [add(group, to=group.shift(1))]
    raise Unsupported("needs an even rank count")

@algorithm
def lanes_inside(group, context):
    return nested(2, ring_reduce_scatter, parallel([ring_allreduce] * 2), ring_allgather)(group)
"""
REGISTRY = Registry.load()


@pytest.fixture
def lenient(tmp_path):
    (path := tmp_path / "lenient.py").write_text(LENIENT)
    return path


def test_sim_never_ranks_a_wrong_plugin(arb):
    line = (
        "sim",
        "--plugin",
        WRONG,
        "--algo",
        "ring,forgets_to_gather",
        "--ranks",
        8,
        "--sizes",
        "64M",
    )
    done = arb(*line, "--csv", "-")
    ring, wrong = done.rows
    assert (done.code, ring["status"], wrong["status"], wrong["time_us"]) == (1, "ok", "wrong", "")
    assert "missing" in wrong["note"] and "best" not in arb(*line).out
    curve = arb(*line, "--fault", "kill:rank=random", "--trials", 2, "--csv", "-")
    assert curve.code == 1 and [row["status"] for row in curve.rows[1::2]] == ["wrong"] * 2


def test_auto_and_topo_do_not_trust_a_wrong_plugin(arb):
    Path("old.csv").write_text("algo,ranks,bytes,status,time_us\nforgets_to_gather,8,64,ok,1\n")
    done = arb("sim", "--plugin", WRONG, "--algo", "auto:from=old.csv", "--sizes", 64, "--csv", "-")
    assert (done.code, done.rows[0]["status"]) == (1, "wrong")
    assert (
        "forgets_to_gather is wrong"
        in arb("topo", "--plugin", WRONG, "--algo", "ring,forgets_to_gather").out
    )


@pytest.mark.parametrize("proved", [True, False])
def test_no_earlier_case_supplies_the_answer(proved, tmp_path):
    def past_the_limits():
        checker.MAX_TRANSFERS = 1 << 26 if proved else 0

    line = "--algo switch,reduces_nothing --topo switch --ranks 4 --sizes 64K -n 2 -d int32,float32"
    done = run(f"--plugin {WRONG} {line} --no-emulate", tmp_path, before=past_the_limits)
    assert done.code == 1 and [row["status"] for row in done.rows] == ["ok", "ok", "wrong"] * 2
    for row in done.rows[2::3]:
        assert ("before it had received" if proved else "wrong on 4 of 4 ranks") in row["note"]
        assert ("unproved" in row["note"]) != proved


@pytest.mark.parametrize(
    ("algo", "ranks", "dtype", "op", "backend", "flaw"),
    [
        ("spread", 4, "int32", "sum", "gloo", None),
        ("spread", 4, "int8", "avg", "mpi", None),
        ("spread", 4, "float32", "sum", "gloo", "different orders"),
        ("spread", 5, "float32", "max", "gloo", None),
        ("spread", 5, "int32", "sum", "gloo", "doubled"),
        ("twice", 4, "float32", "sum", "gloo", None),
        ("lanes_inside", 4, "float32", "sum", None, "overlap"),
        ("lanes_inside", 4, "float32", "sum", "nccl", None),
    ],
)
def test_a_proof_asks_only_what_the_case_needs(algo, ranks, dtype, op, backend, flaw, lenient):
    traits = BACKENDS[backend].traits() if backend in BACKENDS else None
    target, topology = Target(traits, "p2p"), load_topology("full", ranks)
    request = Request(parse_spec(algo), topology, 100, dtype, op, target)
    if flaw is None:
        assert not make_plan(Registry.load([lenient]), request).unproved
    else:
        with pytest.raises(WrongPlan, match=flaw):
            make_plan(Registry.load([lenient]), request)


def test_fingerprints_allow_other_orders_and_leave_repeats_unproved(lenient, monkeypatch, arb):
    monkeypatch.setattr(checker, "MOST_EXACT_TRANSFERS", 0)
    line = ("sim", "--plugin", lenient, "--algo", "spread", "--sizes", 64, "--csv", "-")
    done = arb(*line, "--ranks", "4,5", "-d", "int32", "-o", "sum,max")
    assert [(row["status"], "unproved" in row["note"]) for row in done.rows] == [
        ("ok", False),
        ("ok", False),
        ("wrong", False),
        ("ok", True),
    ]


def test_check_proves_for_the_type_and_operator_and_for_any_backend(lenient, arb):
    line = ("check", "--plugin", lenient, "--ranks", 5, "--algo")
    assert [arb(*line, "spread", *op).code for op in ([], ["--op", "min"])] == [1, 0]
    assert "share link" in arb(*line, "twice").out


def test_plugins_whose_results_are_right_stay_ok(lenient, tmp_path):
    done = run(f"--plugin {lenient} --algo spread,twice --ranks 3 -o max --sizes 4K -n 2", tmp_path)
    assert [row["status"] for row in done.rows] == ["ok"] * 3, done.err


def test_a_race_is_left_to_validation_and_the_row_says_so(lenient, tmp_path):
    line = f"--plugin {lenient} --algo lane_each,lanes_inside --ranks 4 --transport shm"
    _, harmless, broken = run(f"{line} -d int32 --sizes 4K -n 2", tmp_path).rows
    assert (harmless["status"], broken["status"]) == ("ok", "wrong")
    assert all(re.search("unproved: lanes . and . overlap", r["note"]) for r in (harmless, broken))


def test_a_late_refusal_costs_one_row_and_a_draw_at_import_none(lenient, tmp_path):
    line = f"--plugin {lenient} --algo refuses_late,drawn --ranks 3 --sizes 4K -n 1"
    done = run(line, tmp_path)
    assert [row["status"] for row in done.rows] == ["ok", "unsupported", "ok"], done.err
    assert done.rows[1]["note"] == "needs an even rank count"


def test_a_signal_is_not_blamed_on_the_plugin_that_it_interrupts(tmp_path):
    (tmp_path / "stopped.py").write_text(
        "import signal\nfrom allreduce_bench import *\n@algorithm\n"
        "def stopped(group, context):\n    signal.raise_signal(signal.SIGTERM)\n"
    )
    done = run("--plugin stopped.py --algo stopped --sizes 8", tmp_path)
    assert (done.code, done.err) == (143, "arb: stopped by SIGTERM\n")


def test_what_a_plugin_prints_goes_to_stderr(arb, tmp_path):
    Path("loud.py").write_text(
        "import sys\nfrom allreduce_bench import *\nprint('loading')\n@algorithm\n"
        "def loud(group, context):\n"
        "    for step in ring_allreduce(group):\n"
        "        sys.stdout.write('a step\\n')\n        yield step\n"
    )
    line = "--plugin loud.py --algo loud,ring --ranks 2 --sizes 8"
    outcomes = [arb(command, *line.split(), "--csv", "-") for command in ("sim", "check")]
    for done in [*outcomes, run(f"{line} -n 1", tmp_path)]:
        assert {row["status"] for row in done.rows} == {"ok"} and done.out.startswith("format,")
        assert "loading" in done.err and "a step" in done.err


def test_a_plugin_that_differs_between_ranks_fails_and_does_not_hang(tmp_path):
    (tmp_path / "moody.py").write_text(
        "import os\nfrom allreduce_bench import *\n@algorithm\n"
        "def moody(group, context):\n"
        f"    return ring_allreduce(group if os.getppid() == {os.getpid()} else group[::-1])\n"
    )
    done = run("--plugin moody.py --algo moody,ring --ranks 3 --sizes 64 -n 1", tmp_path)
    assert [row["status"] for row in done.rows] == ["ok", "failed", "ok"]
    assert done.code == 1 and "the same steps each time" in done.rows[1]["note"]


def test_a_plugin_that_is_edited_during_a_run_changes_nothing(tmp_path):
    need_mpi()
    (tmp_path / "fickle.py").write_text(
        "from allreduce_bench import *\nopen(__file__, 'w').write('gone')\n@algorithm\n"
        "def fickle(group, context):\n    return ring_allreduce(group)\n"
    )
    line = "--plugin fickle.py --algo fickle --backend mpi --ranks 2 --sizes 8 -n 1"
    assert by_algo(run(line, tmp_path))["fickle"]["status"] == "ok"


def test_a_proof_that_is_too_large_is_refused_from_its_first_steps(arb, monkeypatch):
    batches, seen = checker.batches, []
    monkeypatch.setattr(
        checker, "batches", lambda s: (seen.append(len(b.src)) or b for b in batches(s))
    )
    done = arb("check", "--algo", "ring", "--ranks", 8192)
    assert done.code == 2 and "a proof is limited" in done.err
    assert 0 < sum(seen) < checker.MAX_TRANSFERS / 20


@given(
    algo=st.sampled_from([*REGISTRY.candidates(), "auto"]),
    topo=st.sampled_from(["full", "ring", "switch:radix=2", "torus", "nvlink:latency=5us"]),
    ranks=st.integers(3, 7),
    count=st.sampled_from([0, 1, 5, 1000, 40_001]),
    transport=st.sampled_from(["p2p", "shm"]),
    dead=st.sets(st.just(1)),
)
def test_a_rank_compiles_its_part_of_what_was_planned(algo, topo, ranks, count, transport, dead):
    topology = load_topology(topo, ranks).without(dead)
    target = Target(BACKENDS["gloo"].traits(), transport, hosts=(0,) * 8)
    try:
        planned = make_plan(
            REGISTRY, Request(parse_spec(algo), topology, count, "int32", "sum", target)
        )
    except Unsupported:
        assume(False)
    sent = Choice.of(planned), Network.of(target.costed(topology, "int32"), scaled=False)
    choice, network = codec.decode(codec.encode(sent))
    parts = choice.unfold(REGISTRY, network.unfold(), 4)
    tables = [lowering.split(part.plan.schedules[0](), topology.nodes) for part in planned.parts]
    for node in range(topology.nodes):
        compiled = compile_for(node, parts)
        assert compiled.digest == compile_for(-1, planned.parts).digest
        assert all(
            np.array_equal(p.table, t[node])
            for p, t in zip(compiled.copies[0], tables, strict=True)
        )


def test_the_limit_on_transfers_is_each_ranks_own(tmp_path):
    def lower_it():
        lowering.MAX_OWN_TRANSFERS = 12

    done = run("--algo ring,tree:chunks=50 --ranks 4 --sizes 4K -n 1", tmp_path, before=lower_it)
    assert [row["status"] for row in done.rows] == ["ok", "ok", "unsupported"]
    assert "more than 12 transfers" in done.rows[2]["note"]


def test_where_the_model_cannot_choose_the_last_plan_with_the_same_bits_is_taken():
    from allreduce_bench import Context, Plan
    from allreduce_bench.collectives import ALLGATHER

    plans = [Plan(name, (), same_bits=name != "other bits") for name in ("a", "b", "other bits")]
    context = Context(load_topology("full", 2), 4, collective=ALLGATHER, same_bits=True)
    assert context.fastest(*plans).name == "b"
