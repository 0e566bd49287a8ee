"""The configs and examples that come with arb. A wheel holds them inside the package."""

from os import PathLike
from pathlib import Path

FOLDERS = ("configs", "examples")
_PACKAGE = Path(__file__).parent
HOME = _PACKAGE / "files" if (_PACKAGE / "files").is_dir() else _PACKAGE.parent


def located(name: str | PathLike[str]) -> Path:
    """The user's own file, or failing that ours, as the manual names it."""
    path = Path(name).expanduser()
    ours = path.parts[:1] in [(folder,) for folder in FOLDERS] and (HOME / path).is_file()
    return HOME / path if ours and not path.exists() else path
