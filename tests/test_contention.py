"""Whether other programs took the ranks' cores, from made-up readings."""

from types import SimpleNamespace

import pytest

from allreduce_bench.bench.measure.commands import Usage
from allreduce_bench.bench.measure.contention import CpuTimes, Meter
from allreduce_bench.runtime.hosts import Host


@pytest.mark.parametrize(
    ("cores", "others", "contended"),
    [(2, 0.0, False), (2, 0.2, False), (2, 0.5, True), (4, 2.0, False), (4, 2.5, True)],
)
def test_other_programs_count_once_they_outgrow_the_spare_cores(cores, others, contended):
    def reading(clock):
        own, coordinator = 0.5 * clock, 0.4 * clock
        each = (2 * own + coordinator + others * clock) / cores
        usage = Usage(own, 0.0, tuple((core, each) for core in range(cores)))
        return CpuTimes(clock, coordinator, {0: usage, 1: usage})

    host = Host("a", "", cores, 0)
    meter = Meter(
        SimpleNamespace(setting=SimpleNamespace(processes=[SimpleNamespace(host=host)] * 2))
    )
    meter.read = map(reading, (0.0, 1.0)).__next__
    meter.start()
    assert meter.contended() == [host] * contended
