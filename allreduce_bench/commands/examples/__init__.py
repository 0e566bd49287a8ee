"""`arb examples`."""
