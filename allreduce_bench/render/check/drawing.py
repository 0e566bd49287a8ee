"""This module draws `arb check --plot`: the transfers of each step, and the buffers after it."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from allreduce_bench.render.check.steps import heading, piece_sizes, verdict
from allreduce_bench.render.curve_styles import COLOURS
from allreduce_bench.render.figure import saved
from allreduce_bench.render.sheet import printable, wrapped
from allreduce_bench.schedule.goal import Held
from allreduce_bench.studies.check.view import Room, State, StepView, View

USUAL, ROOMY = Room(24, 32, 64, 560), Room(64, 64, 256, 1024)

Point = tuple[float, float]

# Lengths are in inches.
_ROW, _CELL, _STRIP, _GAP, _MARGIN, _HEAD, _LINE = 0.24, 0.17, 2.0, 0.8, 0.85, 0.6, 0.17
_PAGE, _LEAST_PAGE = 13.0, 7.5
_COMPLETE, _SPOILED, _FLAW = "#4DB380", "#F4A6A0", "#D00000"
_LANES = [COLOURS[index] for index in (6, 1, 0, 3, 4, 2, 5)]
_STYLES: dict[str, Any] = {"add": "-", "copy": (0, (3, 1.5))}
_MOST_COUNTS = 3000  # a chart with more cells than this shows no numbers in them
_MOST_STUBS = 2  # how many hidden nodes are named in the label of one short arrow


def draw(views: Sequence[View], path: Path) -> None:
    charts = [_Chart(view) for view in views]
    width, heights = max(chart.width for chart in charts), [chart.height for chart in charts]
    with saved(path, width, sum(heights)) as figure:
        figure.set_layout_engine("none")
        for index, chart in enumerate(charts):
            below, share = sum(heights[index + 1 :]) / sum(heights), chart.height / sum(heights)
            axes = figure.add_axes((0, below, 1, share), xlim=(0, width), ylim=(chart.height, 0))
            axes.set_axis_off()
            chart.draw(axes)


@lru_cache(4096)
def _fill(held: Held) -> Any:
    """Return the colour of a cell, which stands for one piece of a node's buffer.

    The cell is red if its value is wrong beyond repair, green if it holds the complete sum, and
    white if it holds no data. A partial sum is blue, and darker the more ranks' inputs it holds.
    """
    if held.spoiled:
        return _SPOILED
    if not held.once or not held.missing:
        return _COMPLETE if held.once else "white"
    count = held.once.bit_count()
    share = math.log(count) / math.log(count + held.missing.bit_count())
    return colormaps["Blues"](0.12 + 0.55 * share)


class _Chart:
    """This is the picture of one schedule.

    The steps run from left to right, and wrap like text into horizontal bands. Each band begins
    with the nodes' buffers as they were before the band's first step.
    """

    axes: Axes

    def __init__(self, view: View) -> None:
        self.view, self.rows = view, {node: row for row, node in enumerate(view.nodes)}
        self.shafts: list[tuple[Any, str, Any]] = []
        self.heads: list[list[Point]] = []
        self.strip = min(_CELL * len(view.pieces), max(_STRIP, 0.04 * len(view.pieces)))
        self.cell, self.pitch = self.strip / max(len(view.pieces), 1), self.strip + _GAP
        most = max(1, int((_PAGE - _MARGIN - self.strip) // self.pitch))
        bands = math.ceil(len(view.frames) / most)
        across = math.ceil(len(view.frames) / bands) if bands else 1
        self.bands = [view.frames[n * across : (n + 1) * across] for n in range(bands)]
        self.width = max(_LEAST_PAGE, _MARGIN + self.strip + across * self.pitch + 0.35)
        self.title = wrapped(printable(" · ".join(heading(view))), int(self.width * 10))
        cells = len(view.frames) * len(view.nodes) * len(view.pieces)
        digits = len(str(view.topology.ranks))
        self.counted = cells <= _MOST_COUNTS and self.cell >= 0.055 * digits
        shading = "numbered by" if self.counted else "darker with"
        key = (
            f"A row is a node's buffer. A cell is a piece, {shading} the contributions that it "
            "holds, and outlined as it arrives."
        )
        notes = [key if view.frames else "There is no transfer to show."]
        if view.strip:
            notes.append(piece_sizes(view))
        if view.mark:
            notes.append(verdict(view))
        if view.checked.row.status == "wrong":
            notes.append(f"Wrong: {view.checked.row.note}")
        notes += view.left_out
        self.notes = [s for note in notes for s in wrapped(printable(note), int(self.width * 16))]
        self.top, self.band = 0.15 + _LINE * len(self.title), _HEAD + _ROW * len(view.nodes)
        self.bottom = self.top + self.band * bands
        self.height = self.bottom + 0.75 + _LINE * len(self.notes)

    def draw(self, axes: Axes) -> None:
        self.axes = axes
        axes.text(0.15, 0.12, "\n".join(self.title), va="top", size=10, weight="bold")
        for index, frames in enumerate(self.bands):
            y = self.top + index * self.band + _HEAD
            for node, row in self.rows.items():
                name = printable(self.view.topology.node_name(node))
                axes.text(_MARGIN - 0.08, y + row * _ROW, name, ha="right", va="center", size=8)
            self._state(_MARGIN, y, frames[0].before, None)
            for place, frame in enumerate(frames, 1):
                x = _MARGIN + place * self.pitch
                axes.text(x - _GAP / 2, y - 0.3, f"step {frame.step}", ha="center", size=9)
                self._arrows(x - _GAP, y, frame)
                if frame.after:
                    self._state(x, y, frame.after, frame)
                self._mark(x, y, frame)
        if self.shafts:
            shafts, colours, styles = map(list, zip(*self.shafts))
            axes.add_collection(LineCollection(shafts, colors=colours, linestyles=styles, lw=0.8))
            axes.add_collection(PolyCollection(self.heads, facecolors=colours, lw=0))
            self._legend()
        axes.text(0.15, self.bottom + 0.6, "\n".join(self.notes), va="top", size=8, color="0.25")

    def _box(self, x: float, y: float, node: int, column: int, width: int = 1) -> list[Point]:
        left, top = x + column * self.cell, y + self.rows[node] * _ROW - _CELL / 2
        right, bottom = left + width * self.cell, top + _CELL
        return [(left, top), (right, top), (right, bottom), (left, bottom)]

    def _centre(self, x: float, y: float, node: int, column: int) -> Point:
        return x + (column + 0.5) * self.cell, y + self.rows[node] * _ROW

    def _state(self, x: float, y: float, state: State, frame: StepView | None) -> None:
        """Draw every node's buffer, and outline the pieces that arrived in the step `frame`."""
        axes, pieces, centred = self.axes, self.view.pieces, {"ha": "center", "va": "center"}
        text: Any = centred | {"size": 6}
        cells = [(n, column, held) for n in self.rows for column, held in enumerate(state[n])]
        boxes = [self._box(x, y, node, column) for node, column, _ in cells]
        fills = [_fill(held) for *_, held in cells]
        axes.add_collection(PolyCollection(boxes, facecolor=fills, edgecolor="0.7", lw=0.3))
        for node, column, held in cells:
            if self.counted and (held.spoiled or (held.once and held.missing)):
                count = held.once.bit_count() + held.twice.bit_count()
                axes.text(
                    *self._centre(x, y, node, column), "?" if held.foreign else str(count), **text
                )
        every = math.ceil((0.04 + 0.055 * len(str(max(pieces, default=0)))) / self.cell)
        for column in range(0, len(pieces), every):
            axes.text(
                x + (column + 0.5) * self.cell, y - 0.17, str(pieces[column]), color="0.35", **text
            )
        sends = frame.sends if frame else []
        outlines = {}
        for send in sends:
            first = bisect_left(pieces, send.landing.start)
            stop = bisect_left(pieces, send.landing.stop)
            if send.dst in self.rows and stop > first:
                outlines[send.dst, first, stop - first] = self._colour(send.lane)
        boxes, colours = [self._box(x, y, *place) for place in outlines], list(outlines.values())
        axes.add_collection(PolyCollection(boxes, facecolor="none", edgecolor=colours, lw=1.2))

    def _colour(self, lane: int) -> str:
        return _LANES[bisect_left(self.view.lanes, lane) % len(_LANES)]

    def _arrows(self, x: float, y: float, frame: StepView) -> None:
        """Draw a step's transfers as arrows.

        A transfer to or from a node that is not shown gets a short arrow with a label.
        """
        arrows = list(dict.fromkeys(send[:4] for send in frame.sends))
        lanes, stubs = sorted({lane for lane, *_ in arrows}), dict[tuple[int, bool], list[int]]()
        for lane, op, src, dst in arrows:
            if src in self.rows and dst in self.rows:
                shift = ((lanes.index(lane) + 0.5) / len(lanes) - 0.5) * _CELL
                tail, head = (y + self.rows[node] * _ROW + shift for node in (src, dst))
                self._arrow((x + 0.03, tail), (x + _GAP - 0.03, head), lane, op)
                continue
            own, peer = (src, dst) if (leaves := src in self.rows) else (dst, src)
            if not (peers := stubs.setdefault((own, leaves), [])):
                at, left = y + self.rows[own] * _ROW, x + (0.03 if leaves else _GAP - 0.18)
                self._arrow((left, at), (left + 0.15, at), lane, op)
            peers.append(peer)
        for (own, leaves), peers in stubs.items():
            peers = sorted(set(peers))
            names = ",".join(map(str, peers[:_MOST_STUBS]))
            if len(peers) > _MOST_STUBS:
                names += "…"
            at = y + self.rows[own] * _ROW + (-0.05 if leaves else 0.05)
            where = (
                (x + 0.2, at, f"to {names}") if leaves else (x + _GAP - 0.2, at, f"from {names}")
            )
            side, behind = "left" if leaves else "right", {"color": "white", "pad": 0, "lw": 0}
            self.axes.text(*where, ha=side, va="center", size=5.5, bbox=behind)

    def _arrow(self, tail: Point, head: Point, lane: int, op: str) -> None:
        colour, (x, y) = self._colour(lane), head
        self.shafts.append(((tail, head), colour, _STYLES[op]))
        back = complex(*tail) - complex(x, y)
        barbs = (complex(x, y) + back / abs(back) * complex(0.07, side) for side in (-0.022, 0.022))
        self.heads.append([head, *((barb.real, barb.imag) for barb in barbs)])

    def _mark(self, x: float, y: float, frame: StepView) -> None:
        """Circle the cell where the schedule first goes wrong, if that happens in this step."""
        view = self.view
        if not (view.flaw and view.mark):
            return
        step, node, piece = view.mark
        if step == frame.step and node in self.rows and piece in view.pieces:
            centre = self._centre(x, y, node, view.pieces.index(piece))
            self.axes.plot(*centre, "o", markersize=19, mfc="none", mec=_FLAW, mew=1.8, zorder=5)

    def _legend(self) -> None:
        view = self.view
        sends = [send for frame in view.frames for send in frame.sends]
        entries: dict[str, Any] = {
            op: Line2D([], [], color="black", linestyle=_STYLES[op], lw=0.9)
            for op in sorted({send.op for send in sends})
        }
        lanes = sorted({send.lane for send in sends}) if len(view.lanes) > 1 else []
        for lane in lanes[: len(_LANES)]:
            entries[f"lane {lane}"] = Line2D([], [], color=self._colour(lane))
        states = (row for frame in view.frames for row in (frame.after or {}).values())
        if any(held.spoiled for row in states for held in row):
            entries["spoiled"] = Patch(color=_SPOILED)
        entries["complete"] = Patch(color=_COMPLETE)
        if view.flaw and view.mark:
            ring = Line2D([], [], ls="", marker="o", markersize=9, mfc="none", mec=_FLAW, mew=1.8)
            entries[view.flaw.cause.value] = ring
        self.axes.legend(
            entries.values(),
            entries,
            loc="upper left",
            bbox_to_anchor=(0.05, self.bottom + 0.05),
            bbox_transform=self.axes.transData,
            ncols=int(self.width / 1.1),
            frameon=False,
            fontsize=8,
        )
