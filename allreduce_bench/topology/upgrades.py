"""Names the links that limit a collective, and finds what faster links would gain."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from allreduce_bench.topology.bounds import Bottleneck
from allreduce_bench.topology.graph import Topology
from allreduce_bench.topology.routing import Ints

FACTOR = 2  # an upgrade makes a link so many times as fast
MAX_LINKS = 512  # each upgrade takes a new search for the bound, so larger networks get none
_MOST_LINKS_TRIED = 6
_MOST_TIES = 16
_SLIGHTLY = 1 + 1e-4

Finder = Callable[[Topology], Bottleneck]  # finds one collective's bottleneck on any topology


@dataclass(frozen=True, eq=False)
class Upgrade:
    """An upgrade multiplies the bandwidth of some links by FACTOR."""

    rows: Ints  # of `Topology.links`
    gain: float  # the bound before the upgrade, over the bound after it


def limiting_links(topology: Topology, find: Finder) -> Ints:
    """Return a collective's bottleneck, as rows of `topology.links`, the fastest link first.

    `find` gives the collective's bottleneck on a topology. Where several bottlenecks are equally
    tight, the links of all of them are returned, as far as a short search finds them.
    """
    tightest = find(topology)
    rows = _rows(tightest)
    for _ in range(_MOST_TIES if len(topology.links) <= MAX_LINKS else 0):
        if len(rows) in (0, topology.live_links.sum()):
            break
        eased = find(_faster(topology, rows, _SLIGHTLY))
        if eased.seconds_per_byte * (1 + 1e-8) < tightest.seconds_per_byte:
            break
        rows = np.union1d(rows, _rows(eased))
    return rows[np.argsort(-topology.bandwidth[rows], kind="stable")]


def upgrades(topology: Topology, find: Finder, limiting: Ints) -> list[Upgrade]:
    """Return up to two upgrades of the bottleneck, whose links are the rows `limiting`.

    The first upgrade speeds up the single link that gains most, among the first few of `limiting`.
    The second speeds up all of `limiting`. It is left out if the bottleneck is one link, or all
    links. A network of more than MAX_LINKS links gets no upgrades.
    """
    if not len(limiting) or len(topology.links) > MAX_LINKS:
        return []

    def upgrade(rows: Ints) -> Upgrade:
        after = find(_faster(topology, rows, FACTOR))
        return Upgrade(rows, find(topology).seconds_per_byte / after.seconds_per_byte)

    singles = map(upgrade, limiting[:_MOST_LINKS_TRIED, None])
    found = [max(singles, key=lambda single: round(single.gain, 6))]
    if 1 < len(limiting) < topology.live_links.sum():
        found.append(upgrade(limiting))
    return found


def _rows(bottleneck: Bottleneck) -> Ints:
    return np.unique(bottleneck.links // 2)


def _faster(topology: Topology, rows: Ints, factor: float) -> Topology:
    bandwidth = topology.bandwidth.copy()
    bandwidth[rows] *= factor
    return replace(topology, bandwidth=bandwidth)
