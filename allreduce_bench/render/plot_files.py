"""This module checks the name of a plot's file, without the slow import of matplotlib."""

from pathlib import Path

from allreduce_bench.errors import InputError

_SUFFIXES = (".png", ".svg", ".pdf")


def require_plot_suffix(path: Path) -> None:
    """Raise InputError unless the file's name ends in .png, .svg or .pdf."""
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"--plot {path}: end the name with one of {', '.join(_SUFFIXES)}")
