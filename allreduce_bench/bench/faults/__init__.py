"""Faults: what they are, how they are injected, and how they are told from symptoms."""
