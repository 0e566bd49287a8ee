"""This package reads other tools' logs as `imported` rows. Start reading at `detect.py`."""
