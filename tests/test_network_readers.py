"""Other tools' descriptions of a network: Slurm's, GraphML, edge lists, and a server repeated."""

import pickle

import networkx as nx
import pytest
from conftest import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from test_routes import assert_sound_routes
from test_topology_files import MESH, assert_same, load, matrix  # noqa: F401

from allreduce_bench.bench.faults.culprits import Diagnosis
from allreduce_bench.bench.faults.spec import resolve_faults
from allreduce_bench.errors import InputError
from allreduce_bench.specs import parse_specs
from allreduce_bench.topology.graph_files import read_graph
from allreduce_bench.topology.load import from_recipe, load_topology
from allreduce_bench.topology.slurm import expand_hosts, read_slurm
from allreduce_bench.topology.toml_file import write_toml

# ruff: noqa: F811

CONF = """# two leaves
SwitchName=leaf1 Nodes=cn[08-10]
SwitchName=leaf2 Nodes=cn[11,12],gpu-1 LinkSpeed=900  # not a bandwidth
SwitchName=spine Switches=leaf[1-2]
"""
SCONTROL = """me@login:~$ scontrol show topology
SwitchName=spine Level=1 LinkSpeed=1 Nodes=cn[08-12],gpu-1 Switches=leaf[1-2]
SwitchName=leaf2 Level=0 LinkSpeed=1 Nodes=cn[11-12],gpu-1 Switches=(null)
SwitchName=leaf1 Level=0 LinkSpeed=1 Nodes=cn[08-10]
"""
TRIANGLE = "0 1 100\n1 2 25\n0 2 12.5\n"
DGX1 = ROOT / "configs" / "machines" / "dgx1-v100.toml"


def rates(topology):
    """The GB/s of each link, by the names of its ends."""
    names = [*(topology.slot_names or map(str, range(topology.ranks))), *topology.labels]
    links = zip(topology.links.tolist(), topology.bandwidth / 1e9)
    return {f"{names[a]} {names[b]}": round(rate, 6) for (a, b), rate in links}


def test_slurm_gives_a_tree_that_is_non_blocking_unless_told(load):
    tree = load(CONF, "topology.conf")
    assert tree.slot_names == ("cn08", "cn09", "cn10", "cn11", "cn12", "gpu-1")
    assert (tree.levels, tree.rated, tree.labels) == ((3, 2), False, ("leaf1", "leaf2", "spine"))
    assert (rates(tree)["gpu-1 leaf2"], rates(tree)["leaf1 spine"]) == (12.5, 37.5)
    assert "link=12.5 is assumed" in tree.notes[1] and "non-blocking" in tree.notes[2]
    tapered = load(CONF, "topology.conf", ":link=25,uplink=5")
    assert tapered.rated and len(tapered.notes) == 1 and tapered.bound(5e9) == pytest.approx(1)


@pytest.mark.parametrize(
    "text",
    [
        SCONTROL,
        "\ufeff" + CONF.replace("\n", "\r\n\r\n"),
        CONF.replace("SwitchName=", "switchname = ").replace(" Nodes=", " \\\n\tNODES="),
        CONF.replace("cn[08-10]", '"cn08,cn09,cn10"'),
    ],
)
def test_slurm_reads_the_same_however_it_was_written(load, text):
    assert_same(load(text, "a.txt"), load(CONF, "b.txt"))


def test_a_jobs_nodes_keep_their_order_and_may_hold_several_gpus(load):
    job = load(CONF, "a.txt", ":nodes=gpu-1,cn[08,10],link=50,gpus=2,intra=300")
    assert job.slot_names == ("gpu-1/0", "gpu-1/1", "cn08/0", "cn08/1", "cn10/0", "cn10/1")
    assert (rates(job)["cn08/1 cn08"], rates(job)["cn08/1 leaf1"]) == (300, 50)
    assert (rates(job)["leaf1 spine"], job.levels) == (200, (2, 3))
    assert [job.node_name(node) for node in job.path(2, 3)[1:-1]] == ["cn08"]
    assert_same(from_recipe(pickle.loads(pickle.dumps(job.recipe))), job)
    assert_same(load(write_toml(job)), job)


def test_host_lists_expand_as_slurms_do():
    assert expand_hosts("r[1-2]n[9-10,007],x") == [
        *("r1n9", "r1n10", "r1n007", "r2n9", "r2n10", "r2n007", "x")
    ]


@pytest.mark.parametrize(
    ("text", "suffix", "message"),
    [
        (CONF + "SwitchName=leaf1 Nodes=a", "", "line 5: switch leaf1 is also on line 2"),
        (CONF.replace("leaf[1-2]", "leaf[1-3]"), "", "line 4: no line describes the switch leaf3"),
        (CONF.replace("leaf[1-2]", "leaf1"), "", "no links lead from cn08 to cn11"),
        (CONF.replace("leaf[1-2]", "leaf[1-2],spine"), "", "spine lies below itself"),
        (CONF.replace("08-10]", "08-10"), "", "line 2: the brackets"),
        (CONF.replace("08-10", "10-08"), "", "'10-08' in a host list"),
        (CONF.replace(",gpu", ", gpu"), "", "line 3: 'gpu-1' is not key=value"),
        (CONF.replace("Nodes=cn[08", "Node=cn[08"), "", "did you mean nodes"),
        (CONF.replace("08-10", "1-999999999999"), "", "limit of 200,000 names"),
        (CONF.replace("08-10", "1-999][1-999"), "", "limit of 200,000 names"),
        (CONF.replace("08-10", "100-9999"), "", "limit of 8,200; choose the nodes"),
        (CONF + "Include more.conf", "", "scontrol show topology"),
        ("BlockName=b1 Nodes=cn[1-4]\nBlockSizes=4", "", "describes blocks"),
        (CONF, ":nodes=cn[07-08]", "no switch has the node cn07"),
        (CONF, ":uplnk=3", "did you mean uplink"),
    ],
)
def test_a_bad_slurm_file_names_the_place_and_cause(load, text, suffix, message):
    with pytest.raises(InputError, match=message):
        load(text, "topology.conf", suffix)


@pytest.mark.parametrize(
    ("text", "suffix"),
    [
        ("\ufeff# mine\r\n0\t1\t100\r\n\r\n2\t1\t25\r\n0\t2\t12.5 # slow\r\n", ""),
        ("Source;Target;Bandwidth;Length\n0;1;100;3\n1;2;25;3\n;;;\n0;2;12.5;9\n", ""),
        ('"speed","from","to"\n800,0,1\n200,1,2\n100,0,2\n', ":rate=speed,unit=gbit"),
        ("0 1 {'weight': 100}\n1 2 {'weight': 25, 'x': 1}\n0 2 {'weight': 12.5}\n", ""),
        ("sep=;\nOur lab's links;;\n;;\nsource;target;rate\n0;1;100\n1;2;25\n0;2;12,5\n", ""),
        ("```\n0.0 1.0 100.0\n1 2.00 25.0\n0.0 2.0 12.5\n```\n", ""),
        (TRIANGLE + "1 0 100\n2 1 25\n", ""),
        (TRIANGLE.replace("0 1 100", "0 1 60\n0 1 40"), ""),
    ],
)
def test_an_edge_list_reads_the_same_however_it_was_saved(load, text, suffix):
    assert rates(load(text, "net.txt", suffix)) == {"0 1": 100, "0 2": 12.5, "1 2": 25}


def test_named_nodes_are_ranks_in_natural_order_unless_a_pattern_says_otherwise(load):
    text = "n10 Top\nn2 Top\nn2 cpu\n"
    assert "Every node is taken as a rank" in load(text, "net.edges").notes[-1]
    star = load(text, "net.edges", ":switches=t*,helpers=cpu")
    assert (star.slot_names, star.labels, star.helpers) == (("n2", "n10"), ("cpu", "Top"), (2,))
    assert not star.rated and "link=12.5 is assumed" in star.notes[-1]


@pytest.mark.parametrize("seed", range(3))
def test_what_networkx_writes_is_read_back(load, seed):
    graph = nx.connected_watts_strogatz_graph(12, 4, 0.5, seed=seed)
    nx.set_edge_attributes(graph, {(a, b): 1.5 + a + b for a, b in graph.edges}, "capacity")
    expected = {f"{min(ends)} {max(ends)}": 1.5 + sum(ends) for ends in graph.edges}
    for one in (graph, graph.to_directed()):
        for lines in (nx.generate_graphml(one), nx.generate_edgelist(one)):
            assert rates(load("\n".join(lines), "net.txt")) == expected


GRAPHML = """<?xml version="1.0" encoding="UTF-8"?>
<graphml xmlns="http://graphml.graphdrawing.org/xmlns">
  <key id="r" for="node" attr.name="Role" attr.type="string"/>
  <key id="b" for="edge" attr.name="bandwidth" attr.type="double"><default>10</default></key>
  <graph edgedefault="undirected">
    <node id="top"><data key="r">Switch</data></node><node id="a"/><node id="b"/>
    <edge source="a" target="top"/><edge source="top" target="a"/>
    <edge source="b" target="top"><data key="b">5</data></edge>
  </graph>
</graphml>
"""


def test_graphml_has_roles_defaults_and_parallel_edges(load):
    star = load(GRAPHML, "net.graphml")
    assert rates(star) == {"a top": 20, "b top": 5} and star.ranks == 2 and star.rated


@pytest.mark.parametrize(
    ("text", "suffix", "message"),
    [
        (GRAPHML.replace("?>", '?><!DOCTYPE g [<!ENTITY e "5">]>'), "", "never expands"),
        (GRAPHML.replace(">5<", ">&e;<"), "", "undefined entity"),
        (GRAPHML[:-30], "", "not well-formed XML.*line"),
        (GRAPHML.replace(">5<", ">fast<"), "", "not GraphML.*fast"),
        (GRAPHML.replace("bandwidth", "LinkSpeedRaw"), "", "rate=linkspeedraw,unit="),
        (GRAPHML.replace('<node id="b"/>', '<node id="c"/>'), "", "no links lead from a to c"),
        (GRAPHML, ":switches=leaf*", "no node's name matches"),
        (GRAPHML, ":switches=*", "none of its nodes is a rank"),
        (TRIANGLE + "1 0 50", "", "1 to 0 has 50 GB/s, but 0 to 1 has 100"),
        (TRIANGLE + "2 3", "", "line 4 has no rate"),
        (TRIANGLE + "2 2 1", "", "line 4 joins 2 to itself"),
        (TRIANGLE + "2 3 0", "", "line 4: '0' is not a rate"),
        ("0;1;1,200\n1;2;3", "", "line 1: '1,200' is not a rate"),
        ("0;1;1.200\n1;2;12,5", "", "line 2: '12,5' is not a rate"),
        ("a,top,1\nb,TOP,1\na,b,1", "", "'top' and 'TOP' look alike"),
        ("a,\xe9,1\nb,e\u0301,1\na,b,1", "", "look alike"),
        ("0,1,5\nsource,target,rate\n1,2,5", "", "line 1 looks like an edge"),
        ("0 1 12 3\n1 2 3 4", "", "line 1: it has 4 fields"),
        ("0\n" + TRIANGLE, "", "line 1: an edge needs two nodes"),
        ("a,b,Gbps\n0,1,100", "", "say which is the bandwidth and in what unit"),
        pytest.param("0 1\n" * 131_074, "", "limit of 131,072 edges", id="too long"),
    ],
)
def test_a_bad_graph_names_the_place_and_cause(load, text, suffix, message):
    with pytest.raises(InputError, match=message):
        load(text, "net.csv", suffix)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_a_damaged_file_is_read_or_refused_and_never_crashes(data):
    readers = [(read_slurm, SCONTROL), (read_graph, GRAPHML), (read_graph, TRIANGLE)]
    reader, text = data.draw(st.sampled_from(readers))
    at, cut = data.draw(st.integers(0, len(text))), data.draw(st.integers(0, 9))
    text = text[:at] + data.draw(st.text('[]{}",=-#<>&0a \n\\', max_size=4)) + text[at + cut :]
    try:
        assert_sound_routes(reader(text))
    except InputError as error:
        assert "\n" not in str(error)


def test_servers_on_an_nvswitch_become_the_built_in_rails(load):
    text = matrix(8, lambda a, b: "NV18")
    cluster = load(text, "box.txt", ":servers=4,nic=25,nvlink=25,pcie=63")
    rails = load_topology("rail:servers=4,gpus=8,intra=450,nic=25")
    assert cluster.rails and cluster.rated and rates(cluster) == rates(rails)
    assert load(text, "box.txt", ":nic=25", ranks=1024).shape == (128, 8)
    assert not load(text, "box.txt", ":servers=2,nvlink=25,pcie=63").rated


def test_any_other_server_is_copied_link_by_link(load):
    one, cluster = load_topology(str(DGX1)), load_topology(f"{DGX1}:servers=3,nic=5,latency=9us")
    assert (cluster.levels, cluster.helpers, cluster.costs.latency) == ((8, 3), (), 9e-6)
    assert len(cluster.links) == 3 * (len(one.links) + 8)
    found = rates(cluster)
    assert (found["16 17"], found["16 18"], found["17 host/2"], found["17 rail 1"]) == (
        50,
        25,
        16,
        5,
    )
    assert_sound_routes(cluster)
    assert_same(load(write_toml(cluster)), cluster)
    assert_same(load_topology(f"{DGX1}:servers=1"), one)


@pytest.mark.parametrize(
    ("suffix", "ranks", "message"),
    [
        (":nic=50", 6, "6 ranks do not fill whole servers of 4"),
        (":servers=3", 8, "it has 12 ranks, but 8"),
        (":servers=5000", None, "above the limits"),
    ],
)
def test_servers_must_fit_the_ranks_and_the_limits(load, suffix, ranks, message):
    with pytest.raises(InputError, match=message):
        load(MESH, "box.txt", suffix, ranks=ranks)


def test_a_culprit_keeps_its_numbers_and_the_note_gives_its_name(arb):
    line = ["sim", "--topo", str(DGX1), "--algo", "ring", "--sizes", "1K"]
    (row,) = arb(*line, "--fault", "cut:link=0-host", "--csv", "-", "--out", "out").rows
    assert row["culprit"] == "link 0-8" and "node 8 is host" in arb("report", "out").out
    diagnosis, topology = Diagnosis(links={(0, 8): "is dark"}), load_topology(str(DGX1))
    assert diagnosis.explain(topology, {}).endswith("is dark; node 8 is host")


def test_a_fault_names_nodes_as_the_file_does(load):
    def struck(text, topology):
        return [fault.nodes for fault in resolve_faults(parse_specs(text), topology, 0)]

    assert struck("cut:link=0-host,slow:link=HOST-1", load_topology(str(DGX1))) == [(0, 8), (1, 8)]
    assert struck("cut:link=rail1-5", load_topology("rail:servers=2,gpus=4")) == [(5, 11)]
    tree = load(CONF, "a.txt")
    assert struck("cut:link=gpu-1-leaf2,kill:rank=cn09", tree) == [(5, 7), (1,)]
    shuffled = load(CONF, "a.txt", ":placement=random")
    assert struck("kill:rank=cn09", shuffled) == [(shuffled.slots.index(1),)]
    with pytest.raises(InputError, match=r"'0-hots' is not a link.*leaf1, leaf2, spine"):
        struck("cut:link=0-hots", tree)
