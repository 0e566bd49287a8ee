"""This package implements `arb doctor`, which tests what works on this machine."""
