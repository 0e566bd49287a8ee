"""This package reads an application's calls for `--replay`. Start reading at `load.py`."""
