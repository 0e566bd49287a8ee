"""Draws panels of curves.

Colour, marker and dashes each tell the curves apart, so a figure also reads in grey.
"""

import io
import itertools
import math
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import ScaledTranslation

from allreduce_bench.bench.results.writing import write_file
from allreduce_bench.errors import InputError
from allreduce_bench.render.sheet import folded, printable, wrapped

MAX_PANELS, MAX_SERIES = 12, 24
BOUND = "lower bound"
SUFFIXES = (".png", ".svg", ".pdf")

# Okabe and Ito's palette, less its yellow, which vanishes on paper.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "os^DvPX<>p*hdH8"
_DASHES = ("-", "--", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (7, 2)))
# Each of these algorithms has a filled marker. Any other name gets a hollow one, chosen by hash.
_BUILT_IN = (
    *("ring", "hring", "halving", "rmult", "doubling", "swing", "vendor", "trivance"),
    *("rail", "tree", "auto", "switch", "twoshot", "collab"),
)
TALLEST = 7.0  # inches that a page has for a figure above its caption
_NARROW = 4.5  # inches; a panel that is narrower than this gets smaller text
_STYLE: Any = {
    "font.size": 9,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
}


@dataclass(frozen=True)
class Axis:
    label: str
    scale: str = "linear"  # or "log", "doubling", "whole", "percent", "clock", "ratio"
    tick: Callable[[float], str] = "{:g}".format
    mark: float | None = None  # a value at which a reference line is drawn


@dataclass(frozen=True)
class Curve:
    name: str
    points: Sequence[tuple[float, float, float | None, float | None]]  # x, y and y's interval


@dataclass(frozen=True)
class Panel:
    title: Sequence[str]
    x: Axis
    y: Axis
    curves: Sequence[Curve]
    source: str = ""  # measured, emulated or simulated, which no title may hide


@dataclass(frozen=True)
class Look:
    """The title and the size that the user chose for a figure."""

    title: str | None = None  # in place of the heading
    width: float = 0  # in inches; if it is given, the panels are stacked in one column
    height: float = 0  # of one panel; if only the width is given, the height fits the text


class _Style(NamedTuple):
    """How one curve is drawn. The numbers are indices into the tables above."""

    colour: int
    marker: int
    dashes: int
    filled: bool


def draw(panels: Sequence[Panel], path: Path, look: Look) -> float:
    """Write the figure to `path`, and return its height in inches."""
    styles = _styles(panels)
    for count, limit, what in (
        (len(panels), MAX_PANELS, "panels"),
        (len(styles), MAX_SERIES, "curves"),
    ):
        if count > limit:
            raise InputError(f"--plot: {count} {what} are more than {limit}; narrow with --where")
    across = 1 if look.width else min(len(panels), 2 if len(panels) <= 4 else 3)
    down, width = math.ceil(len(panels) / across), look.width or 6.4
    with saved(path, width * across, (look.height or 4.2) * down) as figure:
        lines, title = 0, look.title
        if len(panels) > 1 and (title or look.width):
            shared, panels = _split_headings(panels)
            heading = _lines([title or shared], width * across)
            figure.suptitle("\n".join(heading), fontsize="medium")
            lines, title = len(heading), None
        for index, panel in enumerate(panels):
            lines += _panel(
                figure.add_subplot(down, across, index + 1), panel, styles, width, title
            )
        if look.width and not look.height:
            each = min(1.2 + width / 4, max((TALLEST - 0.13 * lines) / down, 1.5))
            figure.set_figheight(down * each + 0.13 * lines)
    return figure.get_figheight()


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
    return [part for line in heading for part in wrapped(printable(line), _letters(width))]


def inline(panel: Panel) -> str:
    """Return the panel as an SVG element for an HTML page."""
    with _drawing(5.2, 3.8) as figure:
        _panel(figure.add_subplot(), panel, _styles([panel]), 5.2, None)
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


def _styles(panels: Sequence[Panel]) -> dict[str, _Style]:
    """Choose a style for each curve.

    The style depends on the name alone, so that an algorithm looks the same in every figure. The
    exception is two names that would look the same in grey.
    """
    styles: dict[str, _Style] = {}
    for name in sorted({curve.name for panel in panels for curve in panel.curves} - {BOUND}):
        own = name in _BUILT_IN
        number = _BUILT_IN.index(name) if own else zlib.crc32(name.encode())
        marker, dashes = number % len(_MARKERS), (number if own else number >> 8) % len(_DASHES)
        while (marker, dashes, own) in (style[1:] for style in styles.values()):
            if len(styles) > MAX_SERIES:
                break
            marker, dashes = (marker + 1) % len(_MARKERS), (dashes + (marker == 0)) % len(_DASHES)
        styles[name] = _Style((number if own else number >> 16) % len(COLOURS), marker, dashes, own)
    return styles


def _panel(
    axes: Axes, panel: Panel, styles: dict[str, _Style], width: float, title: str | None
) -> int:
    """Draw one panel, and return how many lines of text stand above and below it."""
    handles: list[Any] = []
    scale = 0.75 if width < _NARROW else 1
    for curve in panel.curves:
        x, y, low, high = np.array(sorted(curve.points, key=lambda p: p[0]), dtype=float).T
        if curve.name == BOUND:
            handles += axes.plot(x, y, color="0.45", linestyle=":", marker="_", scaley=False)
            continue
        style = styles[curve.name]
        handles.append(
            axes.errorbar(
                x,
                y,
                yerr=np.maximum([y - low, high - y], 0) if np.isfinite(low).any() else None,
                color=COLOURS[style.colour],
                marker=_MARKERS[style.marker],
                linestyle=_DASHES[style.dashes],
                markersize=scale * (5 if style.filled else 7),  # a hollow one shows one beneath it
                markerfacecolor=None if style.filled else "none",
                markevery=max(1, len(x) // 40),
                linewidth=1.3 * scale,
                elinewidth=0.8 * scale,
                capsize=2 * scale,
            )
        )
    if panel.y.mark is not None:
        axes.axhline(panel.y.mark, color="0.3", linewidth=0.8, zorder=1.8)
    _scale_x(axes, panel, round(2.2 * width))
    _scale_y(axes, panel, 26 if width < _NARROW else 40)
    axes.grid(color="0.9", linewidth=0.6)
    heading = panel.title if title is None else [" · ".join(filter(None, [title, panel.source]))]
    points = matplotlib.rcParams["font.size"] - 0.5
    letters, lines = _letters(width), _lines(heading, width)
    axes.set_title("\n".join(lines), loc="left", fontsize=points)
    floor = axes.get_ylim()[0]
    seen = [c.name != BOUND or max(p[1] for p in c.points) >= floor for c in panel.curves]
    names = (curve.name for curve in itertools.compress(panel.curves, seen))
    labels = ["\n".join(folded(printable(name), 36)) for name in names]
    look: Any = {"frameon": False, "fontsize": points - 0.5, "handlelength": 3.2, "ncols": 1}
    if width >= 6 and len(labels) > 6:
        look |= {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    elif width < 6:  # no corner is sure to be free, so the legend goes below the panel
        longest = max(len(line) for label in labels for line in label.splitlines() or [""])
        look |= {"loc": "upper center", "ncols": max(1, (letters + 10) // (longest + 8))}
        below = axes.transAxes + ScaledTranslation(0, -0.052 * points, axes.figure.dpi_scale_trans)
        look |= {"bbox_to_anchor": (0.42, 0), "bbox_transform": below, "columnspacing": 1}
    axes.legend([*itertools.compress(handles, seen)], labels, **look)
    legend = sum(label.count("\n") + 1 for label in labels)
    lines_below = math.ceil(legend / look["ncols"]) if width < 6 else 0
    return len(lines) + lines_below


def _scale_x(axes: Axes, panel: Panel, most: int) -> None:
    """Set the x axis's label, scale and ticks. `most` limits the number of ticks."""
    axes.set_xlabel(panel.x.label)
    values = sorted({point[0] for curve in panel.curves for point in curve.points})
    if panel.x.scale == "doubling":
        axes.set_xscale("log", base=2)
        gap, ticks = (values[-1] / values[0]) ** (1 / most), values[:1]
        for value in values:
            if value > ticks[-1] * gap:
                ticks.append(value)
        axes.set_xticks(ticks, [panel.x.tick(value) for value in ticks])
        if len(values) == 1:
            axes.set_xlim(values[0] / 2, values[0] * 2)
        axes.xaxis.set_minor_locator(ticker.NullLocator())
    elif panel.x.scale == "clock":
        axes.set_xlim(-0.03 * (last := max(values[-1], 1)), 1.03 * last)
        whole = ticker.MaxNLocator(min(6, most // 2 + 1), integer=True, steps=(1, 3, 6, 10))
        axes.xaxis.set_major_locator(whole)
        axes.xaxis.set_major_formatter(ticker.FuncFormatter(lambda value, _: panel.x.tick(value)))
    else:
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))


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
        # The bound falls towards zero with the size; the view follows it only a little way.
        least = min(point[1] for curve in panel.curves for point in curve.points)
        low, high = min(min(data), max(least, min(data) / 2.5)) / 1.3, max(data) * 1.3
        axes.set_yscale("log")
        axes.set_ylim(low, high)
        axes.yaxis.set_major_locator(
            ticker.LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,))
        )
        axes.yaxis.set_minor_formatter(ticker.NullFormatter())
    elif panel.y.scale == "percent":
        axes.set_ylim(-3, 103)
    else:
        axes.set_ylim(0, 1.1 * max(data, default=1))
    axes.yaxis.set_major_formatter(ticker.FuncFormatter(lambda value, _: panel.y.tick(value)))
