"""Names the links that limit an allreduce, and finds what faster links would gain."""

from dataclasses import dataclass, replace

import numpy as np

from allreduce_bench.topology.graph import Topology
from allreduce_bench.topology.routing import Ints

FACTOR = 2  # an upgrade makes a link so many times as fast
MAX_LINKS = 512  # each upgrade takes a new search for the bound, so larger networks get none
_MOST_LINKS_TRIED = 6
_MOST_TIES = 16
_SLIGHTLY = 1 + 1e-4


@dataclass(frozen=True, eq=False)
class Upgrade:
    """An upgrade multiplies the bandwidth of some links by FACTOR."""

    rows: Ints  # of `Topology.links`
    gain: float  # the bound before the upgrade, over the bound after it


def limiting_links(topology: Topology) -> Ints:
    """Return the bottleneck of an allreduce, as rows of `topology.links`, the fastest link first.

    Where several bottlenecks are equally tight, the links of all of them are returned, as far as a
    short search finds them.
    """
    rows = _rows(topology)
    for _ in range(_MOST_TIES if len(topology.links) <= MAX_LINKS else 0):
        if len(rows) in (0, topology.live_links.sum()):
            break
        eased = _faster(topology, rows, _SLIGHTLY)
        if eased.bound(1) * (1 + 1e-8) < topology.bound(1):
            break
        rows = np.union1d(rows, _rows(eased))
    return rows[np.argsort(-topology.bandwidth[rows], kind="stable")]


def upgrades(topology: Topology, limiting: Ints) -> list[Upgrade]:
    """Return up to two upgrades of the bottleneck, whose links are the rows `limiting`.

    The first upgrade speeds up the single link that gains most, among the first few of `limiting`.
    The second speeds up all of `limiting`. It is left out if the bottleneck is one link, or all
    links. A network of more than MAX_LINKS links gets no upgrades.
    """
    if not len(limiting) or len(topology.links) > MAX_LINKS:
        return []

    def upgrade(rows: Ints) -> Upgrade:
        return Upgrade(rows, topology.bound(1) / _faster(topology, rows, FACTOR).bound(1))

    singles = map(upgrade, limiting[:_MOST_LINKS_TRIED, None])
    found = [max(singles, key=lambda single: round(single.gain, 6))]
    if 1 < len(limiting) < topology.live_links.sum():
        found.append(upgrade(limiting))
    return found


def _rows(topology: Topology) -> Ints:
    return np.unique(topology.allreduce_bottleneck.links // 2)


def _faster(topology: Topology, rows: Ints, factor: float) -> Topology:
    bandwidth = topology.bandwidth.copy()
    bandwidth[rows] *= factor
    return replace(topology, bandwidth=bandwidth)
