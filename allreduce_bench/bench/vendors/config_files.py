"""This module reads the files from which libraries take settings, besides the environment."""

import re
from collections.abc import Iterable
from pathlib import Path

PLAIN = r"^([\w:]+)=(.*)$"  # NAME=value
SPACED = r"^[ \t]*(\w+)[ \t]*=[ \t]*(.*?)[ \t]*$"  # name = value


def read_settings(paths: Iterable[str], line: str = PLAIN) -> dict[str, str]:
    """Return the assignments in these files. An earlier file wins; an unreadable one is skipped."""
    settings: dict[str, str] = {}
    for path in paths:
        try:
            text = Path(path).read_text(errors="replace")
        except OSError:
            continue
        settings = dict(re.findall(line, text, re.MULTILINE)) | settings
    return settings
