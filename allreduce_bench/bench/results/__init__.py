"""This package holds result rows, their statistics, the run folder and the log importers."""
