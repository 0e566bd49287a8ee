"""`arb topo`."""
