"""Rings that leave a server after only `group` of its GPUs, and always along a rail.

The usual rings cross a whole server before they leave it, which saturates its inside while the
NICs idle. Cutting it into logical nodes of g GPUs moves load onto the NICs.

Source: our reconstruction of Nan et al., Rail: ReArranging Inter-GPU Links for GPU-Centric
Clusters, IEEE Trans. Networking, 2026. Restrictions: servers on rails; g divides G.
Cost: g rings of 2(p−1) steps; busbw = min(B_intra·g/(g−1), B_nic·g). With g = 1, or g = 2 on an
odd number of servers, the last server relays one hop of each lap. In a large cluster the rings
span one `pod` of servers, and each shard then rings the pods along its rail.
"""

from dataclasses import replace
from itertools import pairwise
from typing import Annotated

import numpy as np

from allreduce_bench.algorithms.ring import nested_rings, ring_along
from allreduce_bench.algorithms.shared.context import Context, Count, algorithm, planned, within
from allreduce_bench.errors import Unsupported
from allreduce_bench.schedule.combinators import parallel, reordered
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Group, Ints, Pattern

Mix = dict[int, float]  # the share of the data that each size of logical node carries
LONGEST_FLAT_RING = 512  # ranks; beyond it a ring's latency calls for pods
POD_RANKS = 128
MAX_GROUP = 256  # and as many rings


@algorithm
def rail(
    ranks: Group,
    context: Context,
    group: Annotated[int, within(1, MAX_GROUP)] | None = None,
    pod: Count | None = None,
) -> Plan:
    """Rings through a few GPUs of each server, so that NICs and NVLink are both busy."""
    if not context.topology.rails:
        raise Unsupported("rail needs servers of GPUs; use --topo rail:servers=2,gpus=4")
    servers, gpus = context.topology.shape
    sizes = [g for g in _divisors(gpus) if group in (None, g) and g <= MAX_GROUP]
    if not sizes:
        fitting = ", ".join(map(str, _divisors(gpus)))
        raise Unsupported(f"rail:group must divide the {gpus} GPUs of a server; use {fitting}")

    whole = len(ranks) == servers * gpus
    pods = [s for s in _divisors(servers) if whole and not _relays(s, gpus, sizes[-1])]
    if pod is None and len(ranks) > LONGEST_FLAT_RING:
        pod = max((s for s in pods if 1 < s <= max(2, POD_RANKS // gpus)), default=None)
    if (pod := pod or servers) != servers:
        if pod not in pods:
            raise Unsupported(
                f"rail:pod must divide the {servers} servers, with no dead rank and no ring that "
                "relays; leave it out, or use an even pod with a group of 2 or more"
            )
        sizes = [g for g in sizes if not _relays(pod, gpus, g)]
    mix = _cheapest(context, sizes, pod, context.size(ranks))

    rings = [_ring(walk(pod, gpus, g, c), servers // pod, ranks) for g in mix for c in range(g)]
    weights = [share / g for g, share in mix.items() for _ in range(g)]
    first, *others = mix
    name = f"rail:group={first}" + (f",pod={pod}" if pod != servers else "")
    remarks = [f"{mix[g]:.0%} of the data in group={g}" for g in others]
    return planned(name, parallel(rings, weights), ranks).remarked(*remarks)


def walk(servers: int, gpus: int, size: int, ring: int) -> Ints:
    """Return the ranks in the order in which ring number `ring` visits them.

    The ring visits `size` GPUs of one server, and then follows a rail to the next server.
    """
    if servers == 1 or gpus == 1:
        return np.arange(servers * gpus)
    # A ring enters server s at offset entries[s], and leaves it where it enters the next.
    between = [2 - s % 2 if size > 2 else s % size for s in range(1, servers)]
    entries, lap = [0, *between, size], []
    for server, (entry, leave) in enumerate(pairwise(entries)):
        own = range(1, size + 1) if server == servers - 1 else range(size)
        offsets = dict.fromkeys([entry, *(x for x in own if x != leave), leave])
        lap += [(server, offset) for offset in offsets]
    return np.array(
        [s * gpus + (ring + start + x) % gpus for start in range(0, gpus, size) for s, x in lap]
    )


def _relays(servers: int, gpus: int, size: int) -> bool:
    """Return whether a ring that visits `size` GPUs per server must pass some rank twice.

    On the second visit, that rank only forwards the data.
    """
    return min(servers, gpus) > 1 and (size == 1 or (size == 2 and servers % 2 == 1))


def _ring(stops: Ints, pods: int, ranks: Group) -> Pattern:
    """Return the pattern of one ring through the ranks `stops`.

    A pod is a set of consecutive servers. With several `pods`, each pod runs this ring, and a
    second level of rings joins the pods.
    """
    if pods > 1:
        order = np.add.outer(np.arange(pods) * len(stops), stops).ravel()
        return reordered(order, nested_rings([len(stops), pods]))
    # Drop dead ranks from the walk, and then any hop from a rank to itself.
    members = np.searchsorted(ranks.node, stops[np.isin(stops, ranks.node)])
    moving = members != np.roll(members, 1)
    return ring_along(members[moving] if moving.any() else members[:1])


def _cheapest(context: Context, sizes: list[int], pod: int, size: int) -> Mix:
    """Return the share of the data to send with each `group` size, for the least estimated time.

    The `group` size is how many GPUs a ring visits before it leaves a server. The result has one of
    `sizes`, or two of them in the shares that keep NICs and NVLink equally busy.
    """
    servers, gpus = context.topology.shape
    if pod == 1 or gpus == 1:
        return {sizes[0]: 1.0}
    between = replace(context, topology=context.topology.assumed).bandwidth_between
    intra, nic = between(0, 1), between(0, gpus)
    mixes: list[Mix] = [{g: 1.0} for g in reversed(sizes)]
    for small, large in pairwise(sizes):
        share = (nic / (intra + nic) - 1 / large) / (1 / small - 1 / large)
        if 0 < share < 1:
            mixes.append({small: share, large: 1 - share})

    def cost(mix: Mix) -> float:
        on_nic = sum(share / g for g, share in mix.items())
        relayed = sum(share / g for g, share in mix.items() if _relays(pod, gpus, g))
        length, costs = pod * gpus, context.costs
        steps = 2 * (length - 1) + 2 * (servers // pod - 1)
        per_byte = max((1 - on_nic + relayed) / intra, on_nic / nic)
        messages = steps * (costs.latency + sum(mix) * context.overhead)
        return messages + 2 * (length - 1) / length * size * per_byte

    return min(mixes, key=cost)


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
