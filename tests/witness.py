"""A plugin that notes what each of the library's algorithms computed and sent, and breaks some.

BREAK lists them, as `ring=crash,rabenseifner=hang`. They break only above 1K, and on rank 1.
"""

import json
import os
import time

from allreduce_bench import algorithm
from allreduce_bench.bench.measure.series import Series
from allreduce_bench.bench.measure.worker import Worker
from allreduce_bench.bench.measure.workspace import Workspace
from allreduce_bench.bench.vendors.mpi_calls import MpiCalls
from allreduce_bench.runtime.collective import Direct

_time, _inspect, _result, _forced = Worker.time, Workspace.inspect, Series.result, MpiCalls.forced
_BROKEN = dict(each.split("=") for each in os.environ.get("BREAK", "").split(",") if each)


@algorithm
def unused(group, context):
    yield from ()


def _note(kind, forced, size, value):
    with open("witness.jsonl", "a") as log:
        print(json.dumps([kind, str(forced or "default"), size, value]), file=log)


def _timed(self, command):
    self.workspaces[0].last = self.workspaces[0].calls[command.number]
    return _time(self, command)


def _inspected(self, whole):
    finding, is_first = _inspect(self, whole), self._node == 0
    if is_first and self._inputs.pattern == "random" and hasattr(self.last, "forced"):
        _note("sum", self.last.forced, self.result.size, finding.digest)
    return finding


def _ended(self, row, coordinator):
    if self.link_bytes is not None and self.case.is_vendor:
        _note("links", self.case.forced, self.case.size, self.link_bytes.tolist())
    return _result(self, row, coordinator)


def _breaking(self, forced, operands, reduction):
    collective, how = _forced(self, forced, operands, reduction), _BROKEN.get(forced.name)

    def call():
        if self.transport.members.node == 1 and how != "wrong":
            os._exit(9) if how == "crash" else time.sleep(600)
        collective()
        if self.transport.members.node == 1:
            operands.output.zero()

    return Direct(operands, call) if how and operands.output.size > 1024 else collective


Worker.time, Workspace.inspect, Series.result, MpiCalls.forced = (
    _timed,
    _inspected,
    _ended,
    _breaking,
)
