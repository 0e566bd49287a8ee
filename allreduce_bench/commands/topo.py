"""This module reads the flags of `arb topo`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from allreduce_bench.bench.results.outputs import require_safe_outputs
from allreduce_bench.commands.flags import LaunchedCommand, flags
from allreduce_bench.errors import InputError
from allreduce_bench.render.terminal import tell
from allreduce_bench.render.topo.table import print_survey
from allreduce_bench.studies.options import Options, load_options
from allreduce_bench.studies.survey import survey
from allreduce_bench.topology.toml_file import write_toml
from allreduce_bench.writing import write_file

if TYPE_CHECKING:
    from allreduce_bench.bench.launch.allocation import Allocation

_FILE = click.Path(dir_okay=False, path_type=Path)
_SHOWING = ("algo", "sizes", "dtype", "plugin", "fault", "no-replan")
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
    return _show(read(), plot, save)


def _show(options: Options, plot: Path | None, save: Path | None) -> int:
    require_safe_outputs({"--plot": plot, "--save": save}, options.input_files)
    found = survey(options)
    if plot:
        from allreduce_bench.render.topo.drawing import draw

        draw(found, plot)
    if save:
        write_file(save, write_toml(found.topology))
    print_survey(found)
    for path in filter(None, (plot, save)):
        tell(f"Wrote {path}")
    return 0


def _probe(options: Options, allocation: "Allocation", save: Path | None) -> int:
    from allreduce_bench.render.probe import print_next_steps, print_probe
    from allreduce_bench.render.progress import progress_bar
    from allreduce_bench.studies.probe import fit, measurement

    measurement.require_writable(save)
    require_safe_outputs({"--save": save}, options.input_files)
    with progress_bar(measurement.MEASUREMENTS) as progress:
        found = measurement.probe(options, allocation, progress)
    print_probe(found)
    print_next_steps(found, fit.save(found.fit.topology, save))
    return int(bool(found.findings.culprits))
