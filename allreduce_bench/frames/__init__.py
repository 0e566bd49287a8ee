"""This package is the Python API for benchmarks: it takes keywords and returns DataFrames."""
