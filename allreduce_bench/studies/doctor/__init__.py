"""Trying what works on this machine."""
