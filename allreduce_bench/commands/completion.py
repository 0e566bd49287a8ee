"""What the shell offers for a flag's value."""

from collections.abc import Iterable

import click
from click.shell_completion import CompletionItem, FishComplete, add_completion_class


@add_completion_class
class _Fish(FishComplete):
    """Click's fish script, mended: it cut each offer at its first comma, which broke lists."""

    source_template = FishComplete.source_template.replace('split ","', 'split --max 1 ","')


def _names(flag: str | None) -> Iterable[str]:
    from allreduce_bench.bench.backends.registry import BACKENDS
    from allreduce_bench.bench.faults.spec import FAULTS
    from allreduce_bench.collectives import COLLECTIVES
    from allreduce_bench.elements import ITEMSIZE, OPS
    from allreduce_bench.plan.registry import Registry
    from allreduce_bench.topology.load import BUILDERS

    if flag in ("algo", "baseline"):
        return [*Registry.load().algorithms, "all"]
    known: dict[str | None, Iterable[str]] = {
        "topo": BUILDERS,
        "topology": BUILDERS,
        "fault": FAULTS,
    }
    known |= {"backend": BACKENDS, "collective": COLLECTIVES, "dtype": ITEMSIZE, "op": OPS}
    known |= {"device": ("cpu", "cuda"), "transport": ("p2p", "shm"), "figsize": ("column", "page")}
    return (known | {"mode": ("isolated", "stream")}).get(flag, ())


def complete(flag: click.Parameter, _: click.Context, typed: str) -> list[CompletionItem]:
    """Offer the names that fit the last item of a list, or else offer files."""
    before, comma, last = typed.rpartition(",")
    fitting = [before + comma + name for name in _names(flag.name) if name.startswith(last)]
    return [*map(CompletionItem, fitting)] or [CompletionItem(typed, type="file")]
