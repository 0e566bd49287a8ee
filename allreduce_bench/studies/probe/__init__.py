"""This package implements `arb topo --probe`, which measures the links between real ranks."""
