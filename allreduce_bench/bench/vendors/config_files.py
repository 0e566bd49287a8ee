"""This module reads the configuration files of libraries, such as /etc/nccl.conf."""

import re
from collections.abc import Iterable
from pathlib import Path

PLAIN = r"^([\w:]+)=(.*)$"  # NAME=value
SPACED = r"^[ \t]*(\w+)[ \t]*=[ \t]*(.*?)[ \t]*$"  # name = value


def read_settings(paths: Iterable[str], line: str = PLAIN) -> dict[str, str]:
    """Return the settings in these files, by name. `line` is the pattern of one setting.

    If two files set the same name, the earlier file wins. A file that cannot be read is skipped.
    """
    settings: dict[str, str] = {}
    for path in paths:
        try:
            text = Path(path).read_text(errors="replace")
        except OSError:
            continue
        settings = dict(re.findall(line, text, re.MULTILINE)) | settings
    return settings
