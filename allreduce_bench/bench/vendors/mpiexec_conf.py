"""This module reads the `mpiexec.conf` files from which Intel MPI's launcher takes options."""

import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

# arb's own name for the options that set no variable, such as `-ppn 2`. Intel MPI does not read it.
OTHER_OPTIONS = "I_MPI_MPIEXEC_CONF_OPTIONS"


def launcher_settings(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that the launcher's files give to the ranks, and their other options.

    A later setting replaces an earlier one, except that `-env` always wins over `-genv`.
    """
    variables: dict[str, dict[str, str]] = {"-genv": {}, "-env": {}}
    others = []
    words = _words(environment)
    for word in words:
        if word in variables:
            name, equals, value = next(words, "").partition("=")
            variables[word][name] = value if equals else next(words, "")
        else:
            others.append(word)
    settings = variables["-genv"] | variables["-env"]
    if others:
        settings[OTHER_OPTIONS] = " ".join(others)
    return settings


def _words(environment: Mapping[str, str]) -> Iterator[str]:
    """Yield the words of the installation's file, the user's file and the current folder's file."""
    for folder, name in (
        (environment.get("I_MPI_ROOT"), "intel64/etc/mpiexec.conf"),
        (environment.get("HOME"), ".mpiexec.conf"),
        (".", "mpiexec.conf"),
    ):
        try:
            text = Path(folder, name).read_text(errors="replace") if folder else ""
        except OSError:
            continue
        try:
            yield from shlex.split(text, comments=True)
        except ValueError:  # a quote is not closed
            yield from text.split()
