"""The kinds of faults, how they are injected, and how they are diagnosed from symptoms."""
