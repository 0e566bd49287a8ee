"""Reads a network from GraphML or from an edge list, through networkx.

Each node is a rank, unless the file or a parameter says that it is a switch or a helper. Each edge
is a link that carries traffic both ways.
"""

import csv
import fnmatch
import math
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal
from xml.etree.ElementTree import ParseError

from allreduce_bench.errors import InputError
from allreduce_bench.specs import choose
from allreduce_bench.topology.builders import LINK
from allreduce_bench.topology.custom import MAX_LINKS, MAX_NODES
from allreduce_bench.topology.graph import Topology
from allreduce_bench.topology.named import NamedLink, in_natural_order, named_topology
from allreduce_bench.topology.rates import Rate, parse_bandwidth

EDGE_LIST_SUFFIXES = (".edges", ".edgelist", ".csv", ".tsv")
MAX_EDGES = 2 * MAX_LINKS  # a file may list both directions of each link

Unit = Literal["gbyte", "gbit", "mbit", "bit"]
_UNITS = {  # the name of each unit, and its value in GB/s
    "gbyte": ("GB/s", 1.0),
    "gbit": ("Gbit/s", 1 / 8),
    "mbit": ("Mbit/s", 1 / 8e3),
    "bit": ("bit/s", 1 / 8e9),
}
_RATE_NAMES = ("bandwidth", "capacity", "rate", "weight")  # the first that a file has is used
_ROLE_NAMES = ("role", "kind", "type")
_ROLES = {"switch": "switch", "router": "switch", "helper": "helper"}
# A header calls the two ends of an edge by one of these pairs of names.
_END_NAMES = (("source", "target"), ("src", "dst"), ("from", "to"), ("source", "destination"))
_TITLE_LINES = 20  # a header may come after this many lines of a title
# A spreadsheet's hint such as `sep=;`, a fence round pasted text, or a comment as KONECT writes it
_NO_DATA = re.compile(r'"?sep=.?"?$|```|%')
# 12,5 has a decimal comma, but 1,200 could also have a separator of thousands.
_DECIMAL_COMMA = re.compile(r"[0-9]+,(?![0-9]{3}$)[0-9]+")
_EDGE = re.compile(r'[\w."-]+[\s,;]+[\w."-]+(?:[\s,;]+(?:"?[\d.].*|\{.*))?[\s,;]*')


@dataclass(frozen=True)
class _Edge:
    ends: NamedLink
    values: Mapping[str, Any]  # its attributes, by their names in lower case
    place: str  # where it is in the file, for messages


@dataclass(frozen=True)
class _Graph:
    nodes: Mapping[str, Mapping[str, Any]]  # each node's attributes
    edges: Sequence[_Edge]
    directed: bool  # whether the edges a-b and b-a are the two directions of one link


def is_graphml(text: str) -> bool:
    """Return whether `text` starts like XML. `arb` reads no topology in XML other than GraphML."""
    return text.lstrip().startswith("<")


def is_edge_list(text: str) -> bool:
    """Return whether `text` looks like an edge list.

    It does if it has several lines of data, none contains `=` as TOML would, and the last one looks
    like an edge.
    """
    lines = [line for _, line in _data_lines(text)]
    is_toml = any("=" in line for line in lines)
    return len(lines) > 1 and not is_toml and bool(_EDGE.fullmatch(lines[-1][:200]))


def read_graph(
    text: str,
    rate: str | None = None,
    unit: Unit = "gbyte",
    link: Rate | None = None,
    switches: str = "",
    helpers: str = "",
) -> Topology:
    """Return the topology in `text`, which is GraphML or an edge list.

    `rate` names the edges' attribute or column that holds the bandwidth, in `unit` per second.
    `link` gives every edge that many GB/s instead. `switches` and `helpers` are comma-separated
    patterns, such as `leaf*`, for the names of nodes that are not ranks.
    """
    if link and rate:
        raise InputError("link and rate both give the bandwidths; keep one")
    graph = _graphml(text) if is_graphml(text) else _edge_list(text)
    if not graph.edges:
        raise InputError("it has no edges")
    _require_one_spelling(graph)
    attribute = None if link else _rate_attribute(graph, rate)
    unit_name, factor = _UNITS[unit]
    gbps = _rates(graph, attribute, factor) if attribute else [link or LINK] * len(graph.edges)
    links, parallel = _merged(graph, gbps)
    roles = _roles(graph, {"switch": switches, "helper": helpers})
    topology = named_topology(roles["rank"], roles["helper"], roles["switch"], links)

    notes = [*topology.notes]
    if attribute:
        notes.append(f"Each edge's {attribute} is read as {unit_name} in each direction.")
    elif not link:
        notes.append(
            f"The edges have no rates, so link={LINK:g} is assumed, in GB/s per direction."
        )
    if parallel:
        notes.append(f"Parallel edges add up to one link, as do those of {'-'.join(parallel[0])}.")
    if topology.nodes == topology.ranks and not all(map(str.isdecimal, graph.nodes)):
        notes.append("Every node is taken as a rank. To name switches, add switches=PATTERN.")
    return replace(topology, rated=bool(attribute or link), notes=tuple(notes))


def _graphml(text: str) -> _Graph:
    import networkx as nx

    # An entity can make a small file expand without limit, and no tool writes one into GraphML.
    if "<!ENTITY" in text:
        raise InputError("it declares an XML entity, which arb never expands; remove the DOCTYPE")
    if text.count("<node ") > MAX_NODES or text.count("<edge ") > MAX_EDGES:
        raise InputError(f"it is above the limits of {MAX_NODES:,} nodes and {MAX_EDGES:,} edges")
    try:
        with warnings.catch_warnings(action="ignore"):  # about ports, and keys with no type
            graph = nx.parse_graphml(text.lstrip(), force_multigraph=True)
    except ParseError as error:
        raise InputError(f"it is not well-formed XML: {error}") from None
    except (nx.NetworkXError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"it is not GraphML that networkx reads: {error}") from None

    def values(own: Mapping[str, Any], default: str) -> dict[str, Any]:
        return {key.lower(): value for key, value in {**graph.graph[default], **own}.items()}

    nodes = {name: values(own, "node_default") for name, own in graph.nodes(data=True)}
    edges = [
        _Edge((a, b), values(own, "edge_default"), f"edge {a}-{b}")
        for a, b, own in graph.edges(data=True)
    ]
    return _Graph(nodes, edges, graph.is_directed())


def _data_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield (line number, text) for each line that holds more than a comment or separators."""
    for number, line in enumerate(text.splitlines(), 1):
        line = line.partition("#")[0].strip()
        if line.strip(',;"\t ') and not _NO_DATA.match(line):
            yield number, line


def _edge_list(text: str) -> _Graph:
    """Parse an edge list. Each line has two nodes, and may add a rate or a dict of attributes.

    An optional header line names the columns. A title may stand above the header.
    """
    lines = list(_data_lines(text))
    if len(lines) > MAX_EDGES + 1:
        raise InputError(f"its {len(lines):,} lines are above the limit of {MAX_EDGES:,} edges")
    last = lines[-1][1].partition("{")[0] if lines else ""
    separator = next((mark for mark in "\t;," if mark in last), " ")
    columns = ["source", "target", "rate"]
    edges = []
    for index, (number, line) in enumerate(_without_title(lines, separator)):
        try:
            fields, attributes = _fields(line, separator)
            if index == 0 and (header := _header(fields)):
                columns = header
                continue
            if len(fields) > len(columns):
                raise InputError(
                    f"it has {len(fields)} fields; write two nodes and a rate, or add a header "
                    "such as `source,target,bandwidth,length`"
                )
            values = {name: field for name, field in zip(columns, fields) if field} | attributes
            if "source" not in values or "target" not in values:
                raise InputError("an edge needs two nodes, separated as on the last line")
        except InputError as error:
            raise InputError(f"line {number}: {error}") from None
        ends = _node_name(values.pop("source")), _node_name(values.pop("target"))
        edges.append(_Edge(ends, values, f"line {number}"))
    return _Graph({end: {} for edge in edges for end in edge.ends}, edges, directed=True)


def _without_title(lines: list[tuple[int, str]], separator: str) -> list[tuple[int, str]]:
    """Return `lines` without any title that stands above the header.

    The header is recognised by a pair of column names such as `source` and `target`. If there is no
    such header, all lines are returned.
    """

    def filled(line: str) -> list[str]:
        return [text for field in line.split(separator) if (text := field.strip('" '))]

    for index, (_, line) in enumerate(lines[: _TITLE_LINES + 1]):
        names = {name.lower() for name in filled(line)}
        if any(names.issuperset(ends) for ends in _END_NAMES):
            # The header of a second table must not hide the edges of the first.
            for number, above in lines[:index]:
                if len(filled(above)) >= len(names):
                    raise InputError(
                        f"line {number} looks like an edge, but is above the header; move it "
                        "below, or start it with # if it is a title"
                    )
            return lines[index:]
    return lines


def _node_name(field: str) -> str:
    """Return the node's name in `field`. '7.0' becomes '7', since NumPy saves numbers as floats."""
    whole = re.fullmatch(r"([0-9]+)\.0+", field)
    return whole[1] if whole else field


def _require_one_spelling(graph: _Graph) -> None:
    """Raise InputError if two node names differ only in case, Unicode form or outer dots.

    Such a typing error would otherwise add a rank without any warning.
    """
    spelled: dict[str, str] = {}
    for name in graph.nodes:
        plain = unicodedata.normalize("NFKC", name).casefold().strip(" .")
        if (other := spelled.setdefault(plain, name)) != name:
            raise InputError(
                f"the nodes {other!a} and {name!a} look alike; spell them the same if they are one "
                "node, or else rename one"
            )


def _fields(line: str, separator: str) -> tuple[list[str], dict[str, Any]]:
    """Return a line's fields, and the attributes in the dict that networkx may write after them."""
    import networkx as nx

    start, brace, rest = line.partition("{")
    try:
        row = next(csv.reader([start], delimiter=separator, skipinitialspace=True), [])
        edge = nx.parse_edgelist([f"a b {brace}{rest}"], comments=None).edges["a", "b"]
    except (csv.Error, TypeError):
        raise InputError(f"'{line:.60}' is not two nodes and their attributes") from None
    fields = [field.strip() for field in row]
    while fields and not fields[-1]:
        fields.pop()
    attributes = {key.lower(): value for key, value in edge.items()}
    return fields, {k: v for k, v in attributes.items() if k not in ("source", "target")}


def _header(fields: Sequence[str]) -> list[str]:
    """Return the column names if `fields` is a header line, and otherwise an empty list.

    The two columns that hold an edge's nodes are renamed to `source` and `target`.
    """
    names = [field.lower() for field in fields]
    for one, other in _END_NAMES:
        if one in names and other in names:
            return [{one: "source", other: "target"}.get(name, name) for name in names]
    if len(names) > 2 and not any(re.match(r"[-+.\d]", name) for name in names):
        return ["source", "target", *names[2:]]
    return []


def _rate_attribute(graph: _Graph, named: str | None) -> str | None:
    """Return the name of the edge attribute that holds the bandwidth, or None if there is none.

    If the user gave a name (`named`), use that attribute. Otherwise use the first of `_RATE_NAMES`
    that an edge has. If no name fits but the edges have other numeric attributes, raise InputError
    to ask the user which one is the bandwidth.
    """
    known = {key: key for edge in graph.edges for key in edge.values}
    if named:
        return choose(named.lower(), known, "attribute of the edges")
    if usual := next((name for name in _RATE_NAMES if name in known), None):
        return usual
    values = (item for edge in graph.edges for item in edge.values.items())
    numeric = dict.fromkeys(k for k, v in values if k != "id" and re.match(r"[.\d]", str(v)))
    if numeric:
        raise InputError(
            f"its edges have {', '.join(numeric)}; say which is the bandwidth and in what unit, as "
            f"FILE:rate={next(iter(numeric))},unit=gbit, or give all edges one with FILE:link=GBPS"
        )
    return None


def _rates(graph: _Graph, attribute: str, factor: float) -> list[float]:
    """Return each edge's GB/s. `factor` is the GB/s of one unit of its `attribute`."""
    # Beside a decimal comma, a point could separate thousands. So a file may use only one of them.
    has_points = any("." in str(edge.values.get(attribute)) for edge in graph.edges)
    return [_rate(edge, attribute, factor, has_points) for edge in graph.edges]


def _rate(edge: _Edge, attribute: str, factor: float, has_points: bool) -> float:
    if attribute not in edge.values:
        raise InputError(f"{edge.place} has no {attribute}, though other edges have one; add it")
    text = str(edge.values[attribute])
    if not has_points and _DECIMAL_COMMA.fullmatch(text):
        text = text.replace(",", ".")
    try:
        return parse_bandwidth(repr(float(text) * factor))
    except ValueError:
        raise InputError(
            f"{edge.place}: '{text:.40}' is not a rate; write a plain number above 0, as 12.5, and "
            "give its unit with FILE:unit=gbit if it is not GB/s"
        ) from None


def _merged(graph: _Graph, gbps: Sequence[float]) -> tuple[dict[NamedLink, float], list[NamedLink]]:
    """Return the GB/s of each link, and the links that are made of parallel edges."""
    listed: dict[NamedLink, list[float]] = defaultdict(list)
    for edge, rate in zip(graph.edges, gbps):
        a, b = edge.ends if graph.directed else sorted(edge.ends)
        if a == b:
            raise InputError(f"{edge.place} joins {a} to itself; remove it")
        listed[a, b].append(rate)
    links: dict[NamedLink, float] = {}
    for (a, b), rates in listed.items():
        back = links.setdefault((min(a, b), max(a, b)), sum(rates))
        if not math.isclose(back, sum(rates)):
            raise InputError(
                f"{a} to {b} has {sum(rates):g} GB/s, but {b} to {a} has {back:g}; a link has one "
                "rate for both directions"
            )
    return links, [ends for ends, rates in listed.items() if len(rates) > 1]


def _roles(graph: _Graph, patterns: Mapping[str, str]) -> dict[str, list[str]]:
    """Return the nodes' names, grouped under the keys "rank", "helper" and "switch".

    `patterns` maps a role to the user's name patterns, such as `leaf*`. A pattern overrides the
    role that the file gives to a node.
    """
    role_of = {}
    for name, values in graph.nodes.items():
        said = (str(values.get(key)).strip().lower() for key in _ROLE_NAMES)
        role_of[name] = next((_ROLES[word] for word in said if word in _ROLES), "rank")
    for role, listed in patterns.items():
        for pattern in filter(None, listed.split(",")):
            names = [name for name in role_of if fnmatch.fnmatchcase(name.lower(), pattern.lower())]
            if not names:
                raise InputError(f"no node's name matches '{pattern}'; one node is {min(role_of)}")
            role_of |= dict.fromkeys(names, role)
    return {
        role: in_natural_order(sorted(name for name in role_of if role_of[name] == role))
        for role in ("rank", "helper", "switch")
    }
