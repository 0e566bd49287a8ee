"""Reads and writes topology files in TOML, format 1. docs/topologies.md describes the keys."""

import json
import math
import tomllib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from allreduce_bench import specs
from allreduce_bench.errors import InputError
from allreduce_bench.topology.builders import Launch, build
from allreduce_bench.topology.custom import custom_topology
from allreduce_bench.topology.graph import GB, Link, Topology
from allreduce_bench.topology.placement import with_placement
from allreduce_bench.topology.rates import cost_values, format_value, parse_bandwidth, with_values

FORMAT = 1
OTHER_FORMATS = "GraphML, an edge list, Slurm's topology or the output of `nvidia-smi topo -m`"

# These keys may be in the file, and may also follow the file's name as parameters.
ADJUSTING = ("latency", "overhead", "reduce", "hop", "placement", "seed")
_COUNTS = ("format", "ranks", "hosts")
_TEXTS = ("notes", "helpers", "switches")
_KEYS = {key: key for key in (*_COUNTS, "layout", *ADJUSTING, *_TEXTS, "levels", "slots", "links")}


def write_toml(topology: Topology) -> str:
    """Return the text of a file that loads as `topology`. Dead nodes and links are not recorded."""
    values: dict[str, Any] = {"format": FORMAT, "ranks": topology.ranks}
    if topology.layout:
        values["layout"] = topology.layout
    values |= {key: names for key, names in _labels(topology).items() if names}
    if topology.crossbar and topology.levels:
        values["hosts"] = topology.shape[0]
    if topology.levels and not topology.layout:
        values["levels"] = topology.levels
    for key, value in cost_values(topology.costs).items():
        text = format_value(key, value)
        values[key] = float(text) if key == "reduce" else text
    lines = [f"{key} = {_literal(value)}" for key, value in values.items()]
    if topology.notes:
        lines += ["notes = [", *(f"  {_literal(note)}," for note in topology.notes), "]"]
    if topology.slots:
        lines += ["", "# The slot of each rank. Links name ranks, not slots."]
        lines.append(f"slots = {_literal(topology.slots)}")
    lines += ["", "# One end, the other end, GB/s in each direction."]
    if topology.layout:
        lines.append("# Edit the rates freely. To add or remove links, remove `layout` first.")
    names = [*map(str, range(topology.ranks)), *map(_literal, topology.labels)]
    rated = zip(topology.links.tolist(), (topology.bandwidth / GB).tolist())
    links = (f"  [{names[a]}, {names[b]}, {rate:.12g}]," for (a, b), rate in rated)
    return "\n".join([*lines, "links = [", *links, "]", ""])


def _labels(topology: Topology) -> dict[str, list[str]]:
    """Return the names of the helpers and of the switches, under their keys in a file."""
    labels, helpers = list(topology.labels), len(topology.helpers)
    return {"helpers": labels[:helpers], "switches": labels[helpers:]}


def _literal(value: Any) -> str:
    """Return `value` as TOML. JSON's syntax for numbers, strings and lists is valid TOML."""
    return json.dumps(value, ensure_ascii=False)


def read_toml(text: str, launch: Launch) -> Topology:
    """Return the topology that the TOML `text` describes."""
    table = _table(text)
    ranks = table.get("ranks")
    if ranks is not None:
        launch = replace(launch, ranks=launch.count(ranks))
    if hosts := table.get("hosts"):
        if ranks is None or ranks % hosts:
            raise InputError("hosts needs ranks, and must divide it")
        launch = replace(launch, hosts=(ranks // hosts,) * hosts)
    topology = _laid_out(table, launch) if "layout" in table else _custom(table)
    return replace(
        adjusted(topology, {key: str(table[key]) for key in ADJUSTING if key in table}),
        rated=topology.rated or "links" in table,
        notes=tuple(table.get("notes", ())),
    )


def adjusted(topology: Topology, values: Mapping[str, str]) -> Topology:
    """Return `topology` with the costs and the placement in `values`.

    The values come from a file's keys, or from the parameters that follow the file's name.
    """
    placing = specs.parameters(with_placement, 1)
    where = specs.Spec("file", tuple(item for item in values.items() if item[0] in placing))
    costs = specs.Spec("cost", tuple(item for item in values.items() if item[0] not in placing))
    topology = with_placement(topology, **specs.arguments(where, with_placement, 1))
    return topology.with_costs(with_values(topology.costs, costs))


def _table(text: str) -> dict[str, Any]:
    """Parse the TOML with its keys in lower case, and check its format, keys and basic types."""
    try:
        written = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"neither TOML nor {OTHER_FORMATS}: {error}") from None
    table = {key.lower(): value for key, value in written.items()}
    if len(table) < len(written):
        raise InputError("a key is given twice, in different case; keep one")
    if "format" not in table:
        raise InputError(f"it lacks `format = {FORMAT}`; `arb topo --save FILE` writes an example")
    if str(table["format"]) != str(FORMAT):
        raise InputError(f"this arb reads topology format {FORMAT}, not {table['format']!r}")
    for key, value in table.items():
        specs.choose(key, _KEYS, "key")
        if key in _COUNTS and (type(value) is not int or value < 1):
            raise InputError(f"{key} must be a whole number above 0, without quotes, not {value!r}")
        if key in _TEXTS and not (type(value) is list and all(type(v) is str for v in value)):
            raise InputError(f'{key} must be a list of texts, as ["one", "two"]')
    return table


def _laid_out(table: Mapping[str, Any], launch: Launch) -> Topology:
    """Build the built-in topology that the file's `layout` key names.

    If the file also has `links`, their bandwidths replace the built-in ones.
    """
    topology = build(specs.parse_spec(str(table["layout"])), launch)
    if "levels" in table:
        raise InputError(f"{topology.layout} has levels of its own; remove `levels` or `layout`")
    for key, names in _labels(topology).items():
        if table.get(key, names) != names:
            raise InputError(f"{topology.layout} has other {key}; remove `{key}` or `layout`")
    if slots := _slots(table, topology.ranks):
        topology = topology.placed(slots)
    if "links" not in table:
        return topology
    rates = _links(table["links"], topology.ranks, topology.labels)
    own: list[Link] = [(a, b) for a, b in topology.links.tolist()]
    if odd := rates.keys() ^ set(own):
        a, b = link = min(odd)
        raise InputError(
            f"link {a}-{b} is {'not part of' if link in rates else 'missing, but part of'} "
            f"{topology.layout}; to change the graph, remove the `layout` line"
        )
    return replace(topology, bandwidth=np.array([rates[link] for link in own]) * GB)


def _custom(table: Mapping[str, Any]) -> Topology:
    """Build the topology of a file that has no `layout`, from its list of links."""
    if "ranks" not in table or "links" not in table:
        raise InputError("it needs either `layout`, or both `ranks` and `links`")
    helpers, switches = table.get("helpers", []), table.get("switches", [])
    rates = _links(table["links"], table["ranks"], (*helpers, *switches))
    slots = _slots(table, table["ranks"])
    # The file's links name ranks. Build the graph by slots, and then place the ranks in it.
    slot = dict(enumerate(slots))
    ends = (sorted(slot.get(node, node) for node in link) for link in rates)
    linear = {(a, b): rate for (a, b), rate in zip(ends, rates.values())}
    topology = custom_topology(table["ranks"], linear, helpers, switches)
    return replace(topology, shape=_shape(table)).placed(slots)


def _shape(table: Mapping[str, Any]) -> tuple[int, ...]:
    """Return the shape for `levels`, which lists the sizes of nested groups, innermost first."""
    levels = table.get("levels", [table["ranks"]])
    sizes = type(levels) is list and all(type(size) is int and size > 0 for size in levels)
    if not (sizes and 0 < len(levels) <= 16 and math.prod(levels) == table["ranks"]):
        raise InputError("levels must be a list of sizes whose product is ranks, as [8, 4] for 32")
    return tuple(reversed(levels))


def _slots(table: Mapping[str, Any], ranks: int) -> list[int]:
    """Return each rank's slot (its place in the network), or [] if the file has no `slots`."""
    if "slots" not in table:
        return []
    slots = table["slots"]
    numbers = type(slots) is list and all(type(slot) is int for slot in slots)
    if not (numbers and len(slots) == ranks and set(slots) == set(range(ranks))):
        raise InputError(f"slots must list each number from 0 to {ranks - 1} once, a slot per rank")
    return slots


def _links(entries: Any, ranks: int, labels: tuple[str, ...]) -> dict[Link, float]:
    """Check the entries of `links`, and return the GB/s of each link (a, b), with a < b."""
    named = {label.strip().lower(): node for node, label in enumerate(labels, ranks)}
    if len(named) < len(labels):
        raise InputError("two helpers or switches have the same name; rename one")

    def node(end: Any) -> int:
        if type(end) is str:
            return specs.choose(end.strip().lower(), named, "helper or switch")
        if type(end) is not int or not 0 <= end < ranks + len(labels):
            raise InputError(f"a node is a name, or a number from 0 to {ranks + len(labels) - 1}")
        return end

    rates: dict[Link, float] = {}
    for number, entry in enumerate(entries if type(entries) is list else [entries], 1):
        try:
            if type(entry) is not list or len(entry) != 3:
                raise InputError("write two ends and GB/s, as [0, 1, 12.5]")
            a, b = sorted(map(node, entry[:2]))
            if a == b:
                raise InputError("it joins a node to itself")
            if (a, b) in rates:
                raise InputError("the pair is listed twice; one entry serves both directions")
            rates[a, b] = parse_bandwidth(str(entry[2]))
        except InputError as error:
            raise InputError(f"entry {number} of links, {entry!r:.60}: {error}") from None
    return rates
