"""Finds the configs and examples that come with arb. A wheel holds them inside the package."""

from os import PathLike
from pathlib import Path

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
