"""This package holds the C core, and the Python code that translates tapes for it and calls it."""
