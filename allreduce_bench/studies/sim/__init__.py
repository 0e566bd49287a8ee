"""Predicting times from the cost model."""
