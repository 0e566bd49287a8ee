"""This module reads the flags of `arb list`."""

from typing import Any

import click

from allreduce_bench.bench.backends.registry import BACKENDS
from allreduce_bench.bench.cluster.mpi import environment
from allreduce_bench.commands.flags import flags
from allreduce_bench.plan.registry import Registry
from allreduce_bench.render.catalog import print_catalog
from allreduce_bench.studies.options import load_options


@click.command("list")
@flags("plugin", "backend", "collective")
def command(**given: Any) -> int:
    """List algorithms, topologies and faults, with their parameters.

    With --backend, also the algorithms of that backend's library, for each --collective.
    """
    options = load_options(given)
    libraries = [
        BACKENDS[point.backend].own(environment()).of(point.kind)
        for point in options.points
        if point.backend
    ]
    print_catalog(Registry.load(options.plugin), libraries)
    return 0
