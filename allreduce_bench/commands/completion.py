"""This module tells the shell which values to offer for a flag."""

from collections.abc import Iterable

import click
from click.shell_completion import CompletionItem, FishComplete, add_completion_class


@add_completion_class
class _Fish(FishComplete):
    """Completion for the fish shell. It fixes click's script, which cuts a value at a comma."""

    source_template = FishComplete.source_template.replace('split ","', 'split --max 1 ","')


def _names(flag: str | None) -> Iterable[str]:
    """Return the names that `flag` accepts. The imports are local, to keep start-up quick."""
    from allreduce_bench.bench.backends.registry import BACKENDS
    from allreduce_bench.bench.faults.spec import FAULTS
    from allreduce_bench.collectives import COLLECTIVES
    from allreduce_bench.elements import ITEMSIZE, OPS
    from allreduce_bench.plan.registry import Registry
    from allreduce_bench.topology.load import BUILDERS
    from allreduce_bench.transport_names import TRANSPORT_NAMES

    if flag in ("algo", "baseline"):
        return [*Registry.load().algorithms, "all"]
    known: dict[str | None, Iterable[str]] = {
        "topo": BUILDERS,
        "topology": BUILDERS,
        "fault": FAULTS,
        "backend": BACKENDS,
        "collective": COLLECTIVES,
        "distance": ("half",),
        "dtype": ITEMSIZE,
        "op": OPS,
        "device": ("cpu", "cuda"),
        "transport": TRANSPORT_NAMES,
        "figsize": ("column", "page"),
        "mode": ("isolated", "stream"),
    }
    return known.get(flag, ())


def complete(flag: click.Parameter, _: click.Context, typed: str) -> list[CompletionItem]:
    """Return the shell's completions for `typed`, the value of `flag` so far.

    The text after the last comma is completed to a name that the flag accepts. If no name fits, the
    shell is told to complete file names.
    """
    before, comma, last = typed.rpartition(",")
    fitting = [before + comma + name for name in _names(flag.name) if name.startswith(last)]
    return [*map(CompletionItem, fitting)] or [CompletionItem(typed, type="file")]
