"""Made-up timings of pairs on the emulated fabric, as a machine with idle cores would give them.

With them, what a test finds to be slow does not depend on what else the machine is doing.
"""

from itertools import pairwise

from allreduce_bench.bench.cluster.fabric.network import Fabric
from allreduce_bench.bench.measure import pairs

ROUND_TRIP = 2e-4  # seconds that an empty exchange takes


def make_up_pair_timings():
    """In this process, let an exchange take as long as the fabric's links make it take.

    Each pair still exchanges a short message. A link counts as slowed only once the fabric has
    really been told to slow it.
    """
    slow, time_pairs = Fabric.slow, pairs.time_pairs

    def slow_and_remember(fabric, link, factor):
        slow(fabric, link, factor)
        vars(fabric).setdefault("slowed_by", {})[frozenset(link)] = factor

    def made_up(coordinator, planned, size, samples, *arguments, **options):
        topology, fabric = coordinator.topology, coordinator.fabric
        slowed_by = getattr(fabric, "slowed_by", {})
        trips = 2 + coordinator.setting.backend.notices

        def seconds(pair):
            hops = list(pairwise(topology.path(*pair)))
            rate = min(
                topology.bandwidth[topology.link_index(*hop)] / slowed_by.get(frozenset(hop), 1)
                for hop in hops
            )
            return float(ROUND_TRIP + trips * fabric.delays.over(len(hops)) + 2 * size / rate)

        measured = time_pairs(coordinator, planned, min(size, 1024), 1, *arguments, **options)
        return {pair: seconds(pair) for pair in measured}

    Fabric.slow, pairs.time_pairs = slow_and_remember, made_up
