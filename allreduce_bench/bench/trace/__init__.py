"""The timelines and critical paths of calls, measured or simulated."""
