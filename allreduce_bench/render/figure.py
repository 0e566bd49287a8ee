"""Drawing panels of curves. Colour, marker and dashes all tell series apart, so any one will do."""

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from allreduce_bench.errors import InputError
from allreduce_bench.render.sheet import printable, wrapped
from allreduce_bench.results.csv_file import naming

MAX_PANELS, MAX_SERIES = 12, 24
BOUND = "lower bound"

# Okabe and Ito's palette, less its yellow, which vanishes on paper.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "os^DvPX<"
_DASHES = ("-", "--", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (7, 2)))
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
    scale: str = "linear"  # or "log", "doubling", "whole", "percent", "clock"
    tick: Callable[[float], str] = "{:g}".format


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


def draw(panels: Sequence[Panel], path: Path) -> None:
    names = list(dict.fromkeys(c.name for panel in panels for c in panel.curves if c.name != BOUND))
    for count, limit, what in (
        (len(panels), MAX_PANELS, "panels"),
        (len(names), MAX_SERIES, "curves"),
    ):
        if count > limit:
            raise InputError(f"--plot: {count} {what} are more than {limit}; narrow with --where")
    across = min(len(panels), 2 if len(panels) <= 4 else 3)
    down = math.ceil(len(panels) / across)
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(6.4 * across, 4.2 * down), layout="constrained")
        for index, panel in enumerate(panels):
            _panel(figure.add_subplot(down, across, index + 1), panel, names)
        figure.savefig(image := io.BytesIO(), format=path.suffix[1:], dpi=150)
    path.parent.mkdir(parents=True, exist_ok=True)
    with naming(path):
        path.write_bytes(image.getvalue())


def _panel(axes: Axes, panel: Panel, names: list[str]) -> None:
    handles: list[Any] = []
    for curve in panel.curves:
        x, y, low, high = np.array(sorted(curve.points, key=lambda p: p[0]), dtype=float).T
        if curve.name == BOUND:
            handles += axes.plot(x, y, color="0.45", linestyle=":", marker="_", scaley=False)
            continue
        index = names.index(curve.name)
        handles.append(
            axes.errorbar(
                x,
                y,
                yerr=np.maximum([y - low, high - y], 0) if np.isfinite(low).any() else None,
                color=_COLOURS[index % len(_COLOURS)],
                marker=_MARKERS[index % len(_MARKERS)],
                linestyle=_DASHES[index % len(_DASHES)],
                markersize=6.5 if index % 2 else 4,  # a hollow marker shows one beneath it
                markerfacecolor="none" if index % 2 else None,
                markevery=max(1, len(x) // 40),
                linewidth=1.3,
                elinewidth=0.8,
                capsize=2,
            )
        )
    _scale_x(axes, panel)
    _scale_y(axes, panel)
    axes.grid(color="0.9", linewidth=0.6)
    lines = (part for line in panel.title for part in wrapped(printable(line), 84))
    axes.set_title("\n".join(lines), loc="left", fontsize=8.5)
    labels = [textwrap.fill(printable(curve.name), 36) for curve in panel.curves]
    beside: Any = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if len(labels) > 6 else {}
    axes.legend(handles, labels, frameon=False, fontsize=8, handlelength=3.2, **beside)


def _scale_x(axes: Axes, panel: Panel) -> None:
    axes.set_xlabel(panel.x.label)
    values = sorted({point[0] for curve in panel.curves for point in curve.points})
    if panel.x.scale == "doubling":
        axes.set_xscale("log", base=2)
        gap, ticks = (values[-1] / values[0]) ** (1 / 14), values[:1]
        for value in values:
            if value > ticks[-1] * gap:
                ticks.append(value)
        axes.set_xticks(ticks, [panel.x.tick(value) for value in ticks])
        axes.xaxis.set_minor_locator(ticker.NullLocator())
    elif panel.x.scale == "clock":
        axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=(1, 3, 6, 10)))
        axes.xaxis.set_major_formatter(ticker.FuncFormatter(lambda value, _: panel.x.tick(value)))
    else:
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))


def _scale_y(axes: Axes, panel: Panel) -> None:
    axes.set_ylabel(panel.y.label)
    data = [v for c in panel.curves if c.name != BOUND for p in c.points for v in p[1:] if v]
    if panel.y.scale == "log":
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
