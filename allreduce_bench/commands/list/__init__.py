"""`arb list`."""
