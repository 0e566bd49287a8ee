"""This module starts `arb` with MPI ranks that run the C loop after each of `vendor`'s turns.

On a virtual machine, a call's time depends on where the host has put the cores and the buffers, and
can differ threefold between launches. So only turns within one launch, on the same buffers, can
show whether two loops agree to 15%.
"""

import ctypes
import json
import os
import runpy
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

from allreduce_bench.bench.launch import child, mpiexec
from allreduce_bench.bench.measure.commands import Time, Times
from allreduce_bench.bench.measure.worker import Worker
from allreduce_bench.elements import ITEMSIZE

from .harness import ROOT

_LIBRARY, _LOG = "IN_TURNS_LIBRARY", "IN_TURNS_LOG"


def in_turns(library: Path, log: Path) -> dict[str, Any]:
    """Return the keywords with which `harness.arb` takes turns with the C loop in `library`.

    The C loop's samples are added to the file `log`.
    """
    variables = {_LIBRARY: str(library), _LOG: str(log), "PYTHONPATH": str(ROOT / "scripts")}
    return {"start": ("-m", __name__), **variables}


def logged_times(log: Path) -> dict[str, dict[int, float]]:
    """Return the C loop's median time in µs, by collective and size."""
    samples: dict[str, dict[int, list[float]]] = {}
    for line in log.read_text().splitlines():
        collective, size, seconds = json.loads(line)
        samples.setdefault(collective, {}).setdefault(size, []).extend(seconds)
    return {
        collective: {size: median(seconds) * 1e6 for size, seconds in by_size.items()}
        for collective, by_size in samples.items()
    }


class _TakingTurns(Worker):
    def time(self, command: Time) -> Times:
        """Time `vendor` as usual, and then take as many samples of the C loop."""
        times = super().time(command)
        if command.calls == 1:  # a validation or a warm-up
            return times
        work, operands = self.workspaces[0].work, self.workspaces[0].operands
        count = work.count if work.collective.has_data else 0
        data = max(operands.input, operands.output, key=lambda buffer: buffer.size)
        seconds = (ctypes.c_double * command.samples)()
        rank = ctypes.CDLL(os.environ[_LIBRARY]).take_turn(
            work.collective.name.encode(),
            ctypes.c_void_p(data.address),
            ctypes.c_void_p(operands.output.address),
            count,
            command.calls,
            command.samples,
            seconds,
        )
        if rank == 0:
            kept = seconds[1:] or seconds[:]  # arb also drops the first of a turn's samples
            size = count * ITEMSIZE[work.dtype]
            with open(os.environ[_LOG], "a") as log:
                print(json.dumps([work.collective.name, size, kept]), file=log)
        return times


if __name__ == "__main__":
    if child.TICKET in os.environ:
        with mock.patch(f"{Worker.__module__}.Worker", _TakingTurns):
            runpy.run_module(child.__name__, run_name="__main__")
    else:
        from allreduce_bench.cli import main

        with mock.patch.object(mpiexec, "workers", partial(mpiexec.workers, module=__spec__.name)):
            main()
