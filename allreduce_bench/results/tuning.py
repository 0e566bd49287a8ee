"""The `tuning` column: the variables that changed the library's behaviour."""

import hashlib
import os
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path

# Given a backend's name and an environment, the variables that count.
Select = Callable[[str, Mapping[str, str]], Mapping[str, str]]


def tuning_cell(variables: Mapping[str, str]) -> str:
    return shlex.join(f"{name}={value}" for name, value in sorted(variables.items()))


def by_content(variables: Mapping[str, str]) -> dict[str, str]:
    """A variable that names a file, such as a rules file, counts by what the file holds."""

    def hashed(value: str) -> str:
        return f"sha256:{hashlib.sha256(Path(value).read_bytes()).hexdigest()[:12]}"

    return {name: hashed(v) if os.path.isfile(v) else v for name, v in variables.items()}
