"""This module tests whether a library's algorithm is safe to put in a tuning rule.

It runs a few local ranks with that algorithm, on operators and counts that the benchmark does not
use.
"""

import functools
import tempfile
from pathlib import Path

from allreduce_bench.bench.backends.base import Backend
from allreduce_bench.bench.launch import mpiexec
from allreduce_bench.bench.launch.local import Local
from allreduce_bench.bench.measure.setting import Setting
from allreduce_bench.bench.vendors import operators
from allreduce_bench.bench.vendors.library import LARGEST, Advice, Forced, Library, Rule
from allreduce_bench.errors import ArbError
from allreduce_bench.topology.load import load_topology

NOT_COMMUTING = "it gives a wrong result for a non-commutative operator"
_ALWAYS = (3, 4)  # rank counts; algorithms treat powers of two differently from the others
_MOST = 8
_SECONDS = 120


@functools.cache
def objection(backend: type[Backend], library: Library, forced: Forced, ranks: int) -> str:
    """Return why a tuning rule for the algorithm `forced` is unsafe, or "" if it seems safe.

    To find out, this runs bench/vendors/operators.py as a small local MPI job that uses the
    algorithm. A library without user-defined operators, such as NCCL, is not tested.
    """
    if not library.has_operators:
        return ""
    kind = library.collective
    counts = sorted({*_ALWAYS, ranks if ranks <= _MOST else _ALWAYS[0]})
    if kind.in_blocks:
        # Many of these algorithms work only on powers of two or on even rank counts. A rule is
        # for one rank count too, so the trial uses counts that are like `ranks`.
        alike = _small_count_like(ranks)
        tried = {ranks if ranks <= _MOST else alike}
        if kind.reduces:
            tried.add(alike)
        counts = sorted(tried)
    advice = Advice(tuple(Rule(count, 1, 0, LARGEST, forced, kind) for count in counts))
    segment = int(dict(forced.values).get("segment", 0))
    with tempfile.TemporaryDirectory(prefix="arb-") as folder:
        written = library.write(advice, Path(folder))
        for name, text in written.files.items():
            Path(folder, name).write_text(text, encoding="utf-8")
        setting = Setting(
            load_topology("full", counts[-1]),
            Local().processes(counts[-1], "cpu"),
            backend,
            variables=tuple(written.variables.items()),
        )
        try:
            code = mpiexec.run(
                setting, [operators.__name__, kind.name, str(segment), *map(str, counts)], _SECONDS
            )
        except ArbError as error:
            return f"it could not be tried with a non-commutative operator: {error}"
    if code == operators.WRONG:
        return NOT_COMMUTING
    return f"its trial with other operators and counts ended with status {code}" if code else ""


def _small_count_like(ranks: int) -> int:
    """Return a small rank count that is odd, a power of two or merely even, as `ranks` is."""
    if ranks % 2:
        return 3
    return 4 if ranks.bit_count() == 1 else 6
