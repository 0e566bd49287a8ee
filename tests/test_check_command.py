"""`arb check`, `arb list` and plugins, as a user meets them."""

import re
import sys

import pytest
from conftest import ROOT, start

import allreduce_bench
from allreduce_bench.bench.faults.spec import FAULTS
from allreduce_bench.plan import plugins
from allreduce_bench.plan.registry import Registry
from allreduce_bench.topology.load import BUILDERS

EXAMPLE = ROOT / "examples/two_rings.py"
HEAD = "from allreduce_bench import *\n@algorithm\n"


@pytest.fixture
def check_plugin(arb, tmp_path):
    def run(source, *flags, algo="mine"):
        (tmp_path / "mine.py").write_bytes(source.encode())
        return arb("check", "--plugin", "mine.py", "--algo", algo, "--ranks", 4, *flags)

    return run


def test_check_prints_steps_traffic_and_distance_from_the_bound(arb):
    done = arb("check", "--algo", "hring,ring", "--topo", "hypercube")
    lines = [line.split() for line in done.out.splitlines()]
    assert done.code == 0
    assert ["hring", "4M", "8", "384", "1.75", "0.583", "1.00×", "proved"] in lines
    assert ["ring", "4M", "14", "112", "1.75", "1.75", "3.00×", "proved"] in lines
    assert "element counts of 0, 1, 7, 9, 127, 129, 1009" in done.out


def test_check_says_when_it_uses_fingerprints(arb):
    done = arb("check", "--algo", "halving", "--ranks", 1024, "--sizes", "4M")
    assert done.code == 0 and "proved*" in done.out and "random fingerprints" in done.out


def test_a_misfit_is_a_row_under_all_and_exit_2_alone(arb):
    done = arb("check", "--ranks", 3, "--sizes", "0,1K", "--csv", "-")
    assert done.code == 0
    assert {row["algo"] for row in done.rows if row["status"] != "ok"} == {
        "rail",
        "switch",
        "collab",
    }
    for algo, fix in (("rail", "--topo rail"), ("vendor", "arb run")):
        done = arb("check", "--algo", algo)
        assert (done.code, done.out) == (2, "") and fix in done.err


def test_check_proves_a_repair_and_fails_a_partition(arb):
    cube = ["check", "--algo", "hring", "--topo", "hypercube", "--sizes", "64K"]
    (row,) = arb(*cube, "--fault", "cut:link=0-1", "--fault", "kill:rank=6", "--csv", "-").rows
    assert (row["status"], row["survivors"]) == ("recovered", "7") and "repair" in row["plan"]
    done = arb(*cube, "--fault", "cut:link=0-1,cut:link=0-2,cut:link=0-4")
    assert done.code == 1 and "2 parts, {0} and" in done.out


def test_the_survival_curve_of_a_ring(arb):
    """A ring of links survives any one cut, and never two."""
    flags = ["--topo", "ring", "--ranks", 5, "--sizes", "1M", "--trials", 3]
    flags += ["--algo", "hring", "--fault", "cut:link=random,count=0..2"]
    done = arb("check", *flags, "--csv", "-")
    assert done.code == 0
    assert [(row["faults"], row["survival"]) for row in done.rows] == [
        ("0", "1"),
        ("1", "1"),
        ("2", "0"),
    ]
    assert float(done.rows[0]["median_slowdown"]) == 1 < float(done.rows[1]["median_slowdown"])
    assert "3/3" in arb("check", *flags).out


def test_list_shows_everything_with_its_parameters(arb):
    done = arb("list", "--plugin", EXAMPLE)
    names = {line.split()[0] for line in done.out.splitlines() if line.strip()}
    assert {*Registry.load().algorithms, *BUILDERS, *FAULTS, "two_rings"} <= names
    for parameter in ("copies=1", "mode=block|burst", "latency=1us", "time=20ms"):
        assert parameter in done.out


def test_list_and_check_import_no_heavy_library(tmp_path):
    script = (
        "import sys, allreduce_bench; assert 'numpy' not in sys.modules\n"
        "from allreduce_bench.cli import invoke\n"
        "assert not invoke(['list'])\n"
        "assert not invoke(['check', '--algo', 'hring,auto', '--sizes', '8'])\n"
        "assert not {'torch', 'pandas', 'mpi4py', 'matplotlib'} & set(sys.modules)"
    )
    done = start(script, cwd=tmp_path, before=[sys.executable, "-c"])
    assert done.code == 0, done.err


def test_the_manual_shows_the_example_and_the_whole_plugin_surface(arb):
    manual = (ROOT / "docs/writing-algorithms.md").read_text()
    assert EXAMPLE.read_text() in manual
    for name in allreduce_bench.__all__:
        assert getattr(allreduce_bench, name) and re.search(f"`@?{name}", manual)
    done = arb("check", "--plugin", EXAMPLE, "--algo", "two_rings", "--topo", "ring")
    assert done.code == 0 and "1.00×  proved" in done.out


def test_a_plan_names_the_plugin_by_its_content(check_plugin):
    source = HEAD + "def mine(group, context, k: int = 1):\n    return ring_allreduce(group)\n"
    plans = [
        check_plugin(text, "--csv", "-", algo="mine:k=3").rows[0]["plan"]
        for text in (source, source, "\ufeff" + source.replace("\n", "\r\n"))
    ]
    assert plans[0] == plans[1] != plans[2] and plans[0].startswith("mine:k=3 (plugin ")


def test_a_plugin_that_is_wrong_only_from_16_bytes_up(check_plugin):
    source = HEAD + (
        "def mine(group, context):\n"
        "    pattern = ring_allreduce if context.size(group) < 16 else ring_reduce_scatter\n"
        "    return pattern(group)\n"
    )
    done = check_plugin(source, "--sizes", "8..32", "--csv", "-")
    assert done.code == 1 and [row["status"] for row in done.rows] == ["ok", "wrong", "wrong"]


def test_the_default_sizes_catch_a_plugin_that_needs_even_shards(check_plugin):
    source = HEAD + (
        "def mine(group, context):\n"
        "    return ring_allreduce(Group.of(group.node, group.count // 4 * 4))\n"
    )
    done = check_plugin(source)
    assert done.code == 1 and "mine is wrong at 4 bytes: rank 0 ends" in done.out


@pytest.mark.parametrize(
    "body, message",
    [
        ("def mine(group, context:\n", "line 3: SyntaxError"),
        ("def mine(g, c):\n    pass\nimport nowhere\n", "line 5: ModuleNotFoundError"),
        ("def mine(g, c):\n    yield []\n    yield [1 / 0]\n", "line 5: ZeroDivisionError"),
        ("def mine(g, c):\n    yield [add(g, to=g[:3])]\n", "line 4: ValueError"),
        ("def mine(g, c):\n    raise SystemExit(0)\n", "line 4: SystemExit"),
        ("def mine(g, c):\n    pass\n", "line 2: it returned NoneType"),
        ("def mine(g):\n    pass\n", "line 2: mine must take (group, context)"),
        ("def mine(g, c):\n    yield ['send']\n", "step 0 holds str"),
        ("def mine(g, c):\n    yield add(g, to=g.on(4))\n", "names node 4; use 0 to 3"),
        ("def mine(g, c):\n    yield add(g.part(2, 2), to=g)\n", "which is not a span"),
        ("def mine(g, c):\n    yield add(g.part(0.5, 2), to=g)\n", "whole numbers"),
        ("def mine(g, c):\n    while True:\n        yield []\n", "does it end?"),
        ("def auto(g, c):\n    pass\n", "the name 'auto' is reserved"),
    ],
)
def test_a_mistake_in_a_plugin_is_one_line_with_its_place(check_plugin, monkeypatch, body, message):
    monkeypatch.setattr(plugins, "MAX_STEPS", 100)
    done = check_plugin(HEAD + body)
    assert done.code == 2 and done.err.startswith("arb: mine.py") and message in done.err
    assert done.err.count("\n") == 1


def test_a_plugin_can_be_missing_or_empty_or_refuse(arb, check_plugin):
    assert "is not a file" in arb("list", "--plugin", "nowhere.py").err
    assert "@algorithm" in check_plugin("def mine(group, context):\n    pass\n").err
    source = HEAD + "def mine(g, c):\n    raise Unsupported('[b]use 5 ranks')\n    yield\n"
    done = check_plugin(source, algo="mine,ring")
    assert done.code == 0 and "mine is unsupported: [b]use 5 ranks" in done.out
