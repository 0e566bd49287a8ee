"""Whether the CPU or the links limit an emulated case, from made-up readings."""

from types import SimpleNamespace

import numpy as np
import pytest

from allreduce_bench.bench.cluster.fabric.relay import Lag
from allreduce_bench.bench.measure import caveats
from allreduce_bench.bench.measure.caveats import BEATS_LINKS, CPU_BOUND, NOT_LINK_BOUND
from allreduce_bench.topology.load import load_topology

TOPOLOGY = load_topology("ring:link=1", 3)
CORES = 2


@pytest.mark.parametrize(
    ("on_links", "busy", "polls", "expected"),
    [
        (0.45, 0.75, False, [CPU_BOUND]),
        (0.45, 0.65, False, [NOT_LINK_BOUND]),
        (0.45, 1.0, True, [NOT_LINK_BOUND]),  # a library that polls is always busy
        (0.55, 1.0, False, []),
        (0.55, 0.1, False, []),
    ],
)
def test_the_cpu_is_blamed_only_if_it_was_busy_and_the_links_were_not(
    on_links, busy, polls, expected
):
    """The call takes a second. `on_links` and `busy` are shares of that."""
    assert notes(1.0, int(on_links * 1e9), busy, polls) == expected


@pytest.mark.parametrize(
    ("seconds", "link_bytes", "expected"),
    [
        (17e-6, 20_000, [BEATS_LINKS]),
        (19e-6, 20_000, []),
        (1e-3, 2_000_000, []),  # as when the first of two redundant copies ends the call
    ],
)
def test_a_short_call_that_beats_its_links_says_so(seconds, link_bytes, expected):
    assert notes(seconds, link_bytes) == expected


def notes(seconds, link_bytes, busy=0.1, polls=False):
    series = SimpleNamespace(
        lag=Lag(),
        disturbed=False,
        recent=np.full((4, TOPOLOGY.ranks), seconds),
        turns=[SimpleNamespace(wall=4.0, cpu=4.0 * CORES * busy)],
        link_bytes=np.full(2 * len(TOPOLOGY.links), link_bytes),
        case=SimpleNamespace(size=1 << 20, plans=[]),
    )
    setting = SimpleNamespace(
        processes=[SimpleNamespace(host=SimpleNamespace(cores=CORES))],
        backend=SimpleNamespace(spins=polls),
    )
    coordinator = SimpleNamespace(fabric=True, topology=TOPOLOGY, setting=setting)
    return list(caveats.of(series, coordinator, contended=[]))
