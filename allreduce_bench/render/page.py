"""This module fills in `page.html`, the template of the page that `arb report --html` writes.

The page is one file. It needs no network, and can be read with JavaScript turned off.
"""

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import jinja2

from allreduce_bench import __version__
from allreduce_bench.render import figure
from allreduce_bench.render.cells import listed
from allreduce_bench.render.curve_styles import MAX_SERIES
from allreduce_bench.render.sheet import Cell, Sheet, printable, style_of
from allreduce_bench.units import format_count

MOST_RUNS = 50


@dataclass(frozen=True)
class _Run:
    """What the page says about one run."""

    name: str
    command: str
    launched: bool  # whether an outside launcher, such as srun, started it
    facts: dict[str, str]


def page(
    title: str,
    findings: Iterable[Sheet],
    panels: Sequence[figure.Panel],
    tables: Iterable[Sheet],
    runs: Sequence[Mapping[str, Any]],
    command: Sequence[str],
) -> Iterator[str]:
    """Yield the text of the HTML page, in pieces.

    `runs` holds the content of each run folder's run.json. `command` is the command line that made
    the page.
    """
    drawn = [panel for panel in panels if len(panel.names) <= MAX_SERIES]
    drawn = drawn[: figure.MAX_PANELS]
    environment = jinja2.Environment(
        autoescape=True,
        finalize=_without_control_characters,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    template = environment.from_string(
        _resource("page.html"), globals={"cells": _cells, "format_count": format_count}
    )
    return template.generate(
        title=title,
        style=_resource("page.css"),
        script=_resource("page.js"),
        findings=findings,
        plots=[figure.inline(panel) for panel in drawn],
        more_plots=len(panels) - len(drawn),
        tables=tables,
        runs=[_described(info) for info in runs[:MOST_RUNS]],
        more_runs=max(0, len(runs) - MOST_RUNS),
        version=__version__,
        command=shlex.join(command),
    )


def _resource(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _without_control_characters(value: object) -> object:
    """Replace control characters in a string with spaces, before the template prints it.

    Other values, and markup that the template marks as safe, are returned unchanged.
    """
    return printable(value) if isinstance(value, str) and not hasattr(value, "__html__") else value


def _cells(line: Sequence[str], numeric: Sequence[bool]) -> Iterator[tuple[str, str, str]]:
    """Yield each cell's text, its CSS classes, and the number that the script sorts it by."""
    for text, is_numeric in zip(line, numeric):
        cell = text if isinstance(text, Cell) else Cell(text)
        classes = f"n {style_of(cell)}".strip() if is_numeric else style_of(cell)
        yield cell.ditto or cell, classes, "" if cell.value is None else f"{cell.value:.10g}"


def _described(info: Mapping[str, Any]) -> _Run:
    """Return the facts that the page shows about one run, given the content of its run.json.

    A user may have edited that file, so a value of the wrong type is left out.
    """

    def pairs(key: str) -> str:
        values = info.get(key)
        return ", ".join(f"{k}={v}" for k, v in values.items()) if isinstance(values, dict) else ""

    def items(key: str) -> list[Any]:
        values = info.get(key)
        return values if isinstance(values, list) else []

    ranks = [rank for rank in items("ranks") if isinstance(rank, dict)]
    return _Run(
        name=str(info.get("run", "")),
        command=shlex.join(map(str, items("command"))),
        launched=any("task" in rank for rank in ranks),
        facts={
            "versions": pairs("versions"),
            "system": str(info.get("system", "")),
            "hosts": listed((str(rank.get("host", "")) for rank in ranks), 16),
            "environment": pairs("environment"),
        },
    )
