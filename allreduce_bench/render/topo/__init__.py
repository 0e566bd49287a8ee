"""What `arb topo` prints and draws."""
