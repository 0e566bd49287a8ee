"""This module finds the configs and examples that come with arb, which a wheel also holds."""

import shutil
import tempfile
from os import PathLike
from pathlib import Path

from allreduce_bench.errors import InputError

FOLDERS = ("configs", "examples")
_PACKAGE = Path(__file__).parent
HOME = _PACKAGE / "files" if (_PACKAGE / "files").is_dir() else _PACKAGE.parent


def located(name: str | PathLike[str]) -> Path:
    """Return the path of the file that the user means by `name`.

    The user's own file comes first. If it does not exist, a name under configs/ or examples/ means
    the file that comes with arb, so that the manual's commands work in any folder.
    """
    path = Path(name).expanduser()
    in_shipped_folder = bool(path.parts) and path.parts[0] in FOLDERS
    if in_shipped_folder and (HOME / path).is_file() and not path.exists():
        return HOME / path
    return path


def copy_into(folder: Path) -> list[Path]:
    """Copy the configs and examples into `folder`, and return the folders that were made."""
    copies = [folder / name for name in FOLDERS]
    if taken := [copy for copy in copies if copy.exists()]:
        raise InputError(f"{taken[0]} exists already; name another folder")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as drafts:  # so that a failure leaves no half copy
        caches = shutil.ignore_patterns("__pycache__")
        for name in FOLDERS:
            shutil.copytree(HOME / name, Path(drafts, name), ignore=caches)
        for copy in copies:
            Path(drafts, copy.name).rename(copy)
    return copies
