"""Builds a topology from a graph whose nodes have names, as other tools' files describe it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from allreduce_bench.errors import InputError
from allreduce_bench.topology.custom import custom_topology
from allreduce_bench.topology.graph import Topology

NamedLink = tuple[str, str]
_MOST_LISTED = 8  # a note lists this many names


def in_natural_order(names: Iterable[str]) -> list[str]:
    """Sort names as people do, so that node2 comes before node10."""

    def key(name: str) -> list[str | int]:
        parts = re.split(r"([0-9]{1,18})", name.lower())
        return [int(part) if index % 2 else part for index, part in enumerate(parts)]

    return sorted(names, key=key)


def named_topology(
    ranks: Sequence[str],
    helpers: Sequence[str],
    switches: Sequence[str],
    rates: Mapping[NamedLink, float],
) -> Topology:
    """Return the topology with these nodes, numbered in the order given.

    `rates` has the GB/s of each link. The links are sorted, so the order of a file's lines changes
    no route.
    """
    if not ranks:
        raise InputError("none of its nodes is a rank")
    number = {name: node for node, name in enumerate((*ranks, *helpers, *switches))}
    numbered = {
        (min(number[a], number[b]), max(number[a], number[b])): rate
        for (a, b), rate in rates.items()
    }
    topology = custom_topology(
        len(ranks), dict(sorted(numbered.items())), helpers, switches, slot_names=ranks
    )
    if list(ranks) == list(map(str, range(len(ranks)))):
        return topology
    shown = list(ranks)
    if len(shown) > _MOST_LISTED:
        shown[_MOST_LISTED - 1 : -1] = ["…"]
    return replace(topology, notes=(f"From rank 0 on, the ranks are {', '.join(shown)}.",))
