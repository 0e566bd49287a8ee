"""Write the run folder and the `--csv` output, for `arb run`, `arb tune` and `arb sim`."""

import importlib.metadata
import itertools
import platform
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

from allreduce_bench import __version__
from allreduce_bench.algorithms.msccl import file_of
from allreduce_bench.bench.backends.registry import tuning_variables
from allreduce_bench.bench.results.csv_file import RowWriter, Sample
from allreduce_bench.bench.results.details import Detail
from allreduce_bench.bench.results.folder import RunFolder
from allreduce_bench.bench.results.outputs import require_safe_outputs
from allreduce_bench.bench.results.row import Row
from allreduce_bench.studies.options import Options
from allreduce_bench.studies.schedule_files import SCHEDULES
from allreduce_bench.writing import is_stream, output

_LARGEST_COPY = 16 << 20  # a replayed file of more bytes is not copied into the folder
_PACKAGES = ("torch", "mpi4py", "numpy")  # whose versions run.json records


class RunWriter:
    """Creates or reopens the run folder, and keeps it locked until `stack` closes."""

    def __init__(self, options: Options, stack: ExitStack) -> None:
        outputs = {"--csv": options.csv, "--trace": options.trace}
        require_safe_outputs(outputs, options.input_files, options.resume or options.out)
        if options.resume:
            self.folder = RunFolder.reopen(options.resume, tuning_variables)
        else:
            self.folder = RunFolder.create(options.out)
        stack.callback(self.folder.close)
        self._options, self._stack = options, stack
        last_case = max((row.case or 0 for row in self.folder.rows), default=-1)
        self._case_numbers = itertools.count(last_case + 1)
        self._stream: RowWriter | None = None
        if options.csv and not is_stream(options.csv):
            stack.callback(self._write_csv_file, options.csv)
        for row in self.folder.rows:
            self._to_stream(row)
        self.finish(None)

    def describe(self, topology_files: Iterable[Path | None]) -> dict[Path, str]:
        """Record the command and the versions in run.json, and copy the input files to the folder.

        Return the name of each file's copy, by the file's path.
        """
        options = self._options
        files = [options.config, *options.plugin, *options.matrix_files, *topology_files]
        if options.replay and options.replay.stat().st_size <= _LARGEST_COPY:
            files.append(options.replay)
        versions = {"arb": __version__, "python": platform.python_version()}
        for name in _PACKAGES:
            if found := next(iter(importlib.metadata.distributions(name=name)), None):
                versions[name] = found.version
        command = list(options.command) or ["arb", *sys.argv[1:]]
        self.folder.describe({"command": command, "versions": versions})
        attached = {file_of(spec): spec.attachment for spec in options.algo if spec.attachment}
        if copies := {name: self.folder.keep(Path(a.path)).name for name, a in attached.items()}:
            self.folder.describe({SCHEDULES: copies})
        return {file: self.folder.keep(file).name for file in dict.fromkeys(files) if file}

    def next_case(self) -> int:
        return next(self._case_numbers)

    def add(
        self,
        row: Row,
        samples: Iterable[Sample] = (),
        details: Sequence[Detail] = (),
        cut_short: bool = False,
    ) -> None:
        self.folder.add(row, samples, cut_short, details)
        self._to_stream(row)

    def finish(self, code: int | None) -> None:
        """Record the exit code in run.json. None means that the run has not finished.

        A launcher's own exit code is not reliable, since it may be that of a rank that a fault
        killed.
        """
        self.folder.describe({"exit_code": code})

    def _to_stream(self, row: Row) -> None:
        """Send the row at once if `--csv` names stdout or a pipe."""
        if (target := self._options.csv) and is_stream(target):
            self._stream = self._stream or RowWriter(self._stack.enter_context(output(target)))
            self._stream.add(row)

    def _write_csv_file(self, target: str) -> None:
        """Write all rows to the `--csv` file at the end. With no rows, leave the file alone."""
        if self.folder.rows:
            with output(target) as stream:
                writer = RowWriter(stream)
                for row in self.folder.rows:
                    writer.add(row)
