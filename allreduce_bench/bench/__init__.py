"""Measuring collectives. A program that only calls them loads nothing from here."""
