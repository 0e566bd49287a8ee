"""`arb check`."""
