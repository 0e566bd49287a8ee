"""Rows, their statistics, the run folder, and other tools' logs read as rows."""
