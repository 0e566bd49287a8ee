"""This module chooses the colour, the marker and the dashes of each curve in a plot.

Most curves differ in all three, so that they can also be told apart in greyscale.
"""

import itertools
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

# Okabe and Ito's palette, without its yellow, which is hard to see on white paper.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
# Each further colour is the dark one that lies farthest, in CIELAB, from all colours before it.
_PALETTE = (
    *COLOURS,
    *("#550088", "#665522", "#77AA00", "#880022", "#AA77FF", "#FF3377", "#AAAA99", "#005555"),
    *("#553355", "#AA0077", "#226600", "#FF8877", "#FF66DD", "#AA9944", "#0055CC", "#00BB55"),
    "#9999EE",
)
MAX_SERIES = len(_PALETTE)
_MARKERS = "os^DvPX<>p*hdH8"
_DASHES = ("-", "--", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (7, 2)))
# The algorithm at index i of this list gets the colour at index i of the palette.
_BUILT_IN = (
    *("ring", "hring", "halving", "rmult", "doubling", "swing", "vendor", "tree", "rail"),
    *("forest", "auto", "switch", "twoshot", "collab", "trivance", "stable", "stragglar"),
    *("circulant", "oneshot"),
)


class Style(NamedTuple):
    """A style says how one curve is drawn."""

    colour: str
    marker: str
    dashes: Any  # a line style of matplotlib
    filled: bool


def styles(names: Iterable[str]) -> dict[str, Style]:
    """Return a style for each curve name. No two of at most `MAX_SERIES` names share a colour.

    A built-in algorithm looks the same in every figure. Any other name gets a hollow marker, and a
    style that is chosen by the name's hash. If another curve already has that style, the next free
    style is used.
    """
    chosen: dict[str, Style] = {}
    for name in sorted(set(names), key=lambda name: (name not in _BUILT_IN, name)):
        if name in _BUILT_IN:
            number = _BUILT_IN.index(name)
            marker, dashes = _MARKERS[number % len(_MARKERS)], _DASHES[number % len(_DASHES)]
            chosen[name] = Style(_PALETTE[number], marker, dashes, number < len(_MARKERS))
            continue
        number = zlib.crc32(name.encode())
        # The search starts among the first colours, which are the easiest to tell apart.
        colours = _rotated(_PALETTE[:13], number >> 16) + list(_PALETTE[13:])
        colour = next(c for c in colours if all(c != other.colour for other in chosen.values()))
        in_grey = itertools.product(_rotated(_DASHES, number >> 8), _rotated(_MARKERS, number))
        taken = {(other.dashes, other.marker) for other in chosen.values() if not other.filled}
        dashes, marker = next(look for look in in_grey if look not in taken)
        chosen[name] = Style(colour, marker, dashes, False)
    return chosen


def _rotated(items: Iterable[Any], by: int) -> list[Any]:
    listed = list(items)
    return listed[by % len(listed) :] + listed[: by % len(listed)]
