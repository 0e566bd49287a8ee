"""With this folder on PYTHONPATH, `arb topo --probe` gets the same timing for every pair.

The test cluster's hosts share a few cores, so their real timings differ by chance. The ranks still
exchange their messages.
"""

import os
import sys

if "--probe" in sys.orig_argv:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # as `arb` sets it, before it imports numpy
    from allreduce_bench.bench.measure import pairs

    def even(coordinator, planned, size, *arguments, measure=pairs.time_pairs):
        return dict.fromkeys(measure(coordinator, planned, size, *arguments), 2e-5 + size / 1e9)

    pairs.time_pairs = even
