"""`arb tune`."""
