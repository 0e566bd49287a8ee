"""`auto`: the choice by the model, and by measured results."""

from pathlib import Path

import pytest
from real import need_open_mpi

from allreduce_bench.bench.backends.registry import BACKENDS
from allreduce_bench.elements import ITEMSIZE
from allreduce_bench.plan.planner import Request, Target, make_plan
from allreduce_bench.plan.registry import Registry
from allreduce_bench.specs import parse_spec
from allreduce_bench.topology.load import load_topology

RESULTS = """\
source,transport,ranks,algo,bytes,status,time_us
measured,p2p,4,vendor,1024,ok,1
measured,p2p,4,oneshot,1024,wrong,2
measured,p2p,8,tree,1024,ok,3
measured,p2p,4,rmult:radix=2,1024,ok,10
measured,p2p,4,ring,1024,ok,30
measured,p2p,4,rmult:radix=2,1048576,ok,900
measured,p2p,4,ring,1048576,ok,500
measured,shm,4,twoshot,1048576,ok,100
"""


def plans(arb, algo, *flags):
    done = arb("sim", "--algo", algo, "--csv", "-", *flags)
    assert done.code == 0, done.err
    return [row["plan"] for row in done.rows]


@pytest.mark.parametrize("topo", ["full", "hypercube", "switch", "rail", "nvlink"])
def test_the_model_s_choice_is_the_fastest_of_all(arb, topo):
    rows = arb("sim", "--algo", "all,auto", "--topo", topo, "--sizes", "8,4M", "--csv", "-").rows
    rows = [row for row in rows if row["algo"] != "stable"]  # which is no candidate of auto's
    for size in ("8", "4194304"):
        *others, auto = (row for row in rows if row["bytes"] == size and row["time_us"])
        assert float(auto["time_us"]) <= min(float(row["time_us"]) for row in others) * 1.000001
        assert auto["plan"].removesuffix(" (by the model)") in {row["plan"] for row in others}


def test_the_model_does_not_trust_a_plugin(arb):
    Path("idle.py").write_text(
        "from allreduce_bench import algorithm\n@algorithm\ndef idle(group, context): return []\n"
    )
    assert "idle" not in plans(arb, "auto", "--plugin", "idle.py", "--sizes", "8")[0]


@pytest.mark.parametrize("text", [RESULTS, "\ufeffMy runs\r\n" + RESULTS.replace(",", ";")])
def test_results_give_the_best_correct_row_at_the_nearest_size(arb, text):
    Path("results.csv").write_text(text, encoding="utf-8")
    found = plans(arb, "auto:from=.,transport=p2p", "--ranks", "4", "--sizes", "16K,64K")
    assert found == ["rmult:factors=2x2 (best measured at 1K)", "ring (best measured at 1M)"]


def test_a_run_picks_the_rows_of_its_own_setting(arb):
    need_open_mpi()
    Path("runs.csv").write_text(RESULTS)
    for transport in ("shm", "p2p"):
        target = Target(BACKENDS["mpi"].traits(), transport)
        spec, topology = parse_spec("auto:from=runs.csv"), load_topology("full", 4)
        planned = make_plan(
            Registry.load(), Request(spec, topology, 1 << 18, "float32", "sum", target)
        )
        assert (planned.name == "twoshot (best measured at 1M)") == (transport == "shm")


@pytest.mark.parametrize(
    ("algo", "message"),
    [
        ("auto:from=runs.csv", "rank counts there: 4, 8"),
        ("auto:from=missing", "missing does not exist"),
        ("auto:transport=shm", "add from=PATH"),
    ],
)
def test_results_that_cannot_decide_are_refused(arb, algo, message):
    Path("runs.csv").write_text(RESULTS)
    done = arb("sim", "--algo", algo, "--ranks", "5")
    assert done.code == 2 and message in done.err


@pytest.mark.parametrize(
    ("transport", "dtype", "size", "steps"),
    [
        ("p2p", "float32", 2 << 10, 1),
        ("p2p", "float32", 4 << 10, 2),  # halves stay within Open MPI's eager limit
        ("p2p", "float32", 8 << 10, 1),
        ("p2p", "float32", 4 << 20, 2),  # and no pipeline: one core copies and adds
        ("shm", "float32", 128 << 10, 1),
        ("shm", "float16", 128 << 10, 2),  # each rank converts only half
    ],
)
def test_on_one_host_it_knows_what_the_transport_costs(transport, dtype, size, steps):
    need_open_mpi()
    target, count = (
        Target(BACKENDS["mpi"].traits(), transport, hosts=(0, 0)),
        size // ITEMSIZE[dtype],
    )
    request = Request(parse_spec("auto"), load_topology("full", 2), count, dtype, "sum", target)
    assert make_plan(Registry.load(), request).traffic.steps == steps
