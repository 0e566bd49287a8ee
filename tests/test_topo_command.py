import sys
from pathlib import Path

import pytest
from conftest import ROOT, start

from allreduce_bench.studies.options import load_options
from allreduce_bench.studies.survey import first_cycle, survey


def test_it_prints_links_diameter_and_bound(arb):
    shown = arb("topo", "hypercube:link=1", "--sizes", "12000000")
    assert shown.code == 0
    assert "8 ranks · 12 links · diameter 3" in shown.out
    assert "1, 2, 4" in shown.out and "7.00 ms" in shown.out
    assert shown.out == arb("topo", "--topo", "hypercube:link=1", "--sizes", "12000000").out


def test_it_imports_nothing_heavy(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "allreduce_bench"]
    done = start("topo", "rail", "--algo", "ring", cwd=tmp_path, before=command)
    imported = {line.rpartition("|")[2].strip() for line in done.err.splitlines()}
    assert done.code == 0 and "numpy" in imported
    assert not imported & {"torch", "pandas", "mpi4py", "matplotlib", "networkx"}


def test_a_saved_topology_fits_the_same_algorithms(arb):
    built_in = arb("topo", "rail:intra=50", "--algo", "all", "--save", "mine.toml")
    saved = arb("topo", "mine.toml", "--algo", "all")
    assert built_in.code == saved.code == 0
    assert "rail:group=" in saved.out
    assert built_in.out.splitlines()[1:] == saved.out.splitlines()[1:]


def test_a_large_topology_shows_how_its_switches_are_numbered(arb):
    shown = arb("topo", "dragonfly:placement=random", "--ranks", "160").out
    assert "160  router 0.0" in shown and "199  router 4.7" in shown
    assert "5 groups, with 8 links between each two" in shown and "Placement" in shown


def test_a_partition_is_named(arb):
    shown = arb("topo", "ring", "--ranks", "4", "--fault", "cut:link=0-1,cut:link=2-3")
    assert "split into (0, 3), (1, 2)" in shown.out


@pytest.mark.parametrize(
    ("algo", "lengths"), [("ring", [16]), ("hring:width=4", [16] * 4), ("doubling", [])]
)
def test_rings_are_read_off_the_schedule(algo, lengths):
    (use,) = survey(load_options({"topo": "hypercube:dim=4", "algo": algo, "sizes": "1G"})).uses
    assert [len(first_cycle(ring)) for ring in use.rings] == lengths


@pytest.mark.parametrize(
    "arguments",
    [
        ["hypercube", "--algo", "ring", "--fault", "cut:link=0-1"],
        ["torus:shape=2x3"],
        ["switch:radix=2", "--ranks", "3"],
        ["rail"],
        ["fattree:leaf=2,placement=random", "--ranks", "5"],
        ["dragonfly:p=1,a=2,h=1", "--ranks", "5"],
        ["ring", "--ranks", "1", "--algo", "ring"],
        [ROOT / "configs" / "machines" / "frontier-node.toml"],
    ],
)
def test_it_draws(arb, tmp_path, arguments):
    assert arb("topo", *arguments, "--plot", "net.svg").code == 0
    picture = (tmp_path / "net.svg").read_text()
    assert "diameter" in picture
    assert ("busiest link" in picture) == ("--algo" in arguments)


def test_names_from_a_file_stay_text(arb, tmp_path):
    name = r"[red]$\nosuch$"
    text = f"format = 1\nranks = 2\nswitches = ['{name}']\nlinks = [[0, 2, 1], [1, 2, 1]]"
    (tmp_path / "$a^$.toml").write_text(text)
    assert name in arb("topo", "$a^$.toml", "--plot", "net.png", "--save", "again.toml").out
    assert name in arb("topo", "again.toml").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ring", "--topo", "full"], "one topology at a time"),
        (["--plot", "net.bmp"], ".png, .svg, .pdf"),
        (["hypercube:dim=12", "--plot", "net.png"], "up to 1,500 nodes"),
        (["hypercube:dim=16", "--algo", "ring"], "up to 4,096 ranks"),
        (["ring", "--algo", "collab"], "nvlink"),
        (["--save", "/dev/null/net.toml"], "/dev/null is not a folder"),
    ],
)
def test_bad_requests_are_refused(arb, arguments, message):
    refused = arb("topo", *arguments)
    assert refused.code == 2 and message in refused.err


def said(arb, *arguments):
    done = arb("topo", *arguments)
    assert done.code == 0, done.err
    return " ".join(done.out.split())


def test_it_names_the_bottleneck_and_what_an_upgrade_gains(arb):
    mixed = said(arb, ROOT / "configs/networks/mixed.toml", "--plot", "mixed.svg")
    assert "1 at 10, 1 at 5." in mixed
    assert "Bottleneck: links 3-4 (25 GB/s), 0-7 (10 GB/s), 1-5 (5 GB/s)." in mixed
    assert "Doubling link 3-4 would allow 65.0 GB/s of algbw (+62.5%)." in mixed
    assert "all 3 of these links would allow 80.0 GB/s" in mixed and "is the optimum" in mixed
    assert Path("mixed.svg").read_text().count("#ffe873") == 3 + 1  # the legend has one too


def test_equally_tight_bottlenecks_are_all_named(arb):
    Path("line.toml").write_text("format = 1\nranks = 4\nlinks = [[0,1,5], [1,2,9], [2,3,5]]\n")
    line = said(arb, "line.toml")
    assert "links 0-1 (5 GB/s), 2-3 (5 GB/s). Doubling link 0-1 would gain nothing" in line
    assert "both of these links would allow 9.00 GB/s" in line


def test_it_says_optimum_only_where_trees_reach_the_bound(arb):
    dgx = said(arb, ROOT / "configs/machines/dgx1-v100.toml")
    assert "The best mix of trees reaches 102 GB/s; the optimum is between" in dgx
    assert "The bound may be loose" in said(arb, "fattree", "--ranks", 128)


def test_each_collective_has_its_own_bound_and_bottleneck(arb):
    tapered = ("fattree:leaf=4,taper=4,link=1", "--ranks", "8", "--sizes", "1G", "--collective")
    out = said(arb, *tapered, "alltoall", "--algo", "oneshot")
    assert "any all-to-all can do" in out and "1G 2.15 s" in out  # 16 blocks share one uplink
    assert "Bottleneck: links 8-10 (1 GB/s), 9-10 (1 GB/s)." in out and "(+100.0%)" in out
    assert "1G 4.29 s" in said(arb, *tapered, "sendrecv", "--distance", "half")
    assert "1G 1.07 s" in said(arb, *tapered, "reduce", "--root", "5")
    assert "A barrier moves no data" in said(arb, *tapered, "barrier")
