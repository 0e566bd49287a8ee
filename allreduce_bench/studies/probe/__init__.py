"""Measuring the links between real ranks."""
