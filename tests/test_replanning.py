"""After a slow link or a late rank, every command plans again where that is faster."""

import itertools
from types import SimpleNamespace

import pytest
from quiet_links import make_up_pair_timings
from real import by_algo, need_fabric, run

import allreduce_bench
from allreduce_bench.bench.cluster.fabric.network import Fabric
from allreduce_bench.bench.faults.wrapper import Injection
from allreduce_bench.bench.measure import pairs
from allreduce_bench.bench.measure.slowness import LinkBaseline, Slowdown
from allreduce_bench.plan import planner
from allreduce_bench.plan.replanning import Basis
from allreduce_bench.topology.load import load_topology

CUBE = "--topo hypercube --sizes 4M --fault slow:link=0-1,factor=4"
LATE = "--ranks 8 --sizes 64M --fault delay:rank=2,time=20ms"
PLUGIN = """
from allreduce_bench import algorithm, planned, ring_allreduce

@algorithm
def sees(group, context):
    if not context.late:
        return planned("nobody is late", ring_allreduce, group)
    (rank, seconds), = context.late.items()
    assert seconds == 0.02
    return context.plan(f"stragglar:late={rank}")
"""


def rows(arb, line):
    done = arb(*line.split(), "--csv", "-")
    assert done.code == 0, done.err
    return by_algo(done)


def test_a_slow_link_costs_no_more_than_a_dead_one(arb):
    line = "sim --algo auto --topo hypercube:dim=4 --sizes 1G --fault slow:link=0-1,factor=4"
    row = rows(arb, line)["auto"]
    assert row["status"] == "recovered"
    assert float(row["bound_us"]) < float(row["time_us"]) < 46_000


@pytest.mark.parametrize(("flag", "status"), [("", "recovered"), ("--no-replan", "ok")])
def test_sim_check_and_topo_choose_the_same_plan(arb, flag, status, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")  # so that the table does not fold the plan's name
    simulated, checked = (
        rows(arb, f"{command} --algo hring {CUBE} {flag}")["hring"] for command in ("sim", "check")
    )
    healthy = rows(arb, "sim --algo hring --topo hypercube --sizes 4M")["hring"]
    assert (simulated["status"], simulated["plan"]) == (status, checked["plan"])
    assert checked["status"] == status
    assert (simulated["plan"] == healthy["plan"]) == bool(flag)
    assert simulated["plan"] in arb(*f"topo --algo hring {CUBE} {flag}".split()).out


def test_a_named_algorithm_stays_and_only_auto_changes_it(arb):
    found = rows(arb, f"sim --algo ring,stragglar,stragglar:late=7,auto {LATE}")
    outcomes = {algo: (row["status"], row["plan"].split()[0]) for algo, row in found.items()}
    assert outcomes == {
        "ring": ("ok", "ring"),
        "stragglar": ("recovered", "stragglar:late=2"),
        "stragglar:late=7": ("ok", "stragglar:late=7"),
        "auto": ("recovered", "stragglar:late=2"),
    }


def test_a_ring_goes_round_a_slow_link_and_does_not_pool_with_one_that_does_not(arb):
    new, old = (rows(arb, f"sim --algo ring {CUBE} {flag}")["ring"] for flag in ("", "--no-replan"))
    assert float(new["time_us"]) == pytest.approx(float(new["healthy_us"]))
    assert float(old["time_us"]) > 3.5 * float(old["healthy_us"])
    assert (new["variant"], old["variant"]) == ("ring replan=yes", "ring")


def test_the_usual_plan_stays_where_no_other_is_faster(arb):
    """On a crossbar, no plan can avoid a slow port."""
    row = rows(arb, "sim --algo ring --sizes 64M --fault slow:link=0-1,factor=4")["ring"]
    assert row["status"] == "ok" and float(row["time_us"]) > 3.5 * float(row["healthy_us"])


def test_a_slow_link_is_simulated_on_more_ranks_than_a_cut(arb):
    line = "sim --algo doubling --topo hypercube --ranks 16K --sizes 1M --fault slow:link=0-1"
    row = rows(arb, line)["doubling"]
    assert row["status"] == "ok" and float(row["time_us"]) > float(row["healthy_us"])


@pytest.mark.parametrize("fault", ["slow:link=0-1", "delay:rank=2"])
def test_a_large_simulation_plans_only_once_and_says_so(arb, fault, monkeypatch):
    bases, plan_on = [], planner._plan_on

    def recording(basis, *arguments):
        bases.append(basis)
        return plan_on(basis, *arguments)

    monkeypatch.setattr(planner, "_plan_on", recording)
    line = f"sim --algo halving --topo hypercube --ranks 4096 --sizes 1M --fault {fault}"
    row = rows(arb, line)["halving"]
    assert (row["status"], bases) == ("ok", [Basis.NOMINAL])
    assert "stops at 2,048 ranks" in row["note"]


def test_a_new_plan_keeps_the_copies_that_the_user_asked_for(arb):
    slow = " ".join(f"--fault slow:link=0-{peer},factor=20" for peer in (1, 2, 4))
    line = f"sim --algo hring:copies=2 --topo hypercube:dim=4 --sizes 4M {slow}"
    new, old = (rows(arb, f"{line} {flag}")["hring:copies=2"] for flag in ("", "--no-replan"))
    assert (new["status"], new["plan"]) == ("ok", old["plan"])


def test_hring_calls_its_trees_for_a_slow_link_a_repair(arb):
    row = rows(arb, "sim --algo hring --ranks 5 --sizes 16M --fault slow:link=0-1")["hring"]
    assert row["status"] == "recovered" and row["plan"].startswith("hring (repair: forest")


def test_a_plugin_sees_which_rank_is_late(arb, tmp_path):
    (tmp_path / "sees.py").write_text(PLUGIN)
    line = f"sim --plugin sees.py --algo sees {LATE}"
    assert "stragglar:late=2" in rows(arb, line)["sees"]["plan"]
    assert "nobody is late" in rows(arb, f"{line} --no-replan")["sees"]["plan"]


def test_configs_and_notebooks_take_no_replan(arb, tmp_path):
    (tmp_path / "kept.toml").write_text("no_replan = true\n")
    assert rows(arb, f"sim --algo ring {CUBE} --config kept.toml")["ring"]["status"] == "ok"
    keys = {"algo": "ring", "topo": "hypercube", "sizes": "1M", "fault": "slow:link=0-1"}
    for function in (allreduce_bench.simulate, allreduce_bench.check):
        assert list(function(**keys).status) == ["recovered"]
        assert list(function(**keys, no_replan=True).status) == ["ok"]


@pytest.mark.slow
def test_a_run_plans_from_the_link_that_it_measured_and_not_from_the_fault(tmp_path):
    def slow_another_link():
        make_up_pair_timings()
        slow, quiet, probes = Fabric.slow, pairs.time_pairs, itertools.count()
        Fabric.slow = lambda fabric, link, factor: slow(fabric, (0, 1), 40)

        def busy_at_first(*arguments, **options):
            """Let the very first probe of the healthy links meet a busy machine."""
            delay = 0.0 if next(probes) else 1.0
            return {pair: time + delay for pair, time in quiet(*arguments, **options).items()}

        pairs.time_pairs = busy_at_first

    need_fabric()
    line = "--algo tree --topo ring --ranks 4 --sizes 64K -n 3 -w 1"
    done = run(f"{line} --fault slow:link=2-3,factor=2,at=1", tmp_path, before=slow_another_link)
    vendor, tree = done.rows
    assert (vendor["status"], vendor["culprit"]) == ("ok", "link 0-1")
    assert (tree["status"], tree["culprit"]) == ("recovered", "link 0-1")
    assert "is 40.0 times slower; planned again" in tree["note"]
    assert float(tree["detect_ms"]) > 0 and float(tree["recover_ms"]) > 0


@pytest.mark.slow
def test_a_run_plans_for_the_rank_that_it_found_late(tmp_path):
    need_fabric()
    line = "--algo stragglar --ranks 4 --sizes 96K --emulate 10mbit -n 3 -w 1"
    row = by_algo(run(f"{line} --fault delay:rank=1,time=200ms,at=1", tmp_path))["stragglar"]
    assert (row["status"], row["culprit"]) == ("recovered", "rank 1")
    assert row["plan"] == "stragglar:late=1"


def test_a_long_case_is_probed_once_when_its_calls_stay_slow():
    slowdown = Slowdown()
    readings = [1.0] * 7 + [0.1] + [1.0] * 20 + [2.0] * 8
    due = [n for n, seconds in enumerate(readings) if slowdown.has_lasted(seconds, 0.1)]
    assert due == [15, 35]


@pytest.mark.parametrize(
    ("waiting", "blamed", "doubtful"),
    [(None, [(0, 1)], []), (0.5, [(0, 1)], []), (9.0, [], [(0, 1)])],
)
def test_a_slow_link_that_a_busy_machine_might_explain_is_named_as_doubtful(
    waiting, blamed, doubtful, monkeypatch
):
    def time_pairs(coordinator, planned, size, samples, injection, excuse):
        """Make link 0-1 ten times slower once there is an injection, less any time excused."""
        return {
            pair: (10.0 if injection and pair == (0, 1) else 1.0) - (waiting if excuse else 0)
            for pair in itertools.chain(*planned)
        }

    monkeypatch.setattr(pairs, "time_pairs", time_pairs)
    setting = SimpleNamespace(processes=[SimpleNamespace(host="one")] * 4)
    topology = load_topology("hypercube:dim=2")
    baseline = LinkBaseline(
        SimpleNamespace(topology=topology, nodes=[0, 1, 2, 3], fabric=None, setting=setting)
    )
    found = baseline.find_slow_links(Injection(), (), object() if waiting else None)
    assert (list(found.slow), baseline.doubtful) == (blamed, doubtful)
