"""An application's calls, for `--replay`. `load.py` is the way in."""
