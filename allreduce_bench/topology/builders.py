"""The built-in topologies. Each takes the launch, then the parameters of its spec.

A new one is a function under `@register` that returns `wired(…)`, with the facts that hold for it.
"""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike

from allreduce_bench import specs
from allreduce_bench.errors import InputError
from allreduce_bench.topology import routing
from allreduce_bench.topology.graph import GB, MAX_RANKS, Topology
from allreduce_bench.topology.rates import Rate, costs, format_value

Builder = Callable[..., Topology]
BUILDERS: dict[str, Builder] = {}
LINK = 12.5


@dataclass(frozen=True)
class Launch:
    """What is known of the ranks before the spec is read."""

    ranks: int | None = None  # asked for; the spec must agree
    hosts: tuple[int, ...] = ()  # the ranks on each host
    default_ranks: int = 8

    def count(self, own: int | None = None, default: int | None = None) -> int:
        """The number of ranks, given the spec's `own` size, if it has one."""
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
        """(hosts, ranks on each), if the ranks lie on several hosts in equal numbers."""
        equal = len(self.hosts) > 1 and len(set(self.hosts)) == 1 and sum(self.hosts) == ranks
        return (len(self.hosts), self.hosts[0]) if equal else None


def build(spec: specs.Spec, launch: Launch) -> Topology:
    """The topology of a spec. Its name has the size filled in, then the rates that were given."""
    builder = specs.choose(spec.name, BUILDERS, "topology")
    values = specs.arguments(spec, builder, skip=1)
    try:
        topology = builder(launch, **values)
    except InputError as error:
        raise InputError(f"{spec}: {error}") from None
    layout = specs.parse_spec(topology.layout).values
    given = {key: p for key, p in specs.parameters(builder, skip=1).items() if key in values}
    keys = (key for key in given if key not in dict(layout))
    name = specs.Spec(spec.name, (*layout, *((k, format_value(k, values[k])) for k in keys)))
    rated = any(p.annotation == Rate for k, p in given.items() if k not in specs.parameters(costs))
    return replace(topology, name=str(name), rated=rated)


def _whole(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and len(text) < 10 and low <= int(text) <= high):
            raise InputError(f"'{text}' is not a whole number from {low} to {high:,}")
        return int(text)

    return parse


def _shape(text: str) -> tuple[int, ...]:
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
    """Register `build`, and give it the parameters of `costs` after its own."""
    own, shared = inspect.signature(build), inspect.signature(costs).parameters

    @functools.wraps(build)
    def with_costs(launch: Launch, **values: Any) -> Topology:
        given = {key: values.pop(key) for key in shared if key in values}
        return replace(build(launch, **values), costs=costs(**given))

    signature = own.replace(parameters=[*own.parameters.values(), *shared.values()])
    with_costs.__signature__ = signature  # type: ignore[attr-defined]
    BUILDERS[build.__name__] = with_costs
    return with_costs


def wired(
    layout: str,
    shape: tuple[int, ...],
    router: routing.Router,
    rates: ArrayLike,
    helpers: Sequence[str] = (),
    switches: Sequence[str] = (),
    **facts: Any,
) -> Topology:
    """`layout` is the spec with its size filled in, and `rates` are the router's links' GB/s."""
    ranks, labels = math.prod(shape), (*helpers, *switches)
    return Topology(
        name=layout,
        kind=layout.partition(":")[0],
        shape=shape,
        ranks=ranks,
        helpers=tuple(range(ranks, ranks + len(helpers))),
        nodes=ranks + len(labels),
        router=router,
        bandwidth=np.full(len(router.links), GB) * np.asarray(rates),
        layout=layout,
        labels=labels,
        **facts,
    )


def _divisor(count: int, limit: int) -> int:
    """The largest divisor of `count` up to `limit`, or 1."""
    return max(d for d in range(1, max(limit, 1) + 1) if count % d == 0)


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
    layout, rates = f"rail:servers={servers},gpus={gpus}", np.repeat([intra, nic], ranks)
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
