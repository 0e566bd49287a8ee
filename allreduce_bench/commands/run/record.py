"""What a run leaves behind: its folder, its CSV and the description that `--resume` reads."""

import importlib.metadata
import os
import platform
import re
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from allreduce_bench import __version__
from allreduce_bench.backends.registry import tuning_variables
from allreduce_bench.commands.options import Options
from allreduce_bench.commands.run.sweeps import Scene
from allreduce_bench.measure.sampling import Result
from allreduce_bench.results.csv_file import RowWriter, output
from allreduce_bench.results.folder import RunFolder
from allreduce_bench.results.pooling import pool_launches
from allreduce_bench.results.row import CASE, Row
from allreduce_bench.results.statistics import compared

_TUNING = re.compile(
    r"(TORCH_)?(NCCL|GLOO)_|(OMPI_MCA|I_MPI|MPICH|MPIR_CVAR|UCX|FI)_|OMP_NUM_THREADS"
)
_PRIVATE = re.compile(r"key|token|secret|passw|precondition|uri", re.IGNORECASE)


class Record:
    def __init__(self, options: Options, scenes: Sequence[Scene], stack: ExitStack) -> None:
        if options.resume:
            self.folder = RunFolder.reopen(options.resume, tuning_variables)
        else:
            self.folder = RunFolder.create(options.out)
            stack.callback(self.folder.discard_if_empty)
            self._describe(options, scenes)
        # A case that failed with no fault injected is what interrupted the run.
        self._done = {_key(r) for r in self.folder.rows if r.status != "failed" or r.fault}
        self._writer = RowWriter(stack.enter_context(output(options.csv))) if options.csv else None
        for row in self.folder.rows if self._writer else ():
            self._writer.add(row)  # type: ignore[union-attr]

    @property
    def rows(self) -> list[Row]:
        """The last row of each case."""
        return list({_key(row): row for row in self.folder.rows}.values())

    def lacks(self, row: Row) -> bool:
        return _key(row) not in self._done

    def add(
        self, launches: Sequence[Result], baseline: Row | None, library: str, caveat: str
    ) -> Row:
        """Pool one case's launches into a row: the worst outcome, with the times of all."""
        row = pool_launches([each.row for each in launches], [each.times_us for each in launches])
        row = replace(row, library=library, note="; ".join(filter(None, [row.note, caveat])))
        row = compared(row, baseline or (row if row.algo == "vendor" else None))
        if self.lacks(row):
            case = len(self.folder.rows)
            row = replace(row, run=self.folder.run, case=case)
            lines = (
                (case, n, *line) for n, result in enumerate(launches) for line in result.samples()
            )
            self.folder.add(row, lines)
            if self._writer:
                self._writer.add(row)
        return row

    def _describe(self, options: Options, scenes: Sequence[Scene]) -> None:
        files = [options.config, *options.plugin, *(s.setting.topology.file for s in scenes)]
        copies = {file: self.folder.keep(file).name for file in filter(None, files)}
        versions = {"arb": __version__, "python": platform.python_version()}
        for name in ("torch", "mpi4py", "numpy"):
            found = next(iter(importlib.metadata.distributions(name=name)), None)
            versions |= {name: found.version} if found else {}
        processes = max((scene.setting.processes for scene in scenes), key=len)
        self.folder.describe(
            {
                "command": ["arb", *sys.argv[1:]],
                "flags": {
                    flag: [
                        copies.get(Path(v), v) if flag in ("topo", "plugin") else v for v in values
                    ]
                    for flag, values in options.flags.items()
                },
                "versions": versions,
                "system": platform.platform(),
                "ranks": [
                    {"rank": rank, "host": process.host.name, "device": process.device}
                    for rank, process in enumerate(processes)
                ],
                "environment": {
                    name: value
                    for name, value in sorted(os.environ.items())
                    if _TUNING.match(name) and not _PRIVATE.search(name)
                },
            }
        )


def _key(row: Row) -> tuple[object, ...]:
    return (row.label, *(getattr(row, column) for column in CASE))
