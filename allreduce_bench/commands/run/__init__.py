"""`arb run`."""
