"""This module reads the flags of `arb examples`."""

import shutil
import tempfile
from pathlib import Path

import click

from allreduce_bench.errors import InputError
from allreduce_bench.shipped import FOLDERS, HOME


@click.command("examples")
@click.argument("folder", type=Path, default=".", metavar="[DIR]")
def command(folder: Path) -> int:
    """Copy the manual's configs/ and examples/ into DIR, to read, edit and run."""
    if taken := [folder / name for name in FOLDERS if (folder / name).exists()]:
        raise InputError(f"{taken[0]} exists already; name another folder")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as drafts:  # so that a failure leaves no half copy
        caches = shutil.ignore_patterns("__pycache__")
        for name in FOLDERS:
            shutil.copytree(HOME / name, Path(drafts, name), ignore=caches)
        for name in FOLDERS:
            Path(drafts, name).rename(folder / name)
    click.echo(f"Wrote {' and '.join(str(folder / name) for name in FOLDERS)}", err=True)
    return 0
