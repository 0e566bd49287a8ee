"""Other tools' logs, read as `imported` rows. `detect.py` is the way in."""
