"""Proving schedules correct."""
