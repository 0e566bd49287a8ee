"""This is the entry point of `scripts/bench`."""

from .runner import main

main(prog_name="scripts/bench")
