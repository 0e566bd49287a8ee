"""This module runs the benchmark's sections, prints their figures and writes them to the page.

A section is a module of this folder with a function `measure()`, which yields figures.
"""

import importlib
import multiprocessing
import os
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click

from . import page
from .harness import THOROUGH, Figure, Unavailable

_NOTICEABLE = 0.03  # of one core's time, taken by a hypervisor
SECTIONS = sorted(
    path.stem
    for path in Path(__file__).parent.glob("*.py")
    if "\ndef measure(" in path.read_text(encoding="utf-8")
)


@click.command(epilog=f"Sections: {', '.join(SECTIONS)}.")
@click.argument("names", nargs=-1, metavar="[SECTION]...")
@click.option("--write", is_flag=True, help="Write each section's table to docs/performance.md.")
@click.option("--thorough", is_flag=True, help="Use the large counts, which take hours in all.")
def main(names: tuple[str, ...], write: bool, thorough: bool) -> None:
    """Show the project's speed and memory targets, each beside its figure on this machine.

    Exits 1 if a target is missed or a section fails. A section that fails, or that cannot run
    here, keeps its old table and does not stop the others.
    """
    if unknown := [name for name in names if name not in SECTIONS]:
        raise click.UsageError(f"no section {unknown[0]}; choose from {', '.join(SECTIONS)}")
    names = names or tuple(SECTIONS)
    if write and (lacking := page.without_a_place(names)):
        raise click.UsageError(
            f"{page.PATH.name} has no place for {lacking[0]}; add a heading and these two lines:\n"
            f"<!-- table {lacking[0]} -->\n<!-- end -->"
        )
    os.environ[THOROUGH] = "1" if thorough else ""
    summary, minutes, is_good = [], 0.0, True
    for name in names:
        began = time.monotonic()
        outcome, went_well = _run(name, write)
        seconds = time.monotonic() - began
        summary.append(f"{name}: {outcome}; {seconds:.0f} s")
        print(f"\n{summary[-1]}", flush=True)
        minutes += seconds / 60
        is_good = is_good and went_well
    if len(names) > 1:
        print(f"\n## All sections: {minutes:.0f} minutes\n", *summary, sep="\n")
    sys.exit(0 if is_good else 1)


def _run(name: str, write: bool) -> tuple[str, bool]:
    """Run one section. Return a few words on how it went, and whether it went well.

    The section gets a process of its own, so that its crash or its memory affects no other section.
    """
    print(f"\n## {name}\n\n{page.HEADER}", flush=True)
    began, stolen = time.monotonic(), _stolen_seconds()
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            figures = pool.submit(_measure, name).result()
    except Unavailable as reason:
        return f"not run ({reason})", True
    except (Exception, SystemExit):
        traceback.print_exc()
        return "FAILED", False
    remark = ""
    if (share := (_stolen_seconds() - stolen) / (time.monotonic() - began)) >= _NOTICEABLE:
        remark = f"Meanwhile the virtual machine's host took away {share:.0%} of a core's time."
        print(f"\n{remark}")
    if write:
        page.write(name, figures, remark)
    missed = sum(bool(figure.target) and not figure.met for figure in figures)
    return f"{missed} of {len(figures)} figures miss their target", not missed


def _stolen_seconds() -> float:
    """Return for how long a hypervisor has kept the cores from running, or 0 outside Linux."""
    if sys.platform != "linux":
        return 0.0
    totals = Path("/proc/stat").read_text().split()
    return int(totals[8]) / os.sysconf("SC_CLK_TCK")


def _measure(name: str) -> list[Figure]:
    """Return a section's figures, and print each as it comes."""
    figures = []
    for figure in importlib.import_module(f"{__package__}.{name}").measure():
        print(page.row(figure), flush=True)
        figures.append(figure)
    if not figures:
        raise RuntimeError(f"{name} gave no figure")
    return figures
