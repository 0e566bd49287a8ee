"""The built-in topologies, each of which is built by one function.

A builder takes the `Launch`, and then the parameters of its spec. To add a topology, write such a
function under `@register`. It returns `wired(…)`, with the facts of `Topology` that hold for it.
`arb list` prints the first line of its docstring.
"""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike

from allreduce_bench import specs
from allreduce_bench.errors import InputError
from allreduce_bench.topology import routing, switched
from allreduce_bench.topology.graph import GB, MAX_RANKS, Topology
from allreduce_bench.topology.placement import with_placement
from allreduce_bench.topology.rates import Rate, costs, format_value

Builder = Callable[..., Topology]
BUILDERS: dict[str, Builder] = {}
LINK = 12.5  # the default GB/s of a link, which is 100 Gbit/s
MAX_LINKS = 1 << 21


@dataclass(frozen=True)
class Launch:
    """A launch holds what is known about the ranks before the topology's spec is read."""

    ranks: int | None = None  # the number of ranks that was asked for; the spec must agree
    hosts: tuple[int, ...] = ()  # the number of ranks on each host
    default_ranks: int = 8

    def count(self, own: int | None = None, default: int | None = None) -> int:
        """Return the number of ranks that the topology gets.

        The number is the first of these that is not None: `own`, which is the size in the
        topology's spec; `self.ranks`, which the user asked for; the builder's `default`; and
        `self.default_ranks`. Raise InputError if `own` and `self.ranks` disagree, or if the number
        is out of range.
        """
        if own is not None and self.ranks not in (None, own):
            raise InputError(
                f"it has {own} ranks, but {self.ranks} were asked for; make them agree, or leave "
                "one of them out"
            )
        count = next(n for n in (own, self.ranks, default, self.default_ranks) if n is not None)
        if not 1 <= count <= MAX_RANKS:
            raise InputError(f"{count:,} ranks are outside the limits; use 1 to {MAX_RANKS:,}")
        return count

    def host_shape(self, ranks: int) -> tuple[int, int] | None:
        """Return (hosts, ranks per host), or None unless several hosts share `ranks` equally."""
        equal = len(self.hosts) > 1 and len(set(self.hosts)) == 1 and sum(self.hosts) == ranks
        return (len(self.hosts), self.hosts[0]) if equal else None


def build(spec: specs.Spec, launch: Launch) -> Topology:
    """Build the built-in topology that `spec` names.

    The topology's name is the spec in a standard form: first its size, even if the user left that
    out, and then the other parameters that the user gave.
    """
    builder = specs.choose(spec.name, BUILDERS, "topology")
    values = specs.arguments(spec, builder, skip=1)
    try:
        topology = builder(launch, **values)
    except InputError as error:
        raise InputError(f"{spec}: {error}") from None
    layout = specs.parse_spec(topology.layout).values
    given = {key: p for key, p in specs.parameters(builder, skip=1).items() if p.name in values}
    others = [
        (key, format_value(key, values[parameter.name]))
        for key, parameter in given.items()
        if key not in dict(layout)
    ]
    name = specs.Spec(spec.name, (*layout, *others))
    # The cost parameter `reduce` is a Rate too, but it is not the bandwidth of a link.
    rated = any(
        parameter.annotation in (Rate, Rate | None)
        for key, parameter in given.items()
        if key not in specs.parameters(costs)
    )
    return replace(topology, name=str(name), rated=rated)


def _whole(low: int, high: int) -> Callable[[str], int]:
    """Return a parser for whole numbers from `low` to `high`."""

    def parse(text: str) -> int:
        if not (text.isdecimal() and len(text) < 10 and low <= int(text) <= high):
            raise InputError(f"'{text}' is not a whole number from {low} to {high:,}")
        return int(text)

    return parse


def _shape(text: str) -> tuple[int, ...]:
    """Parse a shape such as '4x4' or '2x4x8'."""
    sizes = text.lower().replace("×", "x").split("x")
    if len(sizes) > 16:
        raise InputError(f"{len(sizes)} dimensions are above the limit of 16")
    try:
        return tuple(_whole(1, MAX_RANKS)(size.strip()) for size in sizes)
    except InputError as error:
        raise InputError(f"{error}; write a shape as 4x4 or 2x4x8") from None


Count = Annotated[int, _whole(1, MAX_RANKS)]
Dim = Annotated[int, _whole(0, MAX_RANKS.bit_length() - 1)]
Radix = Annotated[int, _whole(2, MAX_RANKS)]
Shape = Annotated[tuple[int, ...], _shape]


def register(build: Builder) -> Builder:
    """Register the function `build` as a built-in topology, under the function's name.

    The registered builder also takes the parameters that every topology has: those of `costs`, such
    as `latency`, and those of `with_placement`.
    """
    signature = inspect.signature(build)
    cost_parameters = specs.parameters(costs)
    placement_parameters = specs.parameters(with_placement, skip=1)

    @functools.wraps(build)
    def builder(launch: Launch, **values: Any) -> Topology:
        given_costs = {key: values.pop(key) for key in cost_parameters if key in values}
        given_placement = {key: values.pop(key) for key in placement_parameters if key in values}
        topology = replace(build(launch, **values), costs=costs(**given_costs))
        return with_placement(topology, **given_placement)

    every = [
        *signature.parameters.values(),
        *cost_parameters.values(),
        *placement_parameters.values(),
    ]
    builder.__signature__ = signature.replace(parameters=every)  # type: ignore[attr-defined]
    BUILDERS[build.__name__] = builder
    return builder


def wired(
    layout: str,
    shape: tuple[int, ...],
    router: routing.Router,
    rates: ArrayLike,
    helpers: Sequence[str] = (),
    switches: Sequence[str] = (),
    **facts: Any,
) -> Topology:
    """Return the topology that has the links and routes of `router`.

    `layout` is the topology's spec with its size filled in. `rates` is the GB/s of each of the
    router's links, or one number for all. `helpers` and `switches` name the nodes that follow the
    ranks. `facts` are further fields of `Topology`, such as `grid=True`.
    """
    ranks, labels = math.prod(shape), (*helpers, *switches)
    bandwidth = np.full(len(router.links), GB) * np.asarray(rates)
    return Topology(
        name=layout,
        kind=layout.partition(":")[0],
        shape=shape,
        ranks=ranks,
        helpers=tuple(range(ranks, ranks + len(helpers))),
        nodes=ranks + len(labels),
        router=router,
        bandwidth=bandwidth,
        built_rates=bandwidth,
        layout=layout,
        labels=labels,
        **facts,
    )


def _divisor(count: int, limit: int) -> int:
    """Return the largest divisor of `count` that is at most `limit`, or 1 if there is none."""
    return max(d for d in range(1, max(limit, 1) + 1) if count % d == 0)


def _nested(ranks: int, *spans: int) -> tuple[int, ...]:
    """Return a shape that arranges `ranks` in nested groups, each of them under one switch.

    Where switches form groups, as in a dragonfly, the shape also has an axis for those groups.

    Each of `spans` is the number of ranks under one switch, or in one group of switches. The last
    switch may be only partly filled, so a group's size is the greatest common divisor of the span
    and `ranks`.
    """
    sizes = {1, ranks, *(math.gcd(span, ranks) for span in spans if span < ranks)}
    return tuple(b // a for a, b in itertools.pairwise(sorted(sizes)))[::-1] or (1,)


@register
def full(launch: Launch, link: Rate = LINK) -> Topology:
    """One port per rank on a non-blocking crossbar that does not reduce."""
    ranks = launch.count()
    shape = launch.host_shape(ranks) or (ranks,)
    return wired("full", shape, routing.Star(ranks), link, switches=["crossbar"], crossbar=True)


@register
def ring(launch: Launch, link: Rate = LINK) -> Topology:
    """Each rank linked to the next, and the last to the first."""
    shape = (launch.count(),)
    return wired("ring", shape, routing.Grid(shape), link, grid=True)


@register
def hypercube(launch: Launch, dim: Dim | None = None, link: Rate = LINK) -> Topology:
    """2^dim ranks, linked where their numbers differ in one bit."""
    ranks = launch.count(None if dim is None else 1 << dim, default=8)
    dim = ranks.bit_length() - 1
    if ranks != 1 << dim:
        raise InputError(
            f"it needs a power of two ranks, not {ranks}; use {1 << dim} or {2 << dim}, or a torus"
        )
    return wired(f"hypercube:dim={dim}", (2,) * dim, routing.Cube(dim), link, grid=True, cube=True)


@register
def torus(launch: Launch, shape: Shape | None = None, link: Rate = LINK) -> Topology:
    """A grid that wraps round in every dimension, as shape=4x4."""
    ranks = launch.count(math.prod(shape) if shape else None, default=16)
    if not shape:
        rows = _divisor(ranks, math.isqrt(ranks))
        shape = (rows, ranks // rows)
    layout = f"torus:shape={'x'.join(map(str, shape))}"
    return wired(layout, shape, routing.Grid(shape), link, grid=True)


@register
def switch(launch: Launch, radix: Radix = 8, link: Rate = LINK) -> Topology:
    """A tree of switches that can reduce, each with up to radix children."""
    ranks = launch.count()
    tree = routing.Tree(ranks, radix)
    helpers = [f"switch {node}" for node in range(ranks, len(tree.links) + 1)]
    return wired(f"switch:radix={radix}", (ranks,), tree, link, helpers)


@register
def rail(
    launch: Launch,
    servers: Count | None = None,
    gpus: Count | None = None,
    intra: Rate = 200,
    nic: Rate = 50,
) -> Topology:
    """Servers of GPUs on a switch each; GPU i of every server has a NIC on rail i."""
    hosts = len(launch.hosts) if len(launch.hosts) > 1 else None
    ranks = launch.count(
        servers * gpus if servers and gpus else None, default=(servers or 2) * (gpus or 4)
    )
    if hosts and not servers and not gpus:
        if len(set(launch.hosts)) > 1:
            raise InputError(
                f"the hosts hold {', '.join(map(str, launch.hosts))} ranks; launch the same number "
                "on each, or give servers and gpus"
            )
        servers = hosts
    if ranks % (given := servers or gpus or 1):
        raise InputError(f"{ranks} ranks are no multiple of {given}; change one of them")
    gpus = gpus or (ranks // servers if servers else _divisor(ranks, min(8, ranks // 2)))
    servers = ranks // gpus
    switches = [f"server {s}" for s in range(servers)] + [f"rail {g}" for g in range(gpus)]
    layout = f"rail:servers={servers},gpus={gpus}"
    rates = np.repeat([intra, nic], ranks)
    router = routing.Rails(servers, gpus)
    return wired(layout, (servers, gpus), router, rates, switches=switches, rails=True)


@register
def nvlink(
    launch: Launch, gpus: Count | None = None, link: Rate = 150, pcie: Rate = 50
) -> Topology:
    """One server: two GPUs linked directly, or more on a switch, and their host CPU over PCIe."""
    gpus = launch.count(gpus, default=2)
    server = routing.Server(gpus)
    rates = np.where(server.links[:, 1] == gpus, pcie, link)
    switches = ["nvswitch"] if gpus > 2 else []
    return wired(f"nvlink:gpus={gpus}", (gpus,), server, rates, ["host"], switches)


@register
def fattree(
    launch: Launch,
    leaf: Count = 32,
    taper: float = 1,
    link: Rate = LINK,
    uplink: Rate | None = None,
) -> Topology:
    """Two levels of switches: leaf ranks on each leaf, and leaf/taper spines."""
    spines = round(leaf / taper) if taper >= 1 else 0
    if not spines or not math.isclose(spines * taper, leaf, rel_tol=1e-3):
        fitting = ", ".join([str(n) for n in range(1, leaf + 1) if leaf % n == 0][:12])
        raise InputError(
            f"taper must be 1 or more, and leave a whole number of spines, {leaf}/taper; "
            f"use one of {fitting}"
        )
    ranks = launch.count(default=2 * leaf)
    tree = switched.FatTree(ranks, leaf, spines)
    switches = [f"leaf {n}" for n in range(tree.leaves)]
    switches += [f"spine {n}" for n in range(tree.spines)]
    layout = f"fattree:leaf={leaf},taper={leaf / spines:g}"
    rates = np.repeat([link, uplink or link], [ranks, len(tree.links) - ranks])
    return wired(layout, _nested(ranks, leaf), tree, rates, switches=switches, tiers=(ranks,))


@register
def dragonfly(
    launch: Launch,
    p: Count = 4,
    a: Count = 8,
    h: Count = 4,
    link: Rate = LINK,
    local: Rate | None = None,
    global_: Rate | None = None,
) -> Topology:
    """Up to a·h+1 groups of a routers, each with p ranks and h links to other groups."""
    most = p * a * (a * h + 1)
    if (ranks := launch.count(default=most)) > most:
        raise InputError(
            f"its {a * h + 1:,} groups hold {most:,} ranks, not {ranks:,}; use fewer, or raise p, "
            "a or h"
        )
    groups, size, parallel = switched.Dragonfly.dimensions(ranks, p, a, h)
    counts = [ranks, groups * math.comb(size, 2), math.comb(groups, 2) * parallel]
    if sum(counts) > MAX_LINKS:
        raise InputError(
            f"{sum(counts):,} links are above the limit of {MAX_LINKS:,}; lower a or h"
        )
    router = switched.Dragonfly(ranks, p, a, h)
    return wired(
        f"dragonfly:p={p},a={a},h={h}",
        _nested(ranks, p, p * a),
        router,
        np.repeat([link, local or link, global_ or link], counts),
        switches=[f"router {g}.{r}" for g in range(groups) for r in range(size)],
        tiers=(ranks, ranks + counts[1]),
        longest=router.longest,
        meshed=True,
    )
