"""What `arb check` prints and draws."""
