"""Build the levels and lanes of `hring` from the links that a topology has.

Each rank has an address, which is a sum of one offset per level. A ring at one level is the array
of that level's offsets, in the order in which the ring visits them. A lane is a list of rings, one
per level, in the order in which the lane reduces along them. A layout is a set of lanes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from allreduce_bench.algorithms.ring import nested_rings
from allreduce_bench.algorithms.shared.context import Context
from allreduce_bench.errors import Unsupported
from allreduce_bench.schedule.combinators import parallel, reordered
from allreduce_bench.schedule.steps import Ints, Pattern
from allreduce_bench.topology.cycles import hypercube_cycles
from allreduce_bench.topology.graph import Topology
from allreduce_bench.topology.search import find_cube, find_cycles

Lane = Sequence[Ints]
_MOST_SEARCHED = 128  # ranks; longer rings are slow to find, and bound by latency
_MOST_STRIDES = 8


@dataclass(frozen=True, eq=False)
class Rings:
    """This class is one layout of `hring`: its lanes, and each lane's ring at each level."""

    members: Ints  # the member of the group at each address
    lanes: Sequence[Lane]
    ports: float  # how many links of a rank the lanes keep busy
    width: int | None = None  # address bits per level, on a hypercube
    rates: Sequence[float] = ()  # each lane's bytes per second, where links may differ

    @property
    def sizes(self) -> list[int]:
        """The number of ranks in a ring at each level."""
        return [len(ring) for ring in self.lanes[0]]

    @property
    def steps(self) -> int:
        return sum(2 * (size - 1) for size in self.sizes)

    def name(self, copies: int = 1) -> str:
        """Return the name of the plan that runs this layout."""
        width = f"width={self.width}," if self.width else ""
        several = f"copies={copies}," if copies > 1 else ""
        return f"hring:{width}{several}lanes={len(self.lanes)}"

    @property
    def remark(self) -> str:
        """The sizes of the levels as text for the plan's name, or "" if `width` implies them."""
        return "" if self.width else f"levels {'x'.join(map(str, self.sizes)) or 1}"

    def first_lanes(self, count: int) -> "Rings":
        """Return this layout with only its first `count` lanes."""
        ports = max(1.0, self.ports * count / len(self.lanes))
        return replace(self, lanes=self.lanes[:count], ports=ports, rates=self.rates[:count])

    @property
    def pattern(self) -> Pattern:
        """The pattern in which every lane reduces its own slice by nested rings."""
        weights = self.rates if len(set(self.rates)) > 1 else None
        return parallel([self._pattern(lane) for lane in self.lanes], weights)

    def _pattern(self, lane: Lane) -> Pattern:
        addresses = reduce(np.add.outer, reversed(lane), np.zeros(1, np.int64)).ravel()
        return reordered(self.members[addresses], nested_rings([len(ring) for ring in lane]))

    def cost(self, context: Context, size: int) -> float:
        """Return the estimated seconds of an allreduce of `size` bytes, by hring.py's formula."""
        costs, half = context.costs, size * (1 - 1 / len(self.members))
        messages = self.steps * (costs.latency + len(self.lanes) * context.overhead)
        rate = sum(self.rates) or self.ports * context.bandwidth
        return messages + 2 * half / rate + half / costs.reduce_rate


def layouts(topology: Topology, widths: Sequence[int]) -> list[Rings]:
    """Return the arrangements of rings that `hring` should compare on `topology`.

    There is usually one for each of `widths`, the address bits per level. A torus, or a network
    with levels of its own, has only one. An irregular graph may also get rings through all ranks.
    """
    members = np.arange(len(topology.live_ranks))
    whole = len(members) == topology.ranks
    if (cube := cube_of(topology)) is not None:
        bits = range(len(cube).bit_length() - 1)
        places = np.searchsorted(topology.live_ranks, cube)
        found = [cube_layout(places, bits, min(width, len(bits))) for width in widths]
        if (topology.cube and whole) or len(widths) == 1:
            return found
        # An irregular graph can have more links than its cube, and faster ones.
        rows = topology.link_index(cube, cube[members ^ 1 << np.array(bits)[:, None]])
        slowest = topology.bandwidth[rows].min()
        rated = [replace(c, rates=[slowest * c.ports / len(c.lanes)] * len(c.lanes)) for c in found]
        return rated + flat_layouts(topology)
    if whole and topology.grid and len(members) > 1:
        axes = _axes(topology.shape[::-1])
        lanes = [
            lane
            for turn in _rotations(axes)
            for lane in _lanes([_both_directions(a) for a in turn])
        ]
        return [Rings(members, lanes, sum(len(_both_directions(axis)) for axis in axes))]
    if whole and topology.levels:
        axes = _axes(topology.levels)
        return [Rings(members, _strided(axes) if topology.meshed else [axes], 1)]
    if (topology.irregular or (topology.members and topology.direct)) and (
        flat := flat_layouts(topology)
    ):
        return flat
    return [Rings(members, [_axes(factors_of(len(members), 2**width))], 1) for width in widths]


def cube_of(topology: Topology) -> Ints | None:
    """Return the rank at each address of a hypercube in `topology`, or None if none is found.

    The result is also None if a rank is dead. Dead links are ignored.
    """
    live = topology.live_ranks
    if not 2 <= len(live) == len(topology.healthy.live_ranks):
        return None
    if topology.cube and not topology.members:
        return live
    return find_cube(topology.healthy) if topology.irregular or topology.cube else None


def cube_layout(cube: Ints, bits: Sequence[int], width: int, last: Sequence[int] = ()) -> Rings:
    """Return the rings of `hring` for a hypercube, with `width` of the address `bits` per level.

    There is a lane for every directed cycle and every rotation of `bits`. Each lane ends with one
    more level for each of the address bits in `last`.
    """
    bits, lanes = list(bits), []
    # Where all levels are alike, turning by whole levels already loads all links equally.
    stride = 1 if len(bits) % width else width
    for turn in _rotations(bits)[::stride]:
        levels = [turn[first : first + width] for first in range(0, len(bits), width)]
        levels += [[bit] for bit in last]
        lanes += _lanes([_directed(_subcube_cycles(level)) for level in levels])
    ports = len(bits) if width == 1 else len(bits) * (width - width % 2) / width
    return Rings(cube, lanes, max(ports, 1), width)


def flat_layouts(topology: Topology) -> list[Rings]:
    """Return a list with one layout whose rings each visit all ranks, or [] if none is found."""
    cycles = find_cycles(topology) if 2 < len(topology.live_ranks) <= _MOST_SEARCHED else []
    return [_flat_layout(topology, cycles)] if cycles else []


def _flat_layout(topology: Topology, cycles: Sequence[Ints]) -> Rings:
    """Return a one-level layout that runs each cycle in both directions.

    Each ring's share of the data is in proportion to the bandwidth of its slowest link.
    """
    rings = _directed(cycles)
    rates = [
        min(topology.bandwidth[links // 2].min() for _, links in topology.hops(r, np.roll(r, -1)))
        for r in rings
    ]
    lanes = [[np.searchsorted(topology.live_ranks, ring)] for ring in rings]
    return Rings(np.arange(len(rings[0])), lanes, len(rings), rates=rates)


def disjoint_layouts(topology: Topology, copies: int, width: int | None) -> list[Rings]:
    """Return one layout of rings for each of `copies` redundant copies. No two share a link.

    Raise Unsupported if the topology has too few cycles for that.
    """
    cube = cube_of(topology)
    bits = list(range(topology.ranks.bit_length() - 1))
    width = min(width or 2 * copies, len(bits))
    if cube is not None and width >= 2 * copies:
        firsts = range(0, len(bits) - 2 * copies + 1, width)  # a short rest joins the last level
        levels = [_subcube_cycles(bits[a:b]) for a, b in zip(firsts, [*firsts[1:], None])]
        owned = [[_directed(cycles[copy::copies]) for cycles in levels] for copy in range(copies)]
        lanes = [[lane for turn in _rotations(own) for lane in _lanes(turn)] for own in owned]
        return [Rings(cube, own, len(bits) / copies, width) for own in lanes]
    cycles = find_cycles(topology) if cube is None and topology.direct else []
    if len(cycles) < copies:
        raise Unsupported(
            f"hring:copies={copies} needs {copies} cycles that share no link, so levels of at "
            f"least {2 * copies} bits; use --topo hypercube:dim={2 * copies} or larger, "
            "with the default width"
        )
    return [_flat_layout(topology, cycles[copy::copies]) for copy in range(copies)]


def _subcube_cycles(bits: Sequence[int]) -> list[Ints]:
    """Return Hamiltonian cycles that share no link, in the subcube of these address bits.

    A single bit gives one pair of ranks.
    """
    cycles = hypercube_cycles(len(bits)) or [np.arange(2)]
    places, values = np.arange(len(bits)), 1 << np.array(bits)
    return [(cycle[:, None] >> places & 1) @ values for cycle in cycles]


def _both_directions(ring: Ints) -> list[Ints]:
    """Return a ring and its reverse. A ring of two ranks is its own reverse, and comes alone."""
    return [ring, ring[::-1]] if len(ring) > 2 else [ring]


def _directed(cycles: Sequence[Ints]) -> list[Ints]:
    return [ring for cycle in cycles for ring in _both_directions(cycle)]


def _strided(axes: Sequence[Ints]) -> list[Lane]:
    """Return lanes that visit the outer groups in different orders: every group, every 2nd, ….

    Where all groups are linked to each other, as in a dragonfly, the lanes then use different
    links.
    """
    inner, *outer = axes
    rings = [
        [axis[np.arange(len(axis)) * stride % len(axis)] for stride in _coprimes(len(axis))]
        for axis in outer
    ]
    lanes = range(max(map(len, rings)))
    return [[inner, *(level[lane % len(level)] for level in rings)] for lane in lanes]


def _coprimes(number: int) -> list[int]:
    return [n for n in range(1, number) if math.gcd(n, number) == 1][:_MOST_STRIDES]


def _lanes(levels: Sequence[Sequence[Ints]]) -> list[Lane]:
    """Return the fewest lanes that use every ring of every level equally often."""
    count = math.lcm(*map(len, levels))
    return [[rings[lane % len(rings)] for rings in levels] for lane in range(count)]


def _rotations(items: list) -> list[list]:
    return [items[first:] + items[:first] for first in range(len(items) or 1)]


def _axes(sizes: Sequence[int]) -> list[Ints]:
    """Return the offsets along each axis of a grid whose first axis varies fastest."""
    strides = np.cumprod([1, *sizes])
    return [np.arange(size) * stride for size, stride in zip(sizes, strides) if size > 1]


def factors_of(number: int, largest: int) -> list[int]:
    """Return the prime factors of `number`, merged while their product is at most `largest`."""
    factors: list[int] = []
    prime = 2
    while number > 1:
        if number % prime:
            prime += 1
            continue
        number //= prime
        if factors and factors[-1] * prime <= largest:
            factors[-1] *= prime
        else:
            factors.append(prime)
    return factors
