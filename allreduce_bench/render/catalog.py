"""This module prints `arb list`: the algorithms, topologies and faults, with their parameters."""

import inspect
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

from allreduce_bench.bench.faults.spec import FAULTS
from allreduce_bench.bench.vendors.library import Library
from allreduce_bench.collectives import ALLREDUCE, COLLECTIVES
from allreduce_bench.plan.registry import TEXTBOOK_NAMES, Registry
from allreduce_bench.render.sheet import Sheet, print_sheets, sheet
from allreduce_bench.specs import parameters
from allreduce_bench.topology.load import BUILDERS
from allreduce_bench.units import parse_time


def print_catalog(registry: Registry, libraries: Sequence[Library] = ()) -> None:
    print_sheets(
        [
            _section("Algorithms (--algo; 'all' runs each that fits)", registry.algorithms, 2),
            _collectives_section(registry),
            _section("Topologies (--topo; or a TOML or nvidia-smi file)", BUILDERS, 1),
            _section("Faults (--fault; a link is 0-1 or random, a rank 3 or random)", FAULTS, 0),
            *map(_library_section, libraries),
        ],
        ["A spec is name:key=value,key=value. Fixed defaults are shown after =."],
    )


def summary(function: Callable[..., Any]) -> str:
    """Return the first line of the function's docstring."""
    return (inspect.getdoc(function) or "").partition("\n")[0]


def _section(title: str, functions: Mapping[str, Callable[..., Any]], skip: int) -> Sheet:
    """Return a table of functions, each with its name, its summary and its parameters.

    The first `skip` parameters of each function are left out, because arb supplies them.
    """
    lines = []
    for name, function in functions.items():
        lines.append([name, summary(function)])
        if own := parameters(function, skip):
            lines.append(["", "[" + ", ".join(_parameter(key, p) for key, p in own.items()) + "]"])
    return Sheet([title], ["name", "what, and its parameters"], [False, False], lines)


def _collectives_section(registry: Registry) -> Sheet:
    """Return a table of the collectives, each with the algorithms that have it."""
    lines = [[name, ", ".join(registry.candidates(kind))] for name, kind in COLLECTIVES.items()]
    renamed = ", ".join(f"{textbook} is {ours}" for textbook, ours in TEXTBOOK_NAMES.items())
    notes = [f"auto has every collective. Of the textbook names, {renamed}."]
    if registry.from_plugins:
        notes.append("A plugin's reduce-scatter and all-gather need a pattern from halves().")
    title = "Collectives (--collective)"
    return Sheet([title], ["name", "algorithms that have it"], [False, False], lines, notes)


def _library_section(library: Library) -> Sheet:
    """Return a table of the algorithms that are built into a library."""
    of = f" for {library.collective.title}" if library.collective != ALLREDUCE else ""
    title = f"{library.name}'s own algorithms{of} (--algo vendor:algo=NAME, or vendor:algo=all)"
    lines = []
    for own in library.algorithms.values():
        given = (f"{key}={p.default}" if p.default else key for key, p in own.parameters.items())
        listed = f"[{', '.join(given)}]" if own.parameters else ""
        lines.append({"name": own.name, "what": own.summary, "parameters": listed})
    notes = [] if lines else [f"None: {library.why_none}."]
    return sheet([title], lines, ("name", "what", "parameters"), notes)


def _parameter(key: str, parameter: inspect.Parameter) -> str:
    """Return a parameter's name, with its choices or its default if it has any."""
    kinds, default = list(_kinds(parameter.annotation)), parameter.default
    for kind in kinds:
        if typing.get_origin(kind) is Literal:
            return f"{key}={'|'.join(map(str, typing.get_args(kind)))}"
    if default is None or default is parameter.empty:
        return key
    if parse_time in kinds:
        return f"{key}={default * 1e3:g}ms" if default >= 1e-3 else f"{key}={default * 1e6:g}us"
    return f"{key}={default:g}" if isinstance(default, float) else f"{key}={default}"


def _kinds(annotation: Any) -> Iterator[Any]:
    """Yield a type annotation, and every annotation that is nested in it."""
    yield annotation
    for part in typing.get_args(annotation):
        yield from _kinds(part)
