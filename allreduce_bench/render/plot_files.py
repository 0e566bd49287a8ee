"""This module checks the name of a plot's file, without the slow import of matplotlib."""

from pathlib import Path

from allreduce_bench.errors import InputError

_SUFFIXES = (".png", ".svg", ".pdf")


def require_plot_suffix(path: Path) -> None:
    """Refuse a file name from which no image format follows."""
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"--plot {path}: end the name with one of {', '.join(_SUFFIXES)}")
