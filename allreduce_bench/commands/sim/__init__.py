"""`arb sim`."""
