"""`arb topo --probe`."""
