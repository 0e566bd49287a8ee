"""The fastest algorithm for each size, by the cost model or by earlier measurements.

The model simulates every built-in algorithm that fits, each with the parameters that its own
planner chooses. `from=PATH` reads a run folder or results CSV instead, and takes the best correct
row at the nearest size; plugins and hand-picked parameters then compete too.
"""

import functools
import math
import statistics
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from allreduce_bench.algorithms.shared.context import Context, algorithm
from allreduce_bench.bench.results.csv_file import read_rows
from allreduce_bench.bench.results.folder import RESULTS
from allreduce_bench.bench.results.row import Row
from allreduce_bench.bench.results.statistics import ranked_time
from allreduce_bench.elements import ITEMSIZE
from allreduce_bench.errors import InputError, Unsupported
from allreduce_bench.model.emulation import FabricCosts
from allreduce_bench.model.simulate import simulate
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Group
from allreduce_bench.specs import Bytes, Spec, parse_spec
from allreduce_bench.units import format_size

# These have few messages at any scale. Going first, they let the others be given up early.
_FIRST = ("rmult", "halving", "hring")
_EFFORT_PER_RANK = 20_000  # link crossings that one candidate may take to simulate
_SETTING = ("backend", "transport", "device", "mode")


@algorithm
def auto(
    group: Group,
    context: Context,
    from_: str | None = None,
    backend: str | None = None,
    transport: str | None = None,
    device: str | None = None,
    mode: str | None = None,
    size: Bytes | None = None,
) -> Plan:
    """The fastest algorithm at each size: by the model, or from=PATH of measured results."""
    setting = dict(zip(_SETTING, (backend, transport, device, mode)))
    if from_ is not None:
        case = context.case or Row()  # where it runs, and its size before tiling
        setting = {column: value or getattr(case, column) for column, value in setting.items()}
        setting["placement"] = case.placement
        size = size or case.bytes or context.size(group)
        return _by_results(Path(from_).expanduser(), size, context, setting)
    if size or any(setting.values()):
        raise InputError(f"auto: {', '.join(_SETTING)} and size pick among results; add from=PATH")
    return _by_model(len(group), context)


def _by_model(ranks: int, context: Context) -> Plan:
    best, least = None, math.inf
    effort = _EFFORT_PER_RANK * max(ranks, 256)
    for name in sorted(context.candidates, key=lambda name: name not in _FIRST):
        with suppress(InputError):
            plan = context.plan(name)
            # A plugin is not proved yet, and a wrong schedule is often the fastest.
            if plan.plugin or not plan.same_bits:
                continue
            seconds = simulate(plan, context.topology, context.itemsize, least, effort)
            if seconds < least * (1 - 1e-9):
                best, least = replace(plan, chosen=Spec(name)), seconds
    if best is None:
        raise Unsupported(f"auto found no algorithm for {context.topology.name}; name one")
    return replace(best, name=f"{best.name} (by the model)")


def _by_results(path: Path, size: int, context: Context, setting: dict[str, str | None]) -> Plan:
    file = path / RESULTS if path.is_dir() else path
    if not file.is_file():
        raise InputError(f"auto:from: {file} does not exist; name a run folder or a results CSV")
    topology = context.topology
    kind, ranks = context.collective, len(topology.healthy.live_ranks)
    every = _usable_rows(file.resolve(), file.stat().st_mtime_ns)
    usable = [row for row in every if row.collective == kind.name]
    if not (rows := [row for row in usable if row.ranks == ranks]):
        counts = ", ".join(map(str, sorted({row.ranks or 0 for row in usable}))) or "none"
        flag = f" --collective {kind.name}" * (kind.halves == 1)
        raise Unsupported(
            f"{file} has no correct row of a schedule on {ranks} ranks (rank counts there: "
            f"{counts}); measure them with `arb run --algo all --ranks {ranks}{flag}`"
        )
    source = "emulated" if isinstance(topology.costs, FabricCosts) else "measured"
    for column, value in {"topo": topology.name, "source": source, **setting}.items():
        rows = [row for row in rows if value and getattr(row, column) == value] or rows
    rows = [row for row in rows if ITEMSIZE.get(row.dtype) == context.itemsize] or rows

    times: dict[tuple[int, str], list[float]] = defaultdict(list)
    for row in rows:
        times[row.bytes or 0, row.algo].append(row.time_us or 0)

    def preference(case: tuple[int, str]) -> tuple[float, int, float]:
        distance = abs(math.log(max(case[0], 1) / max(size, 1)))
        return distance, case[0], statistics.median(times[case])

    for measured, algo in sorted(times, key=preference):
        try:
            plan = context.plan(algo)
        except Unsupported:
            continue
        except InputError as error:
            raise InputError(f"{file}: {error}; load a plugin's rows with --plugin") from None
        if not plan.same_bits:
            continue
        name = f"{plan.name} (best {rows[0].source} at {format_size(measured)})"
        return replace(plan, name=name, chosen=parse_spec(algo))
    raise Unsupported(f"no algorithm in {file} fits {topology.name}; measure on that topology")


@functools.lru_cache(maxsize=4)
def _usable_rows(file: Path, modified: int) -> list[Row]:
    """The correct, healthy rows of algorithms that have a schedule of their own."""
    return [
        row
        for row in read_rows(file, tell=lambda torn: None)
        if ranked_time(row)
        and not (row.fault or row.groups or row.workload)
        and row.source != "imported"
        and row.algo.partition(":")[0].strip().lower() not in ("vendor", "auto")
    ]
