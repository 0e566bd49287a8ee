"""From a study to simulated rows, and into the run folder."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace

from allreduce_bench import __version__
from allreduce_bench.bench.faults.spec import damaged
from allreduce_bench.bench.results import survival
from allreduce_bench.bench.results.details import Share
from allreduce_bench.bench.results.folder import CURVE, RunFolder
from allreduce_bench.bench.results.row import Row
from allreduce_bench.bench.results.statistics import compared
from allreduce_bench.model.emulation import FabricCosts
from allreduce_bench.plan.registry import VENDOR
from allreduce_bench.studies.offline import Study, if_any_fits
from allreduce_bench.studies.run_writer import RunWriter
from allreduce_bench.studies.sim.forecast import Forecast
from allreduce_bench.studies.tracing import Tracer
from allreduce_bench.topology.graph import GB, Topology
from allreduce_bench.topology.rates import cost_values, format_value


def simulated(study: Study, tracer: Tracer) -> Iterator[tuple[Row, list[Share]]]:
    for sweep, trials in study.sweeps:
        machine, library = _parameters(sweep.topology), f"arb {__version__} model"
        if sweep.blank.backend:
            library += f" of {sweep.blank.backend}"
        blank = replace(sweep.blank, machine=machine, library=library, mode=sweep.point.mode)
        by_size = [
            [Forecast(case, tracer) for case in cases]
            for cases in replace(sweep, blank=blank).by_size()
        ]
        first = next((str(spec) for spec in sweep.specs if spec.name != VENDOR), None)
        for trial in trials:
            left = damaged(sweep.topology, trial.faults)
            for forecasts in by_size:
                rows = [f.after(trial, left) if trial.fault else f.healthy for f in forecasts]
                baseline = next((row for row in rows if row.algo == first), None)
                yield from ((compared(r, baseline), f.shares) for r, f in zip(rows, forecasts))


def record(study: Study, rows: Iterable[tuple[Row, list[Share]]]) -> RunFolder:
    """Write `rows` as they come. If all are unsupported, raise and leave nothing behind."""
    with ExitStack() as stack:
        writer = RunWriter(study.options, stack)
        folder = writer.folder
        writer.describe(sweep.topology.file for sweep, _ in study.sweeps)
        for row, shares in if_any_fits(rows, lambda each: each[0]):
            case = writer.next_case()
            details = [replace(share, case=case) for share in shares]
            writer.add(replace(row, run=folder.run, case=case), details=details)
        if study.is_curve:
            survival.write_curve(survival.survival(folder.rows), folder.path / CURVE)
        writer.finish(study.exit_code(folder.rows))
    return folder


def _parameters(topology: Topology) -> str:
    """The simulated machine is its parameters, written as in a topology's spec."""
    costs, rates = topology.costs, topology.bandwidth / GB
    ends = dict.fromkeys(f"{end(rates):.4g}" for end in (min, max) if len(rates))
    parts = [
        f"link={'..'.join(ends)}" if ends else "",
        *(
            f"{key}={format_value(key, value)}"
            for key, value in cost_values(costs).items()
            if value
        ),
        f"cores={costs.cores:g}" if isinstance(costs, FabricCosts) else "",
    ]
    return ",".join(filter(None, parts))
