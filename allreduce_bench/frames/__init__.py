"""The studies for Python programs and notebooks: keywords in, DataFrames out."""
