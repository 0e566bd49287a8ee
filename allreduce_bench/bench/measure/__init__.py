"""Measuring: the workers that run cases, and the coordinator that directs them."""
