"""Simulates many first-come, first-served queues at once, with numpy arrays."""

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.schedule.steps import Ints

Floats = NDArray[np.float64]


class Queues:
    """Each of `count` servers does one job at a time, in the order in which jobs are handed in.

    A real link does not stand idle while it waits for a late message. `overtaking` models this: a
    job then waits at most as long as the server needs to work through all earlier jobs.
    """

    def __init__(self, count: int, overtaking: bool = False) -> None:
        self._free = np.full(count, -np.inf)  # when each server finishes its last job
        self._worked = np.zeros(count) if overtaking else None  # each server's total work so far
        self._last_job = np.empty(count, dtype=np.int32)

    def serve(self, server: Ints, ready: Floats, work: Floats) -> Floats:
        """Queue a batch of jobs, and return the time at which each job ends.

        Job i takes `work[i]` seconds on `server[i]`. It starts at `ready[i]`, or later if its
        server is still busy.
        """
        start = np.maximum(ready, self._free[server])
        job = np.arange(len(server), dtype=np.int32)
        self._last_job[server] = job
        if (self._last_job[server] == job).all():  # no server has two jobs
            self._free[server] = end = start + work
            if self._worked is not None:
                self._worked[server] = worked = self._worked[server] + work
                np.minimum(end, ready + worked, out=end)
            return end

        # Some server has several jobs. Sort the jobs by server, keeping each server's order.
        keys = server.astype(np.int64) << 32 | job
        keys.sort()
        server, order = keys >> 32, keys & 0xFFFFFFFF
        # For one server, end[i] = max(start[i], end[i-1]) + work[i]. Unrolled, end[i] is the total
        # work up to job i, plus the largest (start[j] - work before j) among the jobs j <= i.
        # That running maximum must start afresh at each server. Complex numbers compare by their
        # real part first, so putting the server in the real part achieves this in one numpy call.
        work = work[order]
        total = np.cumsum(work)
        before, slack = total - work, np.empty(len(job), dtype=np.complex128)
        slack.real, slack.imag = server, start[order] - before
        ended = total + np.maximum.accumulate(slack).imag
        np.maximum.at(self._free, server, ended)
        if self._worked is not None:
            before[1:] *= server[1:] != server[:-1]  # zero except at each server's first job
            worked = self._worked[server] + (total - np.maximum.accumulate(before))
            np.maximum.at(self._worked, server, worked)
            np.minimum(ended, ready[order] + worked, out=ended)
        end = np.empty_like(total)
        end[order] = ended
        return end
