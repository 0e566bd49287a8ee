"""This module decides which collectives and sizes `arb tune` measures.

They come from the flags, or from an application's recorded calls (`--replay`).
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from allreduce_bench.bench.results.row import grouped
from allreduce_bench.bench.workloads.load import load_workload
from allreduce_bench.collectives import ALLGATHER, ALLREDUCE, REDUCE_SCATTER
from allreduce_bench.errors import InputError
from allreduce_bench.studies.options import Options, Point, parse_collectives
from allreduce_bench.studies.tune.evidence import CHECK

TUNABLE = (ALLREDUCE, REDUCE_SCATTER, ALLGATHER)  # arb can write the libraries' rules for these
_MOST_SIZES = 16  # of a replay; rules cover those between them


def tunable_points(options: Options) -> list[Point]:
    """Return the points whose collective `arb tune` can write tuning rules for.

    `--collective all` silently leaves out the other collectives. Raise InputError if the user named
    one of those.
    """
    tunable = [kind.name for kind in TUNABLE]
    texts = [text for text in options.flags.get("collective", ()) if text.strip().lower() != "all"]
    for name in (name for text in texts for name in parse_collectives(text)):
        if name not in tunable:
            raise InputError(
                f"arb tune writes rules only for {', '.join(tunable)}; `arb run --collective "
                f"{name} --algo vendor:algo=all` times any algorithms that the library offers"
            )
    return [point for point in options.points if point.collective in tunable]


def by_collective(options: Options) -> list[Options]:
    """Return a separate `Options` for each collective, since each is tuned by itself.

    Raise InputError for flags that `arb tune` cannot use, such as `--fault` and `--groups`.
    """
    if options.recovers:
        raise InputError("arb tune times healthy ranks; leave out --fault and --recover")
    if options.label.startswith(CHECK):
        raise InputError(f"labels that start with {CHECK} are for the check's rows; choose another")
    if options.duration:
        raise InputError(
            "arb tune stops when it has found the winners; leave out --duration, or give --runs"
        )
    if any(point.groups for point in options.points):
        raise InputError(
            "a rule depends only on the group's size; give that size as --ranks, "
            "and leave out --groups"
        )
    points = tunable_points(options)
    if not options.replay:
        return [replace(options, points=tuple(p)) for p in grouped(points, lambda p: p.collective)]
    if not (found := list(_of_replay(options))):
        names = ", ".join(kind.name for kind in TUNABLE)
        raise InputError(f"--replay: it has no call that arb can tune; those are {names}")
    return found


def _of_replay(options: Options) -> Iterator[Options]:
    """Yield an `Options` for each collective in the recorded calls that `--replay` names.

    Each has the dtypes of those calls, and up to 16 of their sizes. Calls on a subgroup of the
    ranks are left out, because they must be tuned at that subgroup's rank count.
    """
    assert options.replay
    workload, usual = load_workload(options.replay), options.points[0].kind
    if not (calls := {c for c in workload.calls if c.size and c.group in (None, workload.ranks)}):
        raise InputError("--replay: it has no call on all its ranks; tune a group with --sizes")
    for kind in TUNABLE:
        if own := [call for call in calls if (call.collective or usual) == kind]:
            sizes = sorted({call.size for call in own})
            picks = np.linspace(0, len(sizes) - 1, min(len(sizes), _MOST_SIZES)).astype(int)
            points = (
                replace(p, collective=kind.name, dtype=dtype, op=p.op if kind.reduces else "sum")
                for p in options.points
                for dtype in sorted({call.dtype or p.dtype for call in own})
            )
            chosen = tuple(sizes[n] for n in picks)
            yield replace(options, points=tuple(dict.fromkeys(points)), sizes=chosen, replay=None)
