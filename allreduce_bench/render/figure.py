"""Draws panels of curves, with one legend for the whole figure."""

import io
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.gridspec import SubplotSpec

from allreduce_bench.errors import InputError
from allreduce_bench.render.curve_styles import MAX_SERIES, Style, styles
from allreduce_bench.render.sheet import folded, printable, wrapped
from allreduce_bench.writing import write_file

MAX_PANELS = 12
BOUND = "lower bound"

TALLEST = 7.0  # inches that a page has for a figure above its caption
_LINE = 0.13  # inches that a line of a heading or a legend needs
_NARROW = 4.5  # inches; a panel that is narrower than this gets smaller text
# Pairs of (factor, digits): a logarithmic axis that spans less than `factor` has its ticks at
# these leading digits. The first pair that fits is used.
_LOG_TICKS = ((6, (1, 1.5, 2, 3, 5, 7)), (300, (1, 2, 5)), (math.inf, (1,)))
_STYLE: Any = {
    "font.size": 9,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
}

Point = tuple[float, float, float | None, float | None]  # x, y and the ends of y's interval


@dataclass(frozen=True)
class Axis:
    label: str
    scale: str = "linear"  # or "log", "doubling", "whole", "percent", "clock", "ratio"
    tick: Callable[[float], str] = "{:g}".format
    mark: float | None = None  # a value at which a reference line is drawn


@dataclass(frozen=True)
class Curve:
    name: str
    points: Sequence[Point]


@dataclass(frozen=True)
class Panel:
    title: Sequence[str]
    x: Axis
    y: Axis
    curves: Sequence[Curve]
    source: str = ""  # measured, emulated or simulated; shown even with a user's own title
    below: Sequence["Panel"] = ()  # panels drawn under this one, with the same title and x axis

    @property
    def names(self) -> set[str]:
        """Return the names of the curves in this panel and in `below`, except `BOUND`."""
        return {curve.name for panel in (self, *self.below) for curve in panel.curves} - {BOUND}


@dataclass(frozen=True)
class Look:
    """The title and the size that the user chose for a figure."""

    title: str | None = None  # in place of the heading
    width: float = 0  # in inches; if it is given, the panels are stacked in one column
    height: float = 0  # of one panel; if only the width is given, the height fits the text


def time_tick(microseconds: float) -> str:
    """Format a time on an axis, in the largest unit that keeps the number at 1 or more."""
    units = (("s", 1e6), ("ms", 1e3), ("µs", 1))
    unit, factor = next(each for each in units if each[1] <= max(microseconds, 1))
    return f"{microseconds / factor:g} {unit}"


def with_bars(label: str, curves: Sequence[Curve]) -> str:
    """Return an axis label, which explains the error bars if the curves have any."""
    bars = any(point[2] is not None for curve in curves for point in curve.points)
    return f"{label}\n(95% interval)" if bars else label


def draw(panels: Sequence[Panel], path: Path, look: Look) -> float:
    """Write the figure to `path`, and return its height in inches."""
    names = set[str]().union(*(panel.names for panel in panels))
    for count, limit, what in (
        (len(panels), MAX_PANELS, "panels"),
        (len(names), MAX_SERIES, "curves"),
    ):
        if count > limit:
            raise InputError(f"--plot: {count} {what} are more than {limit}; narrow with --where")
    across = 1 if look.width else min(len(panels), 2 if len(panels) <= 4 else 3)
    down, width = math.ceil(len(panels) / across), look.width or 6.4
    tallness = [max(map(_tallness, panels[row * across :][:across])) for row in range(down)]
    with saved(path, width * across, (look.height or 4.2) * sum(tallness)) as figure:
        lines, title = 0, look.title
        if len(panels) > 1 and (title or look.width):
            shared, panels = _split_headings(panels)
            top = _lines([title or shared], width * across)
            figure.suptitle("\n".join(top), fontsize="medium")
            lines, title = len(top), None
        grid = figure.add_gridspec(down, across, height_ratios=tallness)
        handles: dict[str, Any] = {}
        for index, panel in enumerate(panels):
            heading = panel.title
            if title is not None:
                heading = [" · ".join(filter(None, [title, panel.source]))]
            handles |= _stack(figure, grid[index], panel, styles(names), width, heading)
            lines += len(_lines(heading, width))
        lines += _legend(figure, handles)
        if look.width and not look.height:
            room = (TALLEST - _LINE * lines) / sum(tallness)
            figure.set_figheight(sum(tallness) * min(1 + width / 4, max(room, 1.5)) + _LINE * lines)
    return figure.get_figheight()


def _tallness(panel: Panel) -> float:
    """Return the height of a panel together with the panels in its `below`.

    The unit is the height of a panel that has none below it.
    """
    return 0.25 + 0.6 * (1 + len(panel.below)) if panel.below else 1.0


def _split_headings(panels: Sequence[Panel]) -> tuple[str, list[Panel]]:
    """Return the heading that all panels share, and the panels without that heading.

    Each panel keeps its source (measured, emulated or simulated) in its own title.
    """
    parts = [[part for line in p.title for part in line.split(" · ") if part] for p in panels]
    shared = [part for part in parts[0] if all(part in own for own in parts)]

    def own(panel: Panel, said: list[str]) -> Panel:
        kept = (part for part in said if part not in shared or part.startswith(panel.source or " "))
        return replace(panel, title=[" · ".join(kept)])

    return " · ".join(shared), [*map(own, panels, parts)]


def _letters(width: float) -> int:
    """Return how many characters fit in one line above a panel of `width` inches."""
    return int((width - 0.8) * 125 / (matplotlib.rcParams["font.size"] - 0.5))


def _lines(heading: Sequence[str], width: float) -> list[str]:
    """Return a heading's lines, wrapped to fit above a panel that is `width` inches wide.

    For a narrow panel, the lines are joined before they are wrapped, which saves height.
    """
    if width < _NARROW:
        heading = [" · ".join(filter(None, heading))]
    return [part for line in heading for part in wrapped(printable(line), _letters(width))]


def inline(panel: Panel) -> str:
    """Return the panel as an SVG element for an HTML page."""
    with _drawing(5.2, 3.8 * _tallness(panel)) as figure:
        place = figure.add_gridspec()[0]
        _legend(figure, _stack(figure, place, panel, styles(panel.names), 5.2, panel.title))
        unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text := io.StringIO(), format="svg", metadata=unsigned)
    return "<svg" + text.getvalue().partition("<svg")[2]


@contextmanager
def saved(path: Path, width: float, height: float) -> Iterator[Figure]:
    """Yield a figure of this size in inches, and write it to `path` when the block ends."""
    with _drawing(width, height) as figure:
        yield figure
        figure.savefig(
            image := io.BytesIO(), format=path.suffix[1:], dpi=300 if width < _NARROW else 150
        )
    write_file(path, image.getvalue())


@contextmanager
def _drawing(width: float, height: float) -> Iterator[Figure]:
    style = _STYLE | {"font.size": 7} if width < _NARROW else _STYLE
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|constrained_layout not applied")
        yield Figure(figsize=(width, height), layout="constrained")


def _stack(
    figure: Figure,
    place: SubplotSpec,
    panel: Panel,
    looks: dict[str, Style],
    width: float,
    heading: Sequence[str],
) -> dict[str, Any]:
    """Draw a panel and the panels in its `below`, one under another with a shared x axis.

    Return the legend's handle for each curve that is visible, by name.
    """
    layers = [panel, *panel.below]
    grid = place.subgridspec(len(layers), 1)
    stack: list[Axes] = []
    handles: dict[str, Any] = {}
    letters = (26 if width < _NARROW else 40) * (0.7 if panel.below else 1)
    for index, layer in enumerate(layers):
        axes = figure.add_subplot(grid[index], sharex=stack[0] if stack else None)
        stack.append(axes)
        drawn = {curve.name: _curve(axes, curve, looks, width) for curve in layer.curves}
        if layer.y.mark is not None:
            axes.axhline(layer.y.mark, color="0.3", linewidth=0.8, zorder=1.8)
        _scale_y(axes, layer, int(letters))
        axes.grid(color="0.9", linewidth=0.6)
        axes.tick_params(labelbottom=layer is layers[-1])
        for curve in layer.curves:
            if curve.name != BOUND or max(p[1] for p in curve.points) >= axes.get_ylim()[0]:
                handles.setdefault(curve.name, drawn[curve.name])
    values = {point[0] for layer in layers for curve in layer.curves for point in curve.points}
    _scale_x(stack[-1], panel.x, sorted(values), round(2.2 * width))
    points = matplotlib.rcParams["font.size"] - 0.5
    stack[0].set_title("\n".join(_lines(heading, width)), loc="left", fontsize=points)
    figure.align_ylabels(stack)
    return handles


def _curve(axes: Axes, curve: Curve, looks: dict[str, Style], width: float) -> Any:
    """Draw one curve, and return its handle for the legend."""
    x, y, low, high = np.array(sorted(curve.points, key=lambda p: p[0]), dtype=float).T
    scale = 0.75 if width < _NARROW else 1
    if curve.name == BOUND:
        return axes.plot(x, y, color="0.45", linestyle=":", marker="_", scaley=False)[0]
    style = looks[curve.name]
    return axes.errorbar(
        x,
        y,
        yerr=np.maximum([y - low, high - y], 0) if np.isfinite(low).any() else None,
        color=style.colour,
        marker=style.marker,
        linestyle=style.dashes,
        markersize=scale * (5 if style.filled else 7),  # hollow markers surround filled ones
        markerfacecolor=None if style.filled else "none",
        markevery=max(1, len(x) // 40),
        linewidth=1.3 * scale,
        elinewidth=0.8 * scale,
        capsize=2 * scale,
    )


def _legend(figure: Figure, handles: dict[str, Any]) -> int:
    """Draw the figure's one legend, and return how many lines of text it adds below the panels."""
    names = sorted(handles, key=lambda name: name == BOUND)
    labels = ["\n".join(folded(printable(name), 36)) for name in names]
    entries = [handles[name] for name in names], labels
    size, width = matplotlib.rcParams["font.size"] - 1, figure.get_figwidth()
    look: Any = {"frameon": False, "fontsize": size, "handlelength": 3.2}
    if width >= 6 and len(figure.axes) == 1 and len(labels) <= 6:
        figure.axes[0].legend(*entries, **look)
        return 0
    # No corner is sure to be free, so the legend goes below the panels, in as few rows as fit.
    lengths = [max(map(len, label.splitlines() or [""])) for label in labels]
    for rows in range(1, len(labels) + 1):
        columns = math.ceil(len(labels) / rows)
        needed = sum(max(column) + 9 for column in np.array_split(lengths, columns))
        if needed <= width * 125 / size:
            break
    figure.legend(*entries, loc="outside lower center", ncols=columns, columnspacing=1, **look)
    return math.ceil(sum(label.count("\n") + 1 for label in labels) / columns)


def _scale_x(axes: Axes, x: Axis, values: Sequence[float], most: int) -> None:
    """Set the x axis's label, scale and ticks. `most` limits the number of ticks."""
    axes.set_xlabel(x.label)
    if x.scale == "doubling":
        axes.set_xscale("log", base=2)
        gap, ticks = (values[-1] / values[0]) ** (1 / most), [values[0]]
        for value in values:
            if value > ticks[-1] * gap:
                ticks.append(value)
        axes.set_xticks(ticks, [x.tick(value) for value in ticks])
        if len(values) == 1:
            axes.set_xlim(values[0] / 2, values[0] * 2)
        axes.xaxis.set_minor_locator(ticker.NullLocator())
    elif x.scale == "clock":
        axes.set_xlim(-0.03 * (last := max(values[-1], 1)), 1.03 * last)
        whole = ticker.MaxNLocator(min(6, most // 2 + 1), integer=True, steps=(1, 3, 6, 10))
        axes.xaxis.set_major_locator(whole)
        axes.xaxis.set_major_formatter(ticker.FuncFormatter(lambda value, _: x.tick(value)))
    elif len(values) <= most and len(set(np.diff(values).round(9))) == 1:
        axes.set_xticks(values)  # with a few evenly spaced values, put a tick at each
    else:
        is_whole, steps = x.scale == "whole", (1, 2, 4, 5, 10)
        locator = ticker.MaxNLocator(most, integer=is_whole, min_n_ticks=1, steps=steps)
        axes.xaxis.set_major_locator(locator)


def _scale_y(axes: Axes, panel: Panel, letters: int) -> None:
    """Set the y axis's scale and range, and wrap its label at `letters` characters."""
    lines = (
        part for line in panel.y.label.split("\n") for part in folded(printable(line), letters)
    )
    axes.set_ylabel("\n".join(lines))
    data = [v for c in panel.curves if c.name != BOUND for p in c.points for v in p[1:] if v]
    if panel.y.scale == "ratio":
        data.append(1)
    if panel.y.scale == "log" or (panel.y.scale == "ratio" and max(data) > 8 * min(data)):
        # The lower bound is tiny at small sizes. Extend the axis only a little way to show it.
        least = min(point[1] for curve in panel.curves for point in curve.points)
        low, high = min(min(data), max(least, min(data) / 2.5)) / 1.3, max(data) * 1.3
        axes.set_yscale("log")
        axes.set_ylim(low, high)
        subs = next(subs for span, subs in _LOG_TICKS if high < span * low)
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=subs, numticks=12))
        axes.yaxis.set_minor_formatter(ticker.NullFormatter())
    elif panel.y.scale == "percent":
        axes.set_ylim(-3, 103)
    elif panel.y.scale == "ratio":
        margin = max(0.08 * (max(data) - min(data)), 0.02)
        axes.set_ylim(max(0, min(data) - margin), max(data) + margin)
        axes.yaxis.set_major_locator(ticker.MaxNLocator(5, steps=(1, 2, 5, 10)))
    else:
        axes.set_ylim(0, 1.1 * max(data, default=1))
    axes.yaxis.set_major_formatter(ticker.FuncFormatter(lambda value, _: panel.y.tick(value)))
