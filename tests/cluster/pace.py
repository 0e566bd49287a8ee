"""A plugin that makes a sweep last ten seconds or more on any machine, for a test to strike it.

Until the shared folder has a file `hurry`, the ranks wait for the first one at each turn.
"""

import os
import time
from pathlib import Path

from allreduce_bench import algorithm
from allreduce_bench.bench.measure.worker import Worker

_time = Worker.time


@algorithm
def unused(group, context):
    yield from ()


def _paced(self, command):
    members, hurry = self._backend.members, Path(os.environ["CLUSTER"], "work/hurry")
    if members.node == members.nodes[0] and not hurry.exists():
        time.sleep(0.04)
    return _time(self, command)


Worker.time = _paced
