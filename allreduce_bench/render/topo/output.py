"""This module prints the tables of `arb topo`, and writes its drawing and its TOML file."""

from pathlib import Path

from allreduce_bench.render.terminal import tell
from allreduce_bench.render.topo.table import print_survey
from allreduce_bench.studies.survey import Survey
from allreduce_bench.topology.toml_file import write_toml
from allreduce_bench.writing import write_file


def show_survey(survey: Survey, plot: Path | None, save: Path | None) -> None:
    """Print the tables. Draw the topology into `plot`, and write it as TOML into `save`."""
    if plot:
        from allreduce_bench.render.topo.drawing import draw  # matplotlib takes a while to import

        draw(survey, plot)
    if save:
        write_file(save, write_toml(survey.topology))
    print_survey(survey)
    for path in filter(None, (plot, save)):
        tell(f"Wrote {path}")
