"""What `arb sim` prints."""

from allreduce_bench.bench.results.acceptance import acceptance
from allreduce_bench.bench.results.folder import stored_details
from allreduce_bench.render.acceptance import print_acceptance
from allreduce_bench.render.table import print_rows
from allreduce_bench.render.terminal import tell
from allreduce_bench.render.tracing import print_critical_paths
from allreduce_bench.results_format import RESULTS
from allreduce_bench.studies.sim.job import Simulated
from allreduce_bench.studies.tracing import Tracer

_NO_STREAM = "The model times one call by itself, so --mode stream is simulated as isolated."


def print_simulation(simulated: Simulated, tracer: Tracer) -> None:
    options, folder = simulated.options, simulated.folder
    has_table = options.csv != "-"
    if has_table:
        notes = [_NO_STREAM] if any(point.mode == "stream" for point in options.points) else []
        print_rows(folder.rows, notes, stored_details([folder.path / RESULTS]))
    print_critical_paths(tracer, to_stderr=not has_table)
    tell(f"Results are in {folder.path}")
    if options.within:
        print_acceptance(acceptance(folder.rows, options.within))
