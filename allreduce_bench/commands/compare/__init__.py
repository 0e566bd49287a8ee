"""`arb compare`."""
