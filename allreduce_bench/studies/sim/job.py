"""Do the work of `arb sim`: predict the cases, and write their rows to a run folder."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from allreduce_bench import __version__
from allreduce_bench.bench.faults.spec import damaged
from allreduce_bench.bench.results.details import Share
from allreduce_bench.bench.results.folder import RunFolder
from allreduce_bench.bench.results.row import Row
from allreduce_bench.bench.results.statistics import compared
from allreduce_bench.model.emulation import FabricCosts
from allreduce_bench.plan.registry import VENDOR
from allreduce_bench.studies.offline import Study, write_run_folder
from allreduce_bench.studies.options import Options
from allreduce_bench.studies.progress import Counting, no_counting
from allreduce_bench.studies.sim.forecast import Forecast
from allreduce_bench.studies.tracing import Tracer
from allreduce_bench.topology.graph import GB, Topology
from allreduce_bench.topology.rates import cost_values, format_value


@dataclass(frozen=True)
class Simulated:
    options: Options
    folder: RunFolder  # it holds the rows
    exit_code: int


def simulate(
    options: Options, trials: int | None, tracer: Tracer, counting: Counting = no_counting
) -> Simulated:
    """Predict the cases that `options` names, and write them to a run folder."""
    study = Study.of(options, trials)
    rows = counting(_predicted_rows(study, tracer), "Simulating", study.cases)
    folder = write_run_folder(study, rows)
    return Simulated(study.options, folder, study.exit_code(folder.rows))


def _predicted_rows(study: Study, tracer: Tracer) -> Iterator[tuple[Row, list[Share]]]:
    """Yield each case's predicted row, with a list of shares.

    For a replay of an application's calls, the list gives each call's share of the time. For other
    cases it is empty.
    """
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


def _parameters(topology: Topology) -> str:
    """Describe the simulated machine by its parameters, written as in a topology's spec."""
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
