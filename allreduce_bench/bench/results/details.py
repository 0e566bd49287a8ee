"""This module defines the extra tables that a run stores beside results.csv.

A soak (a run of a set duration) stores soak.csv and stalls.csv. A replay of an application's calls
stores replay.csv. Each line of these tables belongs to one case.
"""

from dataclasses import dataclass
from datetime import datetime
from typing import ClassVar, TypeVar

from allreduce_bench.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Detail:
    """This is the base class for a line of soak.csv, stalls.csv or replay.csv.

    `file` is the name of the file that holds a subclass's lines.
    """

    file: ClassVar[str]
    case: int = 0
    launch: int = 0


@dataclass(frozen=True, kw_only=True)
class Interval(Detail):
    """This summarizes the samples of one time interval of a soak (a `--duration` run)."""

    file = "soak.csv"
    clock: str  # when the interval ended, in ISO 8601
    samples: int
    time_us: float
    p99_us: float | None
    max_us: float


@dataclass(frozen=True, kw_only=True)
class SoakStall(Detail):
    """This is one unusually long delay during a soak (a `--duration` run)."""

    file = "stalls.csv"
    clock: str  # when the stall began
    time_us: float
    during: str  # call, pause or recovery
    late: str  # the late ranks, written as in the `culprit` column; empty if none stood out


@dataclass(frozen=True, kw_only=True)
class Share(Detail):
    """This sums up all calls of one kind and size in a replay of an application's calls."""

    file = "replay.csv"
    collective: str
    dtype: str
    op: str
    bytes: int
    ranks: int
    groups: str
    calls: int
    time_us: float
    parameters: str = ""  # older files lack this column


DETAILS: tuple[type[Detail], ...] = (Interval, SoakStall, Share)
D = TypeVar("D", bound=Detail)


def moment(clock: str) -> datetime:
    """Parse a `clock` cell, and return the time in the local time zone."""
    try:
        return datetime.fromisoformat(clock).astimezone()
    except (ValueError, OverflowError):
        raise InputError(
            f"the clock {clock[:40]!r} is not in the form 2026-01-31T23:59:59+01:00"
        ) from None
