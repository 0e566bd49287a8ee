"""This module reads the flags of `arb run`."""

from typing import Any

import click

from allreduce_bench.bench.launch.allocation import Allocation
from allreduce_bench.commands.flags import LaunchedCommand, flags
from allreduce_bench.render.acceptance import print_acceptance
from allreduce_bench.render.run import showing_run
from allreduce_bench.studies.launched import start
from allreduce_bench.studies.options import Options, load_options
from allreduce_bench.studies.run.job import run


@click.command("run", cls=LaunchedCommand)
@flags()
@click.option("--resume", metavar="DIR", help="Run the cases that this run folder still lacks.")
def command(**given: Any) -> int:
    """Measure real collectives, beside the library's own (vendor) in the same processes.

    \b
    arb run --algo hring --topo hypercube
    arb run --algo all --backend mpi --ranks 4 --sizes 8..1M:8
    torchrun --nproc-per-node 8 -m allreduce_bench run --algo ring
    """
    return start(lambda: load_options(given), _run, given["resume"])


def _run(options: Options, allocation: Allocation) -> int:
    finished = run(options, allocation, showing_run)
    if accepted := finished.acceptance:
        print_acceptance(accepted)
    return finished.exit_code
