"""This module prints the results of `arb check`, and writes its CSV file and its plot."""

from dataclasses import replace
from pathlib import Path

from allreduce_bench.bench.results import survival
from allreduce_bench.bench.results.csv_file import RowWriter
from allreduce_bench.render.check import steps as step_tables
from allreduce_bench.render.check.table import print_curve, print_proofs
from allreduce_bench.render.terminal import tell
from allreduce_bench.studies.check.choice import Selection
from allreduce_bench.studies.check.exporting import exported
from allreduce_bench.studies.check.job import Proofs
from allreduce_bench.studies.check.view import Room, View, views
from allreduce_bench.units import format_count
from allreduce_bench.writing import output, write_file


def show_proofs(proofs: Proofs, choice: Selection, steps: bool, plot: Path | None) -> None:
    """Print whether each schedule was proved correct, and write the CSV file if one was named.

    With `steps`, also print the schedules step by step. With `plot`, draw them into that file.
    `choice` selects the ranks, steps and pieces to show.
    """
    csv = proofs.study.options.csv
    # Build the views first, so that a `choice` that matches nothing is refused before any output.
    printed = _views(proofs, choice, step_tables.ROOMY, step_tables.USUAL) if steps else []
    is_drawn = plot is not None and _draw(proofs, choice, plot)
    if csv != "-":
        if proofs.study.is_curve:
            print_curve(proofs.cases)
        else:
            print_proofs(proofs.cases)
    for view in printed:
        step_tables.print_steps(view)
    if csv:
        _write_csv(proofs, csv)
    if plot:
        tell(f"Wrote {plot}" if is_drawn else "There is no schedule to draw.")


def write_export(proofs: Proofs, path: Path) -> None:
    """Write the proved schedule to `path` in MSCCL's XML, and say what the file holds."""
    file, difference, exact_size = exported(proofs)
    write_file(path, file.content)
    placement = "in place" if file.in_place else "out of place"
    tell(f"Wrote {path}: {placement}, on a vector of {format_count(file.chunks, 'chunk')}.")
    if not difference:
        tell("Read back, it is proved, and sends the same bytes over every link.")
    else:
        tell(
            "Read back, it is proved. Its chunks are rounded differently at this size, so its "
            f"traffic on a link differs by up to {format_count(difference, 'byte')}."
        )
    if exact_size:
        tell(f"With --sizes {exact_size}, it sends the same bytes over every link.")
    if file.excess:
        tell(f"arb can read it, but it is too large for the MSCCL runtime: it has {file.excess}.")


def _views(proofs: Proofs, choice: Selection, roomy: Room, usual: Room) -> list[View]:
    return [view for case in proofs.cases for view in views(case, choice, roomy, usual)]


def _draw(proofs: Proofs, choice: Selection, path: Path) -> bool:
    """Draw the schedules into the file `path`, and return whether there was any to draw."""
    from allreduce_bench.render.check import drawing  # matplotlib takes a while to import

    drawn = _views(proofs, choice, drawing.ROOMY, drawing.USUAL)
    if drawn:
        drawing.draw(drawn, path)
    return bool(drawn)


def _write_csv(proofs: Proofs, target: str) -> None:
    """Write the survival curve if the study has one, and otherwise a row for each case."""
    rows = [case.row for case in proofs.cases]
    if proofs.study.is_curve:
        survival.write_curve((replace(p, masked=None) for p in survival.survival(rows)), target)
        return
    with output(target) as stream:
        writer = RowWriter(stream)
        for number, row in enumerate(rows):
            writer.add(replace(row, case=number))
