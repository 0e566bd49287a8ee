"""Measuring real collectives."""
