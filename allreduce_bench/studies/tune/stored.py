"""This module reads the results of earlier runs for `arb tune --from`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from allreduce_bench.bench.backends.base import Backend
from allreduce_bench.bench.backends.registry import BACKENDS
from allreduce_bench.bench.cluster import mpi
from allreduce_bench.bench.results.importers.log import Hints
from allreduce_bench.bench.results.sources import find_sources, read_source
from allreduce_bench.errors import InputError
from allreduce_bench.plan.registry import is_forced
from allreduce_bench.studies.tune.evidence import Evidence, require_alike
from allreduce_bench.studies.tune.scope import TUNABLE
from allreduce_bench.tables import Tell


def read_evidence(paths: Sequence[Path], tell: Tell) -> tuple[type[Backend], list[Evidence]]:
    """Read stored runs, and return their backend and their rows, as one `Evidence` per collective.

    Raise InputError if the runs mix libraries or settings, have no forced algorithm, or used
    another library than the one that is installed.
    """
    read = (row for source in find_sources(paths) for row in read_source(source, Hints(), tell))
    rows = [row for row in dict.fromkeys(read) if row.source in ("measured", "emulated")]
    if len(names := sorted({row.library for row in rows})) > 1:
        raise InputError(f"the runs mix {' and '.join(names)}; tune each library by itself")
    if not any(is_forced(row.algo) for row in rows) or rows[0].backend not in BACKENDS:
        raise InputError(
            "the runs hold none of the library's own algorithms; measure them with "
            "`arb run --algo vendor:algo=all`"
        )
    backend = BACKENDS[rows[0].backend]
    if (library := backend.own(mpi.environment())).name != names[0]:
        raise InputError(
            f"the runs are of {names[0]}, but {library.name} is loaded, and the files are made "
            "from the library itself; load the one that ran"
        )
    every = [Evidence(library.of(kind)) for kind in TUNABLE]
    for evidence in every:
        evidence.add(rows)
    raced = [row for each in every for own in each.raced.values() for row in own]
    checked = [row for each in every for own in each.checks.values() for row in own]
    require_alike(raced)
    require_alike([replace(row, tuning="") for row in (*raced, *checked)])
    return backend, every
