"""Draw a topology for `arb topo --plot`, with the algorithms' link loads and rings."""

import math
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch

from allreduce_bench.errors import InputError
from allreduce_bench.render.plot_files import require_plot_suffix
from allreduce_bench.render.topo.positions import place
from allreduce_bench.render.topo.table import summary
from allreduce_bench.studies.survey import Ring, Survey, Use, first_cycle
from allreduce_bench.topology.graph import GB, Topology
from allreduce_bench.topology.switched import Dragonfly
from allreduce_bench.units import format_size, format_time
from allreduce_bench.writing import replacing

MAX_NODES, MAX_LINKS, MAX_USES, MAX_RINGS = 1500, 4096, 16, 5
MAX_DRAWN = 100_000  # links in all panels

_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00")  # for the colour-blind too
_LOADS = ListedColormap(colormaps["viridis_r"](np.linspace(0.15, 1, 256)))
_IDLE: dict[str, Any] = {"color": "0.75", "linewidth": 0.8, "linestyle": ":"}
_LIMIT: dict[str, Any] = {"color": "#FFE873"}  # a band behind the link
_DEAD: dict[str, Any] = {"color": "#D00000", "linewidth": 1.2, "linestyle": "--"}


def draw(survey: Survey, path: Path) -> None:
    """Draw the topology to `path`.

    Without algorithms, one panel shows the links' bandwidths. Otherwise each algorithm gets a panel
    of its link loads, followed by panels of its rings.
    """
    topology = survey.topology
    require_plot_suffix(path)
    if topology.nodes > MAX_NODES or len(topology.links) > MAX_LINKS:
        raise InputError(
            f"--plot draws up to {MAX_NODES:,} nodes and {MAX_LINKS:,} links; use fewer ranks"
        )
    if len(survey.uses) > MAX_USES:
        raise InputError(f"--plot draws up to {MAX_USES} cases; give fewer algorithms or sizes")
    rings = [_merged(use.rings) for use in survey.uses]
    count = max(1, sum(1 + len(found[:MAX_RINGS]) for found in rings))
    if count * len(topology.links) > MAX_DRAWN:
        raise InputError(
            f"--plot draws up to {MAX_DRAWN:,} links in all its panels; give fewer algorithms, "
            "sizes or ranks"
        )
    columns = 2 if count == 4 else min(count, 3)
    rows, side = math.ceil(count / columns), 5.5 if count == 1 or topology.nodes > 24 else 4.2
    figure = Figure(figsize=(columns * side + 0.8, rows * side + 0.6), layout="constrained")
    figure.suptitle(f"{topology.name}\n{summary(topology)}", parse_math=False)
    panels = (_Panel(figure.add_subplot(rows, columns, i + 1), topology) for i in range(count))
    if not survey.uses:
        next(panels).bandwidths(survey.limiting)
    for use, found in zip(survey.uses, rings):
        longest = max(u.seconds.max(initial=0) for u in survey.uses if u.size == use.size)
        next(panels).loads(use, longest)
        for index, (ring, colour) in enumerate(zip(found, _COLOURS[:MAX_RINGS]), 1):
            next(panels).ring(f"{use.algo}: ring set {index} of {len(found)}", ring, colour)
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:], dpi=130)


def _merged(rings: Iterable[Ring]) -> list[list[Ring]]:
    """Group each ring with its reverse, since the two share a panel."""
    merged: dict[Ring, list[Ring]] = {}
    for ring in rings:
        merged.setdefault(ring | {(b, a) for a, b in ring}, []).append(ring)
    return list(merged.values())


class _Panel:
    """A panel draws the topology's nodes. One of its methods then adds the links."""

    def __init__(self, axes: Axes, topology: Topology) -> None:
        self.axes, self.topology, self.points = axes, topology, place(topology)
        gaps = abs(self.points[:, None] - self.points)
        # A node's diameter in points, small enough for its nearest neighbour.
        self.size = float(np.clip(200 * gaps[gaps > 0].min(initial=1), 2, 19))
        axes.set(xlim=(-0.64, 0.64), ylim=(-0.64, 0.64))
        axes.set_axis_off()
        for node in range(topology.nodes):
            self._node(node)

    def _node(self, node: int) -> None:
        topology, point = self.topology, self.points[node]
        fill = (
            "white" if node < topology.ranks else "#F0E442" if node in topology.helpers else "0.88"
        )
        dead = node in topology.dead_nodes
        self.axes.plot(
            point.real,
            point.imag,
            "X" if dead else "o" if node < topology.ranks else "s",
            markersize=self.size,
            markerfacecolor="#F4B6B6" if dead else fill,
            markeredgewidth=min(1, self.size / 6),
            markeredgecolor=_DEAD["color"] if dead else "black",
            zorder=3,
        )
        text: dict[str, Any] = {"ha": "center", "va": "center", "parse_math": False, "zorder": 4}
        if self.size >= 9:
            self.axes.text(point.real, point.imag, str(node), size=self.size / 2.2, **text)
        if node >= topology.ranks and topology.nodes - topology.ranks <= 12:
            outward = 1 if point.imag >= 0 else -1
            ranks_outside = isinstance(topology.assumed.router, Dragonfly)
            offset = (0, (self.size / 2 + 7) * (-outward if ranks_outside else outward))
            self.axes.annotate(
                topology.node_name(node),
                (point.real, point.imag),
                offset,
                textcoords="offset points",
                size=7,
                bbox={"facecolor": "white", "edgecolor": "none", "pad": 0.8, "alpha": 0.8},
                **text,
            )

    def _link(self, row: int, used: Any = (True, True), **style: Any) -> None:
        """Draw one link, bent round any node in its way.

        The link gets an arrow if only one of its directions is `used`.
        """
        start, end = self.points[self.topology.links[row]]
        along = (self.points - start) / (end - start)
        near = min(0.02, self.size / 500)
        blocked = (abs(along.imag * (end - start)) < near) & (abs(along.real - 0.5) < 0.49)
        if not self.topology.live_links[row]:
            style = _DEAD
        elif not any(used):
            style = _IDLE
        self.axes.add_patch(
            FancyArrowPatch(
                (start.real, start.imag),
                (end.real, end.imag),
                arrowstyle="-" if used[0] == used[1] else "-|>" if used[0] else "<|-",
                connectionstyle=f"arc3,rad={0.2 * blocked.any()}",
                mutation_scale=self.size * 0.7,
                shrinkA=self.size / 2,
                shrinkB=self.size / 2,
                **style,
            )
        )

    def _title(self, *lines: str) -> None:
        wrapped = "\n".join(textwrap.fill(line, 52) for line in lines)
        self.axes.set_title(wrapped, size=9, parse_math=False)

    def bandwidths(self, limiting: np.ndarray) -> None:
        """Draw each link with a width that shows its bandwidth, and highlight the bottleneck.

        `limiting` has the bottleneck's rows of `links`. Nothing is highlighted if all links are in
        the bottleneck. The legend lists the five highest rates.
        """
        bandwidth = self.topology.bandwidth
        rates = np.unique(bandwidth)[::-1]
        colours = dict(zip(rates, _COLOURS))

        def style(rate: float) -> dict[str, Any]:
            width = (0.7 + 2.8 * rate / rates[0]) * self.size / 19
            return {"color": colours.get(rate, "0.4"), "linewidth": width}

        marked: list[int] = []
        if len(limiting) < self.topology.live_links.sum():
            marked = limiting.tolist()
        for row in marked:
            self._link(row, linewidth=style(bandwidth[row])["linewidth"] + self.size / 3, **_LIMIT)
        for row, rate in enumerate(bandwidth):
            self._link(row, **style(rate))
        keys = [Line2D([], [], label=f"{rate / GB:.4g} GB/s", **style(rate)) for rate in colours]
        if marked:
            keys.append(Line2D([], [], label="bottleneck", linewidth=7, **_LIMIT))
        if not self.topology.live_links.all():
            keys.append(Line2D([], [], label="dead", **_DEAD))
        if keys:
            self.axes.legend(
                handles=keys, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=3, frameon=False
            )

    def loads(self, use: Use, longest: float) -> None:
        """Draw each link with a colour and width that show the time of its busier direction."""
        scale = Normalize(0, longest * 1e6 or 1)
        for row, both in enumerate(use.seconds.reshape(-1, 2) * 1e6):
            share = float(scale(both.max()))
            width = (1 + 3 * share) * self.size / 19
            self._link(row, both > 0, color=_LOADS(share), linewidth=width)
        self.axes.figure.colorbar(
            ScalarMappable(scale, _LOADS),
            cax=self.axes.inset_axes((0.15, -0.02, 0.7, 0.025)),
            orientation="horizontal",
            label="µs busy, counted from the schedule",
        )
        busiest, bound = use.seconds.max(initial=0), use.bound
        self._title(
            f"{use.plan.name} at {format_size(use.size)}",
            f"busiest link {format_time(busiest)}, bound {format_time(bound)}",
        )

    def ring(self, title: str, directions: list[Ring], colour: str) -> None:
        """Draw the links that a set of rings uses, with the first ring's order in the title."""
        used = np.zeros(2 * len(self.topology.links), bool)
        for _, links in self.topology.hops(*np.array([pair for d in directions for pair in d]).T):
            used[links] = True
        for row, both in enumerate(used.reshape(-1, 2)):
            self._link(row, both, color=colour, linewidth=2.2 * self.size / 19)
        cycle = first_cycle(directions[0])
        order = ("→" if len(directions) == 1 else "↔").join(map(str, cycle[:16]))
        siblings = len(directions[0]) // len(cycle) - 1
        if len(cycle) > 16:
            order += "…"
        if siblings > 0:
            order += f" and {siblings} more"
        self._title(title, order)
