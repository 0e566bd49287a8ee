"""The `tuning` column lists the environment variables that changed the library's behaviour."""

import hashlib
import os
import shlex
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

# A function that takes a backend's name and an environment, and returns the tuning variables.
Select = Callable[[str, Mapping[str, str]], Mapping[str, str]]


def tuning_cell(variables: Mapping[str, str]) -> str:
    """Return the variables as sorted `NAME=value` words, quoted as for a shell."""
    return shlex.join(f"{name}={value}" for name, value in sorted(variables.items()))


def variables_of(cell: str) -> dict[str, str]:
    """Parse a `tuning` cell into its variables."""
    try:
        words = shlex.split(cell)
    except ValueError:  # edited by hand
        words = cell.split()
    return dict(word.partition("=")[::2] for word in words)


def differing(cells: Iterable[str]) -> list[str]:
    """Return the names of the variables that do not have the same value in all these cells."""
    each = [variables_of(cell) for cell in cells]
    return sorted(name for name in set().union(*each) if len({one.get(name) for one in each}) > 1)


def by_content(variables: Mapping[str, str]) -> dict[str, str]:
    """Replace each value that names a file, such as a rules file, with a hash of its content."""

    def hashed(value: str) -> str:
        return f"sha256:{hashlib.sha256(Path(value).read_bytes()).hexdigest()[:12]}"

    return {name: hashed(v) if os.path.isfile(v) else v for name, v in variables.items()}
