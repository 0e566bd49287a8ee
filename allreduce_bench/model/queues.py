"""Many first-come, first-served queues, advanced together."""

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.schedule.steps import Ints

Floats = NDArray[np.float64]


class Queues:
    """`count` servers. Each does one job at a time, in the order handed in.

    A link does not stand idle for a job that is late. So with `overtaking`, a job waits no longer
    than its server has work for all the jobs before it.
    """

    def __init__(self, count: int, overtaking: bool = False) -> None:
        self._free = np.full(count, -np.inf)
        self._worked = np.zeros(count) if overtaking else None
        self._last_job = np.empty(count, dtype=np.int32)

    def serve(self, server: Ints, ready: Floats, work: Floats) -> Floats:
        """When each job ends. It starts once it is ready and its server is free."""
        start = np.maximum(ready, self._free[server])
        job = np.arange(len(server), dtype=np.int32)
        self._last_job[server] = job
        if (self._last_job[server] == job).all():  # no server has two jobs
            self._free[server] = end = start + work
            if self._worked is not None:
                self._worked[server] = worked = self._worked[server] + work
                np.minimum(end, ready + worked, out=end)
            return end

        keys = server.astype(np.int64) << 32 | job
        keys.sort()
        server, order = keys >> 32, keys & 0xFFFFFFFF
        # end[i] = max(start[i], end[i-1]) + work[i] unrolls to the work up to i, plus the largest
        # start[j] less the work before j. Complex numbers compare by their real part first, so
        # one running maximum starts afresh at each server.
        work = work[order]
        total = np.cumsum(work)
        before, slack = total - work, np.empty(len(job), dtype=np.complex128)
        slack.real, slack.imag = server, start[order] - before
        ended = total + np.maximum.accumulate(slack).imag
        np.maximum.at(self._free, server, ended)
        if self._worked is not None:
            before[1:] *= server[1:] != server[:-1]  # kept at each server's first job
            worked = self._worked[server] + (total - np.maximum.accumulate(before))
            np.maximum.at(self._worked, server, worked)
            np.minimum(ended, ready[order] + worked, out=ended)
        end = np.empty_like(total)
        end[order] = ended
        return end
