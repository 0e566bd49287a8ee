"""Runs the command line for `python -m allreduce_bench`."""

from allreduce_bench.cli import main

main()
