"""`arb doctor`."""
