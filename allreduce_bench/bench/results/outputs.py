"""This module checks that a command's output files would overwrite no input and no stored run."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from allreduce_bench.bench.results.folder import OWN_FILES, files_of_run
from allreduce_bench.errors import InputError
from allreduce_bench.writing import STDOUT, is_stream


def require_safe_outputs(
    outputs: Mapping[str, str | Path | None],
    inputs: Iterable[Path],
    run_folder: Path | None = None,
) -> None:
    """Refuse an output that would replace an input, a file of any run, or another output.

    `outputs` maps each flag to the file that it names. `run_folder` is the folder where the command
    is about to store a run, together with copies of the inputs.
    """
    inputs = list(inputs)
    taken = {_identity(path): "is being read" for path in inputs}
    if run_folder:
        for name in (".", *OWN_FILES, *(path.name for path in inputs)):
            taken.setdefault(_identity(run_folder / name), "is part of this run's folder")
    for flag, target in outputs.items():
        if not target or os.path.realpath(target) == os.devnull:
            continue
        identity = _identity(target)
        if identity in taken:
            raise InputError(f"{flag}: {target} {taken[identity]}; name another file")
        if target != STDOUT:
            path = Path(os.path.realpath(target))
            if path.name in files_of_run(path.parent):
                raise InputError(f"{flag}: {target} is part of a run; name another file")
            if obstacle := _obstacle_to_writing(target):
                raise InputError(f"{flag}: cannot write {target}: {obstacle}")
        taken[identity] = f"is already taken by {flag}"


def _identity(target: str | Path) -> object:
    """Return a value that is equal for all names of one file, whether or not it exists yet."""
    if target == STDOUT:
        return STDOUT
    if os.path.isfile(target):
        status = os.stat(target)
        return status.st_dev, status.st_ino
    return os.path.realpath(target)


def _obstacle_to_writing(target: str | Path) -> str:
    """Return the reason why `target` cannot be written, or the empty string if it can be."""
    if os.path.isdir(target):
        return "it is a folder"
    if is_stream(target):
        return ""
    path = Path(os.path.realpath(target))
    if os.path.exists(path) and not os.access(path, os.W_OK):
        return "it is read-only"
    nearest = next(parent for parent in path.parents if os.path.exists(parent))
    if not nearest.is_dir():
        return f"{nearest} is not a folder"
    if not os.access(nearest, os.W_OK | os.X_OK):
        return f"the folder {nearest} is read-only"
    return ""
