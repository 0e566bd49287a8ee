from collections import Counter
from dataclasses import astuple, replace

import numpy as np
import pytest
from conftest import ROOT
from test_cycles import assert_cube, assert_disjoint_rings, links_of
from test_routes import SMALL, all_pairs, assert_sound_routes, loads

from allreduce_bench.errors import InputError
from allreduce_bench.topology.custom import custom_topology
from allreduce_bench.topology.load import load_topology
from allreduce_bench.topology.search import find_cube, find_cycles
from allreduce_bench.topology.spread import Spread
from allreduce_bench.topology.toml_file import write_toml

MACHINES = sorted((ROOT / "configs" / "machines").glob("*.toml"))


@pytest.fixture
def load(tmp_path):
    def from_text(text, name="net.toml", suffix="", **launch):
        (tmp_path / name).write_bytes(text.encode())
        return load_topology(f"{tmp_path / name}{suffix}", **launch)

    return from_text


def assert_same(one, other):
    for field in ("kind", "shape", "ranks", "helpers", "nodes", "labels", "notes", "slots"):
        assert getattr(one, field) == getattr(other, field)
    assert astuple(one.costs) == pytest.approx(astuple(other.costs))
    assert (one.links == other.links).all()
    assert one.bandwidth == pytest.approx(other.bandwidth)
    pairs = all_pairs(one.nodes)
    assert (one.next_hop(*pairs) == other.next_hop(*pairs)).all()


@pytest.mark.parametrize(("spec", "ranks"), SMALL)
def test_a_saved_topology_loads_back_with_its_routes(load, spec, ranks):
    topology = load_topology(spec + (",hop=70ns" if ":" in spec else ":reduce=3"), ranks)
    assert_same(load(write_toml(topology)), topology)


def test_a_saved_launch_keeps_its_hosts(load):
    assert load(write_toml(load_topology("full", 6, [3, 3]))).shape == (2, 3)


def test_edited_rates_keep_the_structure_and_edited_links_need_it_removed(load):
    cube = load_topology("hypercube")
    text = write_toml(cube)
    edited = load(text.replace("[0, 1, 12.5]", "[1, 0, 2.5]"))
    assert_same(edited, cube.slowed((0, 1), 5))
    assert (edited.name, edited.rated, edited.file.name) == ("net.toml", True, "net.toml")
    text = text.replace("[0, 1, 12.5],", "")
    with pytest.raises(InputError, match=r"link 0-1 is missing.*remove the `layout` line"):
        load(text)
    assert len(load(text.replace("\nlayout", "\n# layout")).path(0, 1)) == 4


def test_removing_the_layout_keeps_helpers_and_switches(load):
    text = write_toml(load_topology("nvlink:gpus=4")).replace("\nlayout", "\n# layout")
    topology = load(text)
    assert (topology.kind, topology.helpers, topology.path(0, 3)) == ("file", (4,), [0, 5, 3])


def test_costs_and_ranks_come_from_the_file_or_the_command_line(load):
    text = '\ufeff# mine\r\nFormat = 1\r\nlayout = "ring:hop=3s,latency=1s"\r\nlatency = "2s"\r\n'
    topology = load(text, suffix=":overhead=4s", ranks=5)
    assert (topology.ranks, topology.name, topology.rated) == (5, "net.toml:overhead=4s", False)
    assert (topology.costs.latency, topology.costs.overhead, topology.costs.hop_delay) == (2, 4, 3)
    with pytest.raises(InputError, match="has 4 ranks, but 5"):
        load(text + "ranks = 4", ranks=5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("ranks = 2", "lacks `format = 1`"),
        ("format = 2", "format 1, not 2"),
        ("format = 1\nranks =", "line 2|end of document"),
        ("format = 1\nrank = 2", "did you mean ranks"),
        ("format = 1\nranks = 2.5", "whole number"),
        ("format = 1\nranks = 2", "both `ranks` and `links`"),
        ("format = 1\nranks = 2\nlinks = [[0, 1]]", "entry 1 .* as \\[0, 1, 12.5\\]"),
        ("format = 1\nranks = 2\nlinks = [[0, 2, 1]]", "from 0 to 1"),
        ("format = 1\nranks = 2\nlinks = [[1, 1, 1]]", "to itself"),
        ("format = 1\nranks = 2\nlinks = [[0, 1, -1]]", "not a rate"),
        ("format = 1\nranks = 2\nlinks = [[0, 1, 1], [1, 0, 2]]", "entry 2 .* twice"),
        ("format = 1\nranks = 2\nlinks = [[0, 'tor', 1]]", "unknown helper or switch 'tor'"),
        ("format = 1\nranks = 3\nlinks = [[0, 1, 1]]", "from rank 0 to rank 2"),
        ("format = 1\nranks = 9000\nlinks = []", "above the limits"),
        ("format = 1\nlayout = 'ring'\nranks = 2\nslots = [1, 1]", "each number from 0 to 1"),
        ("format = 1\nlayout = 'ring'\nslots = 'random'", "slots must list"),
        ("format = 1\nlayout = 'ring'\nseed = 3", "goes with placement=random"),
        ("format = 1\nlayout = 'ring'\nlatency = 1", "give a unit"),
        ("format = 1\nlayout = 'ring'\nhelpers = ['cpu']", "other helpers"),
    ],
)
def test_bad_toml_names_file_and_cause(load, text, message):
    with pytest.raises(InputError, match=f"net.toml: .*({message})"):
        load(text)


@pytest.mark.parametrize("seed", range(4))
def test_a_renumbered_cube_has_its_cube_rings_and_fair_routes(load, seed):
    random = np.random.default_rng(seed)
    links = random.permutation(random.permutation(16)[load_topology("hypercube", 16).links])
    topology = load(f"format = 1\nranks = 16\nlinks = {[[*ab, 1] for ab in links.tolist()]}")
    assert_cube(topology, find_cube(topology))
    cycles = find_cycles(topology)
    assert len(cycles) == 2
    assert_disjoint_rings(topology, cycles)
    assert_sound_routes(topology)
    assert_sound_routes(topology.without([seed], links[:5]))
    load_on = loads(topology, *all_pairs(16))
    assert load_on.mean() == 8 and load_on.max() <= 10


@pytest.mark.parametrize("layout", ["layout", "# layout"])
def test_a_file_takes_a_placement_and_keeps_it_when_saved(load, layout):
    text = write_toml(load_topology("torus:shape=3x3")).replace("\nlayout", f"\n{layout}")
    placed = load(text, suffix=":placement=random,seed=2")
    assert placed.slots == load_topology("torus:placement=random,seed=2", 9).slots
    inside = load(f"placement = 'random'\nseed = 2\n{text}")
    assert inside.name == placed.name == "net.toml:placement=random,seed=2"
    assert_same(inside, placed)
    assert_same(load(write_toml(placed)), placed)
    assert_same(load(write_toml(placed), suffix=":placement=linear"), load(text))


@pytest.mark.parametrize("seed", range(4))
def test_the_router_of_large_files_takes_the_fewest_hops_then_the_fastest_links(seed):
    import networkx as nx

    graph, random = (
        nx.connected_watts_strogatz_graph(24, 4, 0.4, seed=seed),
        np.random.default_rng(seed),
    )
    rates = {tuple(sorted(edge)): float(random.choice([1, 2, 4])) for edge in graph.edges}
    nx.set_edge_attributes(graph, {edge: 1000 + 4 / rate for edge, rate in rates.items()}, "weight")
    small = custom_topology(20, rates, [], list("abcd"))
    topology = replace(small, router=Spread(24, 20, small.links, list(rates.values())))
    for a, best in nx.all_pairs_dijkstra_path_length(graph):
        assert {b: nx.path_weight(graph, topology.path(a, b), "weight") for b in best} == best
    assert topology.router.longest == small.diameter()
    assert_sound_routes(topology.without([seed], topology.links[:5]))


@pytest.mark.parametrize(("spec", "diameter"), [("fattree", 4), ("torus", 64)])
def test_a_file_holds_4096_ranks_without_a_layout(load, spec, diameter):
    built, rank = load_topology(spec, 4096), np.arange(4096)
    topology = load(write_toml(built).replace("\nlayout", "\n# layout"))
    assert topology.diameter() == diameter
    assert (loads(topology, rank, rank ^ 192) == loads(built, rank, rank ^ 192)).all()


@pytest.mark.parametrize("path", MACHINES, ids=lambda path: path.stem)
def test_machines_load_cite_a_source_and_save(load, path):
    machine = load_topology(str(path))
    assert machine.rated and any(".com/" in note or ".gov/" in note for note in machine.notes)
    assert_same(load(write_toml(machine)), machine)


def test_the_dgx1_has_a_ring_of_double_links_and_one_of_single():
    machine = load_topology(str(ROOT / "configs" / "machines" / "dgx1-v100.toml"))
    rates = [
        {machine.bandwidth[machine.link_index(a, b)] for a, b in links_of(cycle)}
        for cycle in find_cycles(machine)
    ]
    assert rates == [{50e9}, {25e9}]


def matrix(gpus, cell):
    """What `nvidia-smi topo -m` prints, with one NIC."""
    names = [f"GPU{gpu}" for gpu in range(gpus)]
    lines = ["\t\x1b[4m" + "\t".join([*names, "NIC0", "CPU Affinity", "GPU NUMA ID"]) + "\x1b[0m"]
    for a, name in enumerate(names):
        row = [" X " if a == b else cell(min(a, b), max(a, b)) for b in range(gpus)]
        lines.append("\t".join([name, *row, "PHB", "0-15", "", "N/A"]))
    lines += ["\t".join(["NIC0", *["PHB"] * gpus, " X "]), "", "Legend:", "", "  X    = Self"]
    return "\n".join(lines) + "\n"


MESH = matrix(4, lambda a, b: "NV2" if b - a == 2 else "NV1")
PEER_ACCESS = "\tGPU0\tGPU1\nGPU0\tX\tOK\nGPU1\tOK\tX\n"


def direct(topology):
    """How many links between GPUs run at each rate."""
    return Counter(topology.bandwidth[topology.links[:, 1] < topology.ranks] / 1e9)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.expandtabs().lower(),
        lambda text: text.replace("\t", ";").replace("\n", "\n\n"),
        lambda text: text.replace("\t", " | ").replace("\x1b", ""),
        lambda text: text.replace("\t", "", 7),
        lambda text: "me@gpu042:~$ nvidia-smi topo -m\n" + text + PEER_ACCESS,
        lambda text: (text * 2).replace("\n", "\ngpu17: "),
    ],
)
def test_a_matrix_reads_the_same_however_it_was_saved(load, change):
    assert_same(load(change(MESH), "topo.txt"), load(MESH, "topo.txt"))


@pytest.mark.parametrize(
    ("gpus", "bond", "suffix", "kind", "port"),
    [
        (8, "NV18", "", "nvlink", 360),
        (16, "NV6", "", "nvlink", 120),
        (4, "NV12", "", "nvlink", 240),
        (2, "NV4", "", "nvlink", 80),
        (4, "NV4", "", "file", 3 * 80),
        (4, "NV6", "", "file", 3 * 120),
        (4, "NV6", ":nvswitch=true", "nvlink", 120),
    ],
)
def test_nvswitch_counts_are_totals_and_mesh_counts_are_per_pair(
    load, gpus, bond, suffix, kind, port
):
    topology = load(matrix(gpus, lambda a, b: bond), "topo.txt", suffix)
    assert topology.kind == kind
    assert topology.bandwidth[topology.links[:, 0] == 0].sum() == (port + 12) * 1e9


def test_the_assumed_rates_are_stated_and_can_be_set(load):
    assumed, given = load(MESH, "topo.txt"), load(MESH, "topo.txt", ":nvlink=25,pcie=16,hop=1s")
    assert "nvlink=20,pcie=12 is assumed" in assumed.notes[-1] and not assumed.rated
    assert direct(assumed) == {20: 4, 40: 2}
    assert direct(given) == {25: 4, 50: 2}
    assert given.rated and "assumed" not in given.notes[-1] and given.costs.hop_delay == 1


def test_pcie_becomes_a_tree_of_bridges_and_sockets(load):
    text = matrix(
        8, lambda a, b: "PIX" if a // 2 == b // 2 else "NODE" if a // 4 == b // 4 else "SYS"
    )
    topology = load(text, "topo.txt")
    assert [len(topology.path(0, gpu)) - 1 for gpu in (1, 2, 4)] == [2, 4, 6]
    assert load(matrix(1, None), "topo.txt").ranks == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PEER_ACCESS, "topo -p2p"),
        (MESH[: MESH.index("\nGPU3")], "row of GPU3 is missing"),
        (MESH[: MESH.index("\nGPU3") + 13], "line 5 has 2 of 4 cells"),
        (MESH.replace("NV2", "NV3", 1), "line 4: GPU2 to GPU0 is NV2, but NV3"),
        (MESH.replace("NV2", "FAST", 1), "line 2: GPU0 to GPU2 is FAST"),
        (MESH + MESH.replace("NV2", "NV4"), "keep one matrix"),
        ("NVIDIA-SMI has failed", "neither TOML nor"),
    ],
)
def test_a_bad_matrix_names_the_place_and_cause(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text, "topo.txt")


@pytest.mark.parametrize(
    ("name", "gpus", "rates"),
    [
        ("01_dgx1_v100_tabs.txt", 8, {20: 8, 40: 8}),
        ("05_pcie_4gpu_nics_spaces.txt", 4, {}),
        ("06_header_tabs_lost.txt", 2, {}),
    ],
)
def test_real_matrices_give_their_true_values(samples, name, gpus, rates):
    topology = load_topology(str(samples / "nvidia-smi-topo" / name))
    assert (topology.ranks, direct(topology)) == (gpus, rates)
    assert_sound_routes(topology)
