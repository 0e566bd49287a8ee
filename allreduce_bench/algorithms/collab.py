"""The host CPU as a second path: one part of the buffer goes GPU to GPU, the rest through the host.

Source: Sojoodi et al., Collaborative Bandwidth-Efficient Intra-Node Allreduce, IPDPSW 2025; the
ring for more than two GPUs is ours. Restrictions: GPUs with their host.
Cost: with the host's share θ, max((1−θ)M/B_d, θM/B_h) once the pipelines are full. B_d is
B·p/(2(p−1)), and B_h the lower of PCIe and the CPU's reduction rate over p inputs. Both paths
finish together at θ = B_h/(B_d+B_h), for a gain of 1 + B_h/B_d.
"""

from itertools import starmap
from typing import Annotated

from allreduce_bench.algorithms.oneshot import exchange
from allreduce_bench.algorithms.ring import ring_allreduce, ring_order
from allreduce_bench.algorithms.shared.context import (
    MAX_CHUNKS,
    Chunks,
    Context,
    algorithm,
    best_chunks,
    planned,
    within,
)
from allreduce_bench.errors import Unsupported
from allreduce_bench.schedule.combinators import parallel, pipelined
from allreduce_bench.schedule.halves import HALVES
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Group, Schedule, add, copy

WINDOW = 4  # chunks under way on each path: one each going out, being reduced, coming back, queued


@algorithm(without=HALVES)
def collab(
    group: Group,
    context: Context,
    share: Annotated[float, within(0, 1, float)] | None = None,
    chunks: Chunks | None = None,
) -> Plan:
    """GPU links and the host CPU each reduce a share of the buffer, at once."""
    topology = context.topology
    if (host := topology.host) is None:
        raise Unsupported(
            "collab needs GPUs with their host; use --topo nvlink:gpus=2, without --groups"
        )
    if len(group) == 1:
        return planned("collab:share=0", ring_allreduce, group)
    group = Group.of(ring_order(topology)[0], group.count)  # links need not follow the numbers

    def through_host(gpus: Group) -> Schedule:
        yield [add(gpus, to=gpus.on(host))]
        yield [copy(gpus.on(host), to=gpus)]

    size, costs, gpus = context.size(group), context.costs, len(group)
    ring = zip(group.node.tolist(), group.shift(1).node.tolist())
    device_time = size * 2 * (gpus - 1) / gpus / min(starmap(context.bandwidth_between, ring))
    host_time = size / min(context.bandwidth_between(0, host), costs.reduce_rate / gpus)
    if share is None:  # a detour round a cut link runs over the other path
        share = 0 if topology.dead_links else _balanced(device_time, host_time, context, gpus)
    direct, depth = (exchange, 1) if gpus == 2 else (ring_allreduce, 2 * (gpus - 1))

    # Work is issued in step order, so the paths keep pace only if each starts a chunk per step.
    fill = share * host_time + (1 - share) * size / costs.reduce_rate
    messages = 0  # per chunk
    if share > 0:
        messages += gpus
    if share < 1:
        messages += depth
    chunks = chunks or best_chunks(fill, messages * costs.overhead, group.count)
    paths = [
        pipelined(direct, chunks, min(chunks, max(WINDOW, depth))),
        pipelined(through_host, chunks, min(chunks, WINDOW)),
    ]
    name = f"collab:share={share:g},chunks={chunks}"
    return planned(name, parallel(paths, [1 - share, share]), group)


def _balanced(device_time: float, host_time: float, context: Context, gpus: int) -> float:
    """Return the share of the buffer that the host should reduce, so both paths end together.

    `device_time` is the seconds that the GPU-to-GPU path would need for the whole buffer, and
    `host_time` the same for the path through the host.
    """
    costs, share = context.costs, 0.0
    if not device_time:
        return share
    for _ in range(4):  # iterate, since the time to fill the host's pipeline depends on its share
        chunks = best_chunks(share * host_time, gpus * costs.overhead, MAX_CHUNKS)
        later = costs.latency + gpus * costs.overhead  # the host path has one leg more
        share = max(0, device_time - later) / (device_time + host_time * (1 + 1 / chunks))
    return round(share, 2)
