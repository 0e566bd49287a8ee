"""`--html`: one page that needs no network, and reads without its script."""

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from importlib import resources
from typing import Any

from allreduce_bench import __version__
from allreduce_bench.render import cells, figure
from allreduce_bench.render.sheet import Cell, Sheet, printable, style_of
from allreduce_bench.units import format_count

MOST_RUNS = 50
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'"
_SECTIONS = ("Findings", "Plots", "Tables", "Set-up")


def page(
    title: str,
    findings: Iterable[Sheet],
    panels: Sequence[figure.Panel],
    tables: Iterable[Sheet],
    runs: Sequence[Mapping[str, Any]],
    command: Sequence[str],
) -> Iterator[str]:
    """`runs` are what the folders' run.json hold, and `command` made the page."""
    style, script = (
        resources.files(__package__).joinpath(f"page.{kind}").read_text("utf-8")
        for kind in ("css", "js")
    )
    yield '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
    yield f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
    yield '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
    yield f"{_tag('title', title)}\n<style>\n{style}</style>\n</head>\n<body>\n"
    yield _tag("h1", title)
    yield f"<nav>{' '.join(f'<a href=#{name.lower()}>{name}</a>' for name in _SECTIONS)}</nav>\n"
    bodies = map(_table, findings), _plots(panels), map(_table, tables), _set_up(runs, command)
    for name, body in zip(_SECTIONS, bodies):
        yield f'<section id="{name.lower()}">\n<h2>{name}</h2>\n'
        yield from body
        yield "</section>\n"
    yield f"<script>\n{script}</script>\n</body>\n</html>\n"


def _text(text: str) -> str:
    return escape(printable(text))


def _tag(name: str, text: str, attributes: str = "") -> str:
    return f"<{name}{attributes}>{_text(text)}</{name}>"


def _table(one: Sheet) -> str:
    def cell(text: str, numeric: bool) -> str:
        facts = text if isinstance(text, Cell) else Cell(text)
        kinds = f"{'n' * numeric} {style_of(text)}".strip()
        attributes = f' class="{kinds}"' * bool(kinds)
        attributes += "" if facts.value is None else f' data-v="{facts.value:.10g}"'
        return _tag("td", facts.ditto or text, attributes)

    parts = [_tag("p" if number else "h3", text) for number, text in enumerate(one.title)]
    if one.lines:
        heads = (_tag("th", name, ' class="n"' * n) for name, n in zip(one.columns, one.numeric))
        parts.append(f'<div class="scroll"><table><thead><tr>{"".join(heads)}</tr></thead><tbody>')
        parts += (f"<tr>{''.join(map(cell, line, one.numeric))}</tr>" for line in one.lines)
        parts.append("</tbody></table></div>")
    return "\n".join(
        ["<article>", *parts, *(_tag("p", note) for note in one.notes), "</article>\n"]
    )


def _plots(panels: Sequence[figure.Panel]) -> Iterator[str]:
    drawn = [panel for panel in panels if len(panel.curves) <= figure.MAX_SERIES]
    drawn = drawn[: figure.MAX_PANELS]
    yield f'<div class="plots">{"".join(map(figure.inline, drawn))}</div>\n'
    if left := len(panels) - len(drawn):
        yield _tag("p", f"{format_count(left, 'more plot')} left out; narrow with --where.")
    elif not drawn:
        yield _tag("p", "No row has a correct result with a size and a time.")


def _set_up(runs: Sequence[Mapping[str, Any]], command: Sequence[str]) -> Iterator[str]:
    def pairs(values: Any) -> str:
        return ", ".join(f"{k}={v}" for k, v in values.items()) if isinstance(values, dict) else ""

    def items(values: Any) -> list[Any]:
        return values if isinstance(values, list) else []

    for info in runs[:MOST_RUNS]:
        ranks = [each for each in items(info.get("ranks")) if isinstance(each, dict)]
        facts = {
            "versions": pairs(info.get("versions")),
            "system": str(info.get("system", "")),
            "hosts": cells.listed((str(each.get("host", "")) for each in ranks), 16),
            "environment": pairs(info.get("environment")),
        }
        yield "<article>" + _tag("h3", f"Run {info.get('run', '')}")
        if words := items(info.get("command")):
            launched = any("task" in each for each in ranks)
            yield _tag("p", f"To repeat it{', under its launcher' * launched}:")
            yield _tag("pre", shlex.join(map(str, words)))
        listed = (_tag("dt", name) + _tag("dd", text) for name, text in facts.items() if text)
        yield f"<dl>{''.join(listed)}</dl></article>\n"
    if len(runs) > MOST_RUNS:
        yield _tag("p", f"{len(runs) - MOST_RUNS:,} more runs are described in their run.json.")
    yield f"<article><p>arb {__version__} made this page:</p>"
    yield f"{_tag('pre', shlex.join(command))}</article>\n"
