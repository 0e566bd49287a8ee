"""This module measures back-to-back calls at 13 sizes, from 8 B to 64 MiB.

The three largest sizes take most of a launch's time, so they get fewer samples and only one launch,
unless the run is thorough. The algorithms of a size always share their launches.
"""

from typing import Any

from .harness import effort, times

ALL = "8..64M:4,64M"
SMALL, LARGE = "8..2M:4", "8M,32M,64M"


def sweeps(samples: int = 12, launches: int = 3, small: str = SMALL) -> list[tuple[object, ...]]:
    """Return the flags of `arb run` for the small sizes, and those for the large sizes."""
    few = ("--runs", effort(1, launches), "-n", effort(min(8, samples), samples))
    return [
        ("--mode", "stream", "--sizes", small, "--runs", launches, "-n", samples),
        ("--mode", "stream", "--sizes", LARGE, *few),
    ]


def at_all_sizes(
    *job: object, samples: int = 12, launches: int = 3, small: str = SMALL, **how: Any
) -> dict[int, dict[str, float]]:
    """Return each algorithm's median in µs, for each size."""
    found: dict[int, dict[str, float]] = {}
    for sweep in sweeps(samples, launches, small):
        found |= times(*job, *sweep, **how)
    return found
