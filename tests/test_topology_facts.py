"""A topology is one builder: plans follow from what it has, and nothing reads its kind."""

import re

import pytest
from conftest import ROOT

from allreduce_bench.topology import builders, routing
from allreduce_bench.topology.load import load_topology
from allreduce_bench.topology.rates import Rate


def pods(launch, uplink: Rate = 10):
    """Three pods of five ranks, under switches that only forward."""
    launch.count(15)
    switches = [f"switch {number}" for number in range(4)]
    return builders.wired("pods", (3, 5), routing.Tree(15, 5), uplink, switches=switches)


def donut(launch):
    """A grid."""
    return builders.wired("donut", (3, 4), routing.Grid((3, 4)), 12.5, grid=True)


def dice(launch):
    """A cube."""
    return builders.wired("dice", (2,) * 4, routing.Cube(4), 12.5, grid=True, cube=True)


def tracks(launch):
    """Servers on rails."""
    router, rates = routing.Rails(2, 4), [200] * 8 + [50] * 8
    return builders.wired("tracks", (2, 4), router, rates, switches=list("abcdef"), rails=True)


def hub(launch):
    """A crossbar."""
    return builders.wired("hub", (8,), routing.Star(8), 12.5, switches=["hub"], crossbar=True)


@pytest.fixture(autouse=True)
def toys():
    for toy in (pods, donut, dice, tracks, hub):
        builders.register(toy)
    yield
    for toy in (pods, donut, dice, tracks, hub):
        del builders.BUILDERS[toy.__name__]


def test_hring_takes_its_levels_from_a_new_topology(arb):
    (row,) = arb("check", "--algo", "hring", "--topo", "pods", "--sizes", "4K", "--csv", "-").rows
    assert (row["status"], row["plan"]) == ("ok", "hring:lanes=1 (levels 5x3)")
    assert load_topology("pods:uplink=5").rated and not load_topology("pods:reduce=5").rated
    assert arb("topo", "pods", "--save", "pods.toml", "--plot", "pods.svg").code == 0
    assert load_topology("pods.toml").levels == (5, 3)


@pytest.mark.parametrize("fault", [(), ("--fault", "kill:rank=1"), ("--fault", "cut:link={}")])
@pytest.mark.parametrize(
    ("toy", "twin"),
    [
        ("donut", "torus:shape=3x4"),
        ("dice", "hypercube:dim=4"),
        ("tracks", "rail"),
        ("hub", "full"),
    ],
)
def test_the_same_facts_give_the_same_plans(toy, twin, fault, arb):
    link = "0-8" if twin == "rail" else "0-1"
    fault = [word.format(link) for word in fault]

    def plans(topo):
        done = arb(
            "sim",
            "--algo",
            "ring,hring,tree,rail",
            "--topo",
            topo,
            "--sizes",
            "4M",
            *fault,
            "--csv",
            "-",
        )
        return [(row["plan"], row["status"], row["time_us"]) for row in done.rows]

    assert plans(toy) == plans(twin) != []


def test_nothing_in_the_package_reads_the_kind():
    reads = re.compile(r"\b(topology|healthy|left)\.kind\b")
    files = (ROOT / "allreduce_bench").rglob("*.py")
    assert [path.name for path in files if reads.search(path.read_text())] == []
