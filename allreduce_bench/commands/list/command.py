"""`arb list`."""

from typing import Any

import click

from allreduce_bench.commands.flags import flags
from allreduce_bench.commands.list.catalog import print_catalog
from allreduce_bench.commands.options import load_options
from allreduce_bench.plan.registry import Registry


@click.command("list")
@flags("plugin")
def command(**given: Any) -> int:
    """List algorithms, topologies and faults, with their parameters."""
    print_catalog(Registry.load(load_options(given).plugin))
    return 0
