"""This module reads the flags of `arb sim`."""

from typing import Any

import click

from allreduce_bench.commands.flags import flags, trials_flag
from allreduce_bench.render.progress import counted
from allreduce_bench.render.sim import print_simulation
from allreduce_bench.render.tracing import save_trace
from allreduce_bench.studies.options import load_options
from allreduce_bench.studies.sim.job import simulate
from allreduce_bench.studies.tracing import Tracer


@click.command("sim")
@flags()
@trials_flag
def command(trials: int | None, **given: Any) -> int:
    """Predict the cases of `arb run` from a model, at up to 65,536 ranks.

    Speedup is against the first algorithm named. With --emulate RATE, predict that emulated run.
    Flags that concern only a real launch, such as --iters, are ignored. --backend matters only
    when a latency is emulated.
    A plugin's plan is proved first; exit 1 if it is wrong.
    """
    options = load_options(given)
    tracer = Tracer(options)
    try:
        simulated = simulate(options, trials, tracer, counted)
    finally:
        save_trace(tracer)
    print_simulation(simulated, tracer)
    return simulated.exit_code
