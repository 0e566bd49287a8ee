"""This module reads the flags of `arb topo`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from allreduce_bench.commands.flags import LaunchedCommand, flags
from allreduce_bench.errors import InputError
from allreduce_bench.render.topo.output import show_survey
from allreduce_bench.studies.options import PARAMETERS, Options, load_options
from allreduce_bench.studies.survey import survey

if TYPE_CHECKING:
    from allreduce_bench.bench.launch.allocation import Allocation

_FILE = click.Path(dir_okay=False, path_type=Path)
_SHOWING = ("algo", "collective", *PARAMETERS, "sizes", "dtype", "plugin", "fault", "no-replan")
_PROBING = ("backend", "device", "emulate", "no-emulate", "timeout")


@click.command("topo", cls=LaunchedCommand)
@click.argument("topology", nargs=-1, metavar="[SPEC|FILE]")
@flags("topo", "ranks", *_SHOWING, "seed", "config")
@click.option(
    "--plot",
    type=_FILE,
    help="Draw the topology (.png, .svg, .pdf), with --algo's loads and rings.",
)
@click.option("--save", type=_FILE, help="Write the topology as TOML, to edit and give to --topo.")
@click.option(
    "--probe", is_flag=True, help="Measure the links, with real ranks and the flags below."
)
@flags(*_PROBING)
def command(
    topology: tuple[str, ...], plot: Path | None, save: Path | None, probe: bool, **given: Any
) -> int:
    """Show a topology's links, diameter and bound, and each --algo's load on it (at 4M).

    With --probe, measure latency, per-message cost and bandwidth, save them for `arb sim`
    (as probed.toml, unless --save says where), and exit 1 if a host or link is slow.
    """

    def read() -> Options:
        refused = (*_SHOWING, "plot") if probe else _PROBING
        for name in refused:
            if (given | {"plot": plot})[name.replace("-", "_")]:
                need = "does not go with" if probe else "needs"
                raise InputError(f"--{name} {need} --probe; see `arb topo --help`")
        return load_options(given | {"topo": topology + given["topo"]})

    if probe:
        from allreduce_bench.studies.launched import start

        return start(read, lambda options, allocation: _probe(options, allocation, save))
    show_survey(survey(read(), plot, save), plot, save)
    return 0


def _probe(options: Options, allocation: "Allocation", save: Path | None) -> int:
    from allreduce_bench.render.probe import show_probe
    from allreduce_bench.render.progress import progress_bar
    from allreduce_bench.studies.probe import measurement

    with progress_bar(measurement.MEASUREMENTS) as progress:
        found = measurement.probe(options, allocation, save, progress)
    show_probe(found, save)
    return int(bool(found.findings.culprits))
