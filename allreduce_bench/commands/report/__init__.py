"""`arb report`."""
